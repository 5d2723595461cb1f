//! The sockets of one set of shards.

use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use penstock_protocol::{AdapterLoads, Frame, FromShard, ModelDrafts, StepOutput, ToShard};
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
        self.receive_as(FromShard::into_output)
    }

    /// Waits for the drafts of a step that reports them. Every shard has the same.
    pub(super) fn receive_drafts(&mut self) -> io::Result<ModelDrafts> {
        self.receive_as(|message| if let FromShard::Drafts(drafts) = message { Some(drafts) } else { None })
    }

    /// Waits for every shard's answer to some orders about adapters.
    pub(super) fn receive_adapter_loads(&mut self) -> io::Result<Vec<AdapterLoads>> {
        let loads = |socket| match self.frame.receive(socket)? {
            FromShard::Adapters(loads) => Ok(loads),
            _ => Err(out_of_order()),
        };
        self.sockets.iter_mut().map(loads).collect()
    }

    /// Takes a message of the `expected` kind from every shard, and returns the first one's.
    fn receive_as<T>(&mut self, expected: fn(FromShard) -> Option<T>) -> io::Result<T> {
        let mut messages =
            self.sockets.iter_mut().map(|socket| expected(self.frame.receive(socket)?).ok_or_else(out_of_order));
        let first = messages.next().expect("there is a shard")?;
        messages.try_for_each(|message| message.map(drop))?;
        Ok(first)
    }

    pub(super) fn end(self, result: io::Result<()>) {
        // That is how a socket reports its timeout.
        let named =
            |error: io::Error| if error.kind() == ErrorKind::WouldBlock { ErrorKind::TimedOut.into() } else { error };
        _ = self.ended.send(result.map_err(named));
    }
}

fn out_of_order() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a message came out of the protocol's order")
}
