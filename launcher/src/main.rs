//! The `penstock` binary: it finds a model, starts a shard as a child process, and runs the router in front of it.

mod flags;
mod limits;
mod logging;
mod serve;
mod shard;
mod source;
mod text;

use std::process::ExitCode;

use clap::Parser;
use penstock_protocol::LoadError;

use self::flags::{Cli, Command};

/// Routing is light work, and the cores are the shard's.
const ROUTER_THREADS: usize = 2;

fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::start(cli.flags.json_output);
    let runtime = || tokio::runtime::Builder::new_multi_thread().worker_threads(ROUTER_THREADS).enable_all().build();
    let result = match cli.command {
        Some(Command::Shard) => shard::run(),
        None => runtime().map_err(system_error("start the router's threads")).and_then(|runtime| {
            let result = runtime.block_on(serve::run(cli.flags));
            // A download or a tokenizer may still be at work on a thread that cannot be interrupted.
            runtime.shutdown_background();
            result
        }),
    };
    result.map_or_else(|error| logging::fatal(&error), |()| ExitCode::SUCCESS)
}

/// For a failure of the operating system while trying to do `what`.
fn system_error(what: &str) -> impl Fn(std::io::Error) -> LoadError {
    move |error| {
        LoadError::new(format!("cannot {what}: {error}"), "Check the limits on memory, processes and open files.")
    }
}
