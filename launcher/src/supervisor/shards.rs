//! The launcher's handle on the shards' processes.

use std::future::pending;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{select_all, try_join_all};
use penstock_kernels::cuda::nccl_settings;
use penstock_model::Machine;
use penstock_protocol::{Frame, FromShard, LoadError, Peers, ToShard};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::Signal;
use tokio::process::{Child, Command};
use tokio::time::sleep;

use super::parent_thread;
use crate::error::system_error;
use crate::machine::cgroup::Cgroup;
use crate::shard::{COMMAND, JSON_LOGS, ON_GPU};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it ends the processes.
pub struct Shards {
    processes: Vec<Child>,
    /// They are here until the engine takes them.
    sockets: Vec<Arc<UnixStream>>,
    /// Each shard's rank, if there are several.
    pub peers: Vec<Option<Peers>>,
    oom_kills: Option<u64>,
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
            // An upgrade may have replaced the file that this process was started from.
            let mut command = Command::new("/proc/self/exe");
            command.arg0(std::env::args_os().next().unwrap_or_default());
            command.arg(COMMAND).args(json_logs.then_some(JSON_LOGS)).args(on_gpu.then_some(ON_GPU));
            command.envs(nccl_settings());
            // NCCL logs to standard output.
            command.stdin(OwnedFd::from(theirs)).stdout(io::stderr()).kill_on_drop(true);
            let process = parent_thread::spawn(command)?;
            let peers =
                memory.as_ref().map(|it| Peers { rank, ranks, memory: format!("/dev/fd/{}", it.as_raw_fd()).into() });
            Ok((process, Arc::new(ours), peers))
        };
        let oom_kills = Cgroup::own().oom_kills();
        let spawned: io::Result<_> = (0..ranks).map(spawn).collect();
        let (processes, sockets, peers) = spawned.map_err(system_error("start a shard"))?;
        Ok(Self { processes, sockets, peers, oom_kills })
    }

    /// Sends each shard its message, and waits for all their answers or for the first failure to load. `expected`
    /// takes apart the one kind of answer that the message calls for.
    pub async fn ask<Answer>(
        &mut self,
        messages: impl IntoIterator<Item = ToShard>,
        expected: fn(FromShard) -> Option<Answer>,
    ) -> Result<Vec<Answer>, LoadError> {
        let oom_kills = self.oom_kills;
        let asked = self.processes.iter_mut().zip(self.sockets.clone()).zip(messages);
        let asked = asked.map(|((process, socket), message)| async move {
            let answer = tokio::task::spawn_blocking(move || {
                let mut frame = Frame::default();
                frame.send(&mut &*socket, &message)?;
                frame.receive(&mut &*socket)
            });
            match answer.await {
                Ok(Ok(FromShard::LoadFailed(error))) => Err(error),
                Ok(Ok(answer)) => {
                    Ok(expected(answer).expect("a shard is this very program, so it keeps to the protocol"))
                }
                _ => Err(wait_for_exit(process, oom_kills).await),
            }
        });
        try_join_all(asked).await
    }

    pub fn take_sockets(&mut self) -> io::Result<Vec<UnixStream>> {
        self.sockets.drain(..).map(|socket| socket.try_clone()).collect()
    }

    /// Waits for any shard to exit, or to be stopped for `freeze_timeout`, and says which happened.
    pub async fn fault(&mut self, freeze_timeout: Option<Duration>) -> LoadError {
        let oom_kills = self.oom_kills;
        let freezes =
            select_all(self.processes.iter().map(|child| Box::pin(wait_for_freeze(child.id(), freeze_timeout))));
        let exits = select_all(self.processes.iter_mut().map(|child| Box::pin(wait_for_exit(child, oom_kills))));
        tokio::select! {
            (fault, ..) = exits => fault,
            (fault, ..) = freezes => fault,
        }
    }

    pub fn process_ids(&self) -> Vec<String> {
        self.processes.iter().filter_map(Child::id).map(|id| id.to_string()).collect()
    }

    /// Returns once they are gone, and their memory is free.
    pub async fn stop(&mut self) {
        self.processes.iter_mut().for_each(|child| _ = child.start_kill());
        for child in &mut self.processes {
            _ = child.wait().await;
        }
    }
}

/// Waits for a shard to end, and says how it did. The kernel had counted `oom_kills` when it started.
async fn wait_for_exit(child: &mut Child, oom_kills: Option<u64>) -> LoadError {
    let status = child.wait().await;
    let was_killed = status.as_ref().ok().and_then(ExitStatusExt::signal) == Some(Signal::KILL.as_raw());
    let how = status.map_or_else(|error| error.to_string(), |status| status.to_string());
    let need_less =
        "lower --max-batch-total-tokens, choose a 16-bit --dtype or --quantize, or give the server more memory.";
    match was_killed {
        true if Cgroup::own().oom_kills() > oom_kills => LoadError::new(
            format!("a shard ran out of memory, and the kernel killed it ({how})"),
            format!("To mend it, {need_less}"),
        ),
        true => LoadError::new(
            format!("a shard was killed ({how})"),
            format!(
                "The kernel has not counted it as an out-of-memory kill. If a daemon that watches memory did it, {need_less}"
            ),
        ),
        false => LoadError::new(
            format!("a shard has ended ({how})"),
            "Its last log lines are above. `penstock selftest` checks this machine's kernels.",
        ),
    }
}

/// Waits until a shard has been stopped for `limit`. This finds a frozen shard that is idle, with no step to time out.
async fn wait_for_freeze(process: Option<u32>, limit: Option<Duration>) -> LoadError {
    let Some((process, limit)) = process.zip(limit) else { return pending().await };
    let mut last_running = Instant::now();
    while last_running.elapsed() < limit {
        sleep(POLL_INTERVAL.min(limit)).await;
        let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
        if !stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('T')) {
            last_running = Instant::now();
        }
    }
    LoadError::new(
        format!("a shard has frozen: it has been stopped for {limit:?} (--step-timeout)"),
        "Find what sends it SIGSTOP.",
    )
}
