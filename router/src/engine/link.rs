//! The sockets of one set of shards.

use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use penstock_protocol::Frame;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::Disconnect;

pub(super) struct Link {
    sockets: Vec<BufReader<UnixStream>>,
    frame: Frame,
    ended: oneshot::Sender<io::Result<()>>,
}

impl Link {
    pub(super) fn new(sockets: Vec<UnixStream>, timeout: Option<Duration>) -> io::Result<(Self, Disconnect)> {
        sockets.iter().try_for_each(|it| it.set_read_timeout(timeout).and_then(|()| it.set_write_timeout(timeout)))?;
        let (sockets, (ended, ending)) = (sockets.into_iter().map(BufReader::new).collect(), oneshot::channel());
        Ok((Self { sockets, frame: Frame::default(), ended }, ending))
    }

    pub(super) fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let bytes = self.frame.encode(message)?;
        self.sockets.iter_mut().try_for_each(|socket| socket.get_mut().write_all(bytes))
    }

    /// Only the first shard's answer counts. The others say that they are done.
    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let output = self.frame.receive(&mut self.sockets[0])?;
        self.sockets[1..].iter_mut().try_for_each(|socket| self.frame.receive::<T>(socket).map(drop))?;
        Ok(output)
    }

    pub(super) fn end(self, result: io::Result<()>) {
        // That is how a socket reports its timeout.
        let named =
            |error: io::Error| if error.kind() == ErrorKind::WouldBlock { ErrorKind::TimedOut.into() } else { error };
        _ = self.ended.send(result.map_err(named));
    }
}
