//! The sockets of one set of shards.

use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use penstock_protocol::{Frame, FromShard, StepOutput, ToShard};
use tokio::sync::oneshot;

/// Resolves when the step loop is done with a set of shards. It holds an error if the loop has lost them, which is
/// `TimedOut` if one of them took longer than the step timeout.
pub type Disconnect = oneshot::Receiver<io::Result<()>>;

pub(super) struct Link {
    sockets: Vec<BufReader<UnixStream>>,
    frame: Frame,
    ended: oneshot::Sender<io::Result<()>>,
}

impl Link {
    pub(super) fn new(sockets: Vec<UnixStream>, timeout: Option<Duration>) -> io::Result<(Self, Disconnect)> {
        sockets.iter().try_for_each(|it| it.set_read_timeout(timeout).and_then(|()| it.set_write_timeout(timeout)))?;
        let (sockets, (ended, disconnect)) = (sockets.into_iter().map(BufReader::new).collect(), oneshot::channel());
        Ok((Self { sockets, frame: Frame::default(), ended }, disconnect))
    }

    pub(super) fn send(&mut self, message: &ToShard) -> io::Result<()> {
        let bytes = self.frame.encode(message)?;
        self.sockets.iter_mut().try_for_each(|socket| socket.get_mut().write_all(bytes))
    }

    /// Waits for every shard to finish the oldest step in flight. Only the first one's output has outcomes.
    pub(super) fn receive(&mut self) -> io::Result<StepOutput> {
        let mut outputs = self.sockets.iter_mut().map(|socket| match self.frame.receive(socket)? {
            FromShard::Output(output) => Ok(output),
            _ => Err(io::Error::new(ErrorKind::InvalidData, "it is not the output of a step")),
        });
        let first = outputs.next().expect("there is a shard")?;
        outputs.try_for_each(|output| output.map(drop))?;
        Ok(first)
    }

    pub(super) fn end(self, result: io::Result<()>) {
        // That is how a socket reports its timeout.
        let named =
            |error: io::Error| if error.kind() == ErrorKind::WouldBlock { ErrorKind::TimedOut.into() } else { error };
        _ = self.ended.send(result.map_err(named));
    }
}
