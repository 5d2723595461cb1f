//! A shard process's `main`.

use std::io;
use std::os::fd::AsFd;

use penstock_protocol::LoadError;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};
use tokio::signal::unix::{SignalKind, signal};

/// The first argument of a shard's command line.
pub const COMMAND: &str = "shard";
pub const JSON_LOGS: &str = "--json-output";
pub const ON_GPU: &str = "--gpu";

pub fn run() -> Result<(), LoadError> {
    let has = |flag: &str| std::env::args_os().any(|argument| argument == flag);
    let on_gpu = has(ON_GPU);
    crate::logging::start(has(JSON_LOGS), true);
    // The watchdog would be stopped along with the rest of a frozen shard.
    _ = set_parent_process_death_signal(Some(Signal::KILL));
    // It is started through /proc, and would be listed as `exe`.
    _ = rustix::thread::set_name(c"penstock");
    let serve = || {
        // A terminal or a service manager signals every process at once, and the launcher needs the shard while it
        // drains. These handlers stay in place, so the signals do nothing.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let _ignored =
            runtime.block_on(async { signal(SignalKind::interrupt()).and(signal(SignalKind::terminate())) })?;
        std::thread::Builder::new().name("watchdog".into()).spawn(move || end_with_the_launcher(on_gpu))?;
        let socket = io::stdin().as_fd().try_clone_to_owned()?.into();
        penstock_shard::serve(socket)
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
