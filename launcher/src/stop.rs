//! The signals that ask the process to end.

use penstock_protocol::LoadError;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::system_error;

pub struct Stop([Signal; 2]);

impl Stop {
    /// From now on, even if it is dropped, they no longer end the process by themselves.
    pub fn listen() -> Result<Self, LoadError> {
        let listen = |kind: SignalKind| signal(kind).map_err(system_error("listen for signals"));
        Ok(Self([listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?]))
    }

    pub async fn signal(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
