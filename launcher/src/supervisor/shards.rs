//! Both ends of the shards' processes: the launcher's handle on them, and their `main`.

use std::io::{self, BufReader};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;

use futures::future::{select_all, try_join_all};
use penstock_protocol::{LoadError, Peers, receive, send};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, getpid, kill_process};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use crate::limits::Machine;
use crate::system_error;

/// The first argument of a shard's command line.
pub const COMMAND: &str = "shard";
const JSON_LOGS: &str = "--json-output";
const ON_GPU: &str = "--gpu";
/// Unless the user has set them.
const NCCL_SETTINGS: [(&str, &str); 3] = [
    // It would listen on the machine's network, and all the shards are here.
    ("NCCL_SOCKET_IFNAME", "lo"),
    // Both would have it take memory after the pool is sized: at a collective's first use, and at a graph's capture.
    ("NCCL_RUNTIME_CONNECT", "0"),
    ("NCCL_GRAPH_REGISTER", "0"),
];

/// Dropping it ends the processes.
pub struct Shards {
    processes: Vec<Child>,
    /// Until the engine takes them.
    sockets: Vec<Arc<UnixStream>>,
    /// Each shard's place among the others.
    pub peers: Vec<Option<Peers>>,
}

impl Shards {
    /// Starts the processes, which then wait for their setup.
    pub fn spawn(Machine { shards: ranks, on_gpu, .. }: Machine, json_logs: bool) -> Result<Self, LoadError> {
        // The shards inherit it. Having no name, it takes no room in /dev/shm and cannot be left behind.
        let memory = (ranks > 1).then(|| memfd_create("penstock-exchange", MemfdFlags::empty())).transpose();
        let memory = memory.map_err(io::Error::from).map_err(system_error("make memory for the shards to share"))?;
        let spawn = |rank| {
            // The socket is one of a pair, so it has no name that another process could connect to.
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(std::env::current_exe()?);
            command.arg(COMMAND).args(json_logs.then_some(JSON_LOGS)).args(on_gpu.then_some(ON_GPU));
            let is_unset = |name: &str| std::env::var_os(name).is_none_or(|value| value.is_empty());
            command.envs(NCCL_SETTINGS.into_iter().filter(|(name, _)| is_unset(name)));
            // NCCL logs to standard output.
            let process = command.stdin(OwnedFd::from(theirs)).stdout(io::stderr()).kill_on_drop(true).spawn()?;
            let peers =
                memory.as_ref().map(|it| Peers { rank, ranks, memory: format!("/dev/fd/{}", it.as_raw_fd()).into() });
            Ok((process, Arc::new(ours), peers))
        };
        let spawned: io::Result<_> = (0..ranks).map(spawn).collect();
        let (processes, sockets, peers) = spawned.map_err(system_error("start a shard"))?;
        Ok(Self { processes, sockets, peers })
    }

    /// Sends each shard its message, and waits for all their answers or for the first refusal.
    pub async fn ask<Answer: DeserializeOwned + Send + 'static>(
        &mut self,
        messages: impl IntoIterator<Item = impl Serialize + Send + 'static>,
    ) -> Result<Vec<Answer>, LoadError> {
        let asked = self.processes.iter_mut().zip(self.sockets.clone()).zip(messages);
        let asked = asked.map(|((process, socket), message)| async move {
            let answer = tokio::task::spawn_blocking(move || {
                send(&mut &*socket, &message)?;
                receive::<Result<Answer, LoadError>>(&mut BufReader::new(&*socket))
            });
            match answer.await {
                Ok(Ok(answer)) => answer,
                _ => Err(death(process).await),
            }
        });
        try_join_all(asked).await
    }

    pub fn take_sockets(&mut self) -> io::Result<Vec<UnixStream>> {
        self.sockets.drain(..).map(|socket| socket.try_clone()).collect()
    }

    /// Waits for any of them to end, which none should, and says how it did.
    pub async fn death(&mut self) -> LoadError {
        select_all(self.processes.iter_mut().map(|child| Box::pin(death(child)))).await.0
    }

    pub fn process_ids(&self) -> Vec<String> {
        self.processes.iter().filter_map(Child::id).map(|id| id.to_string()).collect()
    }

    pub async fn stop(self) {
        for mut child in self.processes {
            _ = child.kill().await;
        }
    }
}

async fn death(child: &mut Child) -> LoadError {
    let status = child.wait().await;
    let remedy = match status.as_ref().ok().and_then(ExitStatusExt::signal) == Some(Signal::KILL.as_raw()) {
        true => "It most likely ran out of memory: lower --max-batch-total-tokens, or choose a 16-bit --dtype.",
        false => "Its last words are above. `penstock selftest` checks this machine's kernels.",
    };
    let how = status.map_or_else(|error| error.to_string(), |status| status.to_string());
    LoadError::new(format!("a shard has ended ({how})"), remedy)
}

pub fn run() -> Result<(), LoadError> {
    let has = |flag: &str| std::env::args_os().any(|argument| argument == flag);
    let on_gpu = has(ON_GPU);
    crate::logging::start(has(JSON_LOGS));
    let serve = || {
        // A terminal or a service manager signals every process at once, and the launcher needs the shard while it
        // drains. These handlers stay in place, so the signals do nothing.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let _ignored =
            runtime.block_on(async { signal(SignalKind::interrupt()).and(signal(SignalKind::terminate())) })?;
        std::thread::Builder::new().name("watchdog".into()).spawn(move || end_with_the_launcher(on_gpu))?;
        let socket = io::stdin().as_fd().try_clone_to_owned()?.into();
        if on_gpu { penstock_shard::serve_on_gpu(socket) } else { penstock_shard::serve(socket) }
    };
    let remedy = match on_gpu {
        true => {
            "Run `penstock selftest --device cuda`. --cuda-graphs 0 rules out graphs, and NCCL_DEBUG=INFO shows NCCL's log."
        }
        false => "Only the launcher can start a shard.",
    };
    serve().map_err(|error| LoadError::new(format!("the shard failed: {error}"), remedy))
}

/// A shard that is loading, or waiting for another shard, is not reading its socket and would not see it close.
fn end_with_the_launcher(on_gpu: bool) {
    let socket = io::stdin();
    // A hang-up is reported whatever is asked for.
    if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::empty())], None)).is_ok() {
        // The driver's exit handlers could wait for a collective that another rank has left.
        _ = on_gpu.then(|| kill_process(getpid(), Signal::KILL));
        std::process::exit(0);
    }
}
