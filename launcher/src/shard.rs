//! Both ends of the shards' processes: the launcher's handle on them, and their `main`.

use std::io::{self, BufReader};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use futures::future::{select_all, try_join_all};
use penstock_protocol::{LoadError, Peers, Ready, Setup, receive, send};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use crate::system_error;

/// The first argument of a shard's command line.
pub const COMMAND: &str = "shard";
const JSON_LOGS: &str = "--json-output";

/// Dropping it ends the processes.
pub struct Shards(Vec<Child>);

impl Shards {
    /// Starts a shard for each setup, and waits until all have loaded their part of the model.
    pub async fn start(setups: Vec<Setup>, json_logs: bool) -> Result<(Self, Vec<UnixStream>, Ready), LoadError> {
        let ranks = setups.len();
        // The shards inherit it. Having no name, it takes no room in /dev/shm and cannot be left behind.
        let memory = (ranks > 1).then(|| memfd_create("penstock-exchange", MemfdFlags::empty())).transpose();
        let memory = memory.map_err(io::Error::from).map_err(system_error("make memory for the shards to share"))?;
        let started = setups.into_iter().enumerate().map(|(rank, setup)| {
            let peers =
                memory.as_ref().map(|it| Peers { rank, ranks, memory: format!("/dev/fd/{}", it.as_raw_fd()).into() });
            start_one(Setup { peers, ..setup }, json_logs)
        });
        let (children, (sockets, mut ready)): (_, (_, Vec<Ready>)) = try_join_all(started).await?.into_iter().unzip();
        Ok((Self(children), sockets, ready.swap_remove(0)))
    }

    /// Waits for any of them to end, which none should, and says how it did.
    pub async fn death(&mut self) -> LoadError {
        select_all(self.0.iter_mut().map(|child| Box::pin(death(child)))).await.0
    }

    pub fn process_ids(&self) -> Vec<String> {
        self.0.iter().filter_map(Child::id).map(|id| id.to_string()).collect()
    }

    pub async fn stop(self) {
        for mut child in self.0 {
            _ = child.kill().await;
        }
    }
}

/// The socket is one of a pair, so it has no name that another process could connect to.
async fn start_one(setup: Setup, json_logs: bool) -> Result<(Child, (UnixStream, Ready)), LoadError> {
    let spawn = || {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(COMMAND).args(json_logs.then_some(JSON_LOGS));
        Ok((command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).kill_on_drop(true).spawn()?, ours))
    };
    let (mut child, mut socket) = spawn().map_err(system_error("start a shard"))?;
    let greeting = tokio::task::spawn_blocking(move || {
        send(&mut socket, &setup)?;
        io::Result::Ok((receive::<Result<Ready, LoadError>>(&mut BufReader::new(&socket))?, socket))
    });
    match greeting.await {
        Ok(Ok((ready, socket))) => Ok((child, (socket, ready?))),
        _ => Err(death(&mut child).await),
    }
}

async fn death(child: &mut Child) -> LoadError {
    let how = child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
    LoadError::new(
        format!("a shard has ended ({how})"),
        "If it was killed, it most likely ran out of memory: lower --max-batch-total-tokens, or choose a 16-bit \
         --dtype. Otherwise its last words are above.",
    )
}

pub fn run() -> Result<(), LoadError> {
    crate::logging::start(std::env::args_os().any(|argument| argument == JSON_LOGS));
    let serve = || {
        // A terminal or a service manager signals every process at once, and the launcher needs the shard while it
        // drains. These handlers stay in place, so the signals do nothing.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let _ignored =
            runtime.block_on(async { signal(SignalKind::interrupt()).and(signal(SignalKind::terminate())) })?;
        std::thread::Builder::new().name("watchdog".into()).spawn(end_with_the_launcher)?;
        penstock_shard::serve(io::stdin().as_fd().try_clone_to_owned()?.into())
    };
    serve()
        .map_err(|error| LoadError::new(format!("the shard failed: {error}"), "Only the launcher can start a shard."))
}

/// A shard that is loading, or waiting for another shard, is not reading its socket and would not see it close.
fn end_with_the_launcher() {
    let socket = io::stdin();
    // A hang-up is reported whatever is asked for.
    if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::empty())], None)).is_ok() {
        std::process::exit(0);
    }
}
