//! Both ends of the shard's process: the launcher's handle on it, and its `main`.

use std::io::{self, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use penstock_protocol::{LoadError, Ready, Setup, receive, send};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use crate::system_error;

/// The first argument of a shard's command line.
pub const COMMAND: &str = "shard";
const JSON_LOGS: &str = "--json-output";

/// Dropping it ends the process.
pub struct Shard(Child);

impl Shard {
    /// Starts a shard and waits until it has loaded the model. The socket is one of a pair, so it has no name that
    /// another process could connect to.
    pub async fn start(setup: Setup, json_logs: bool) -> Result<(Self, UnixStream, Ready), LoadError> {
        let spawn = || {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(std::env::current_exe()?);
            command.arg(COMMAND).args(json_logs.then_some(JSON_LOGS));
            Ok((command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).kill_on_drop(true).spawn()?, ours))
        };
        let (child, mut socket) = spawn().map_err(system_error("start the shard"))?;
        let mut shard = Self(child);
        let greeting = tokio::task::spawn_blocking(move || {
            send(&mut socket, &setup)?;
            io::Result::Ok((receive::<Result<Ready, LoadError>>(&mut BufReader::new(&socket))?, socket))
        });
        match greeting.await {
            Ok(Ok((ready, socket))) => Ok((shard, socket, ready?)),
            _ => Err(shard.death().await),
        }
    }

    /// Waits for the process to end, which it never should, and says how it did.
    pub async fn death(&mut self) -> LoadError {
        let how = self.0.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        LoadError::new(
            format!("the shard has ended ({how})"),
            "If it was killed, it most likely ran out of memory: lower --max-batch-total-tokens, or choose a 16-bit \
             --dtype. Otherwise its last words are above.",
        )
    }

    pub fn process_id(&self) -> u32 {
        self.0.id().unwrap_or_default()
    }

    pub async fn stop(mut self) {
        _ = self.0.kill().await;
    }
}

pub fn run() -> Result<(), LoadError> {
    crate::logging::start(std::env::args_os().any(|argument| argument == JSON_LOGS));
    let serve = || {
        // A terminal or a service manager signals every process at once, and the launcher needs the shard while it
        // drains. These handlers stay in place, so the signals do nothing.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let _ignored =
            runtime.block_on(async { signal(SignalKind::interrupt()).and(signal(SignalKind::terminate())) })?;
        penstock_shard::serve(io::stdin().as_fd().try_clone_to_owned()?.into())
    };
    serve()
        .map_err(|error| LoadError::new(format!("the shard failed: {error}"), "Only the launcher can start a shard."))
}
