//! The signals that ask the process to end.

use penstock_protocol::LoadError;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::error::system_error;

pub struct StopSignals([Signal; 2]);

impl StopSignals {
    /// Once this is called, SIGINT and SIGTERM do not end the process by themselves, even after the value is dropped.
    pub fn listen() -> Result<Self, LoadError> {
        let listen = |kind: SignalKind| signal(kind).map_err(system_error("listen for signals"));
        Ok(Self([listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?]))
    }

    pub async fn recv(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
