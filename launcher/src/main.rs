//! The `penstock` binary: it finds a model, starts shards as child processes, and runs the router in front of them.

mod adapters;
mod checked;
mod cli;
mod error;
mod generation;
mod grammar_trial;
mod inspect;
mod limits;
mod load;
mod logging;
mod machine;
mod models;
mod serve;
mod shard;
mod signals;
mod speculation;
mod supervisor;
mod text;

use std::process::ExitCode;

use penstock_protocol::LoadError;
use penstock_tools::{Host, selftest, trial};

use self::cli::vllm::Translation;
use self::cli::{Cli, Command, batch, bench, health, key};
use self::error::system_error;
use self::machine::device;
use self::signals::StopSignals;

const HOST: Host = Host { available_memory: machine::device::available_memory, flag_variables: Cli::flag_variables };

/// Routing is light work, and the cores are the shard's.
const ROUTER_THREADS: usize = 2;

fn main() -> ExitCode {
    let status = run_to_the_end();
    logging::flush();
    status
}

fn run_to_the_end() -> ExitCode {
    // A shard inherits the variables but not the flags that overrode them, so it must not read them as flags.
    if std::env::args_os().nth(1).is_some_and(|first| first == shard::COMMAND) {
        return shard::run().map_or_else(|error| logging::fatal(&error), |()| ExitCode::SUCCESS);
    }
    if std::env::args_os().nth(1).is_some_and(|first| first == grammar_trial::COMMAND) {
        return grammar_trial::run();
    }
    let cli = Cli::read();
    logging::start(cli.logs_json(), false);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(ROUTER_THREADS).enable_all().build();
    let result = runtime.map_err(system_error("start the router's threads")).and_then(|runtime| {
        let result = runtime.block_on(run(cli));
        // A download, an archive or a tokenizer may still be at work on a thread that cannot be interrupted.
        runtime.shutdown_background();
        result
    });
    penstock_hub::discard_scratch();
    result.unwrap_or_else(|error| logging::fatal(&error))
}

async fn run(cli: Cli) -> Result<ExitCode, LoadError> {
    match cli.command {
        None => serve::run(cli.flags, &cli.given, None).await.map(|()| ExitCode::SUCCESS),
        Some(Command::Serve(mut flags)) => {
            cli.from_vllm.iter().for_each(Translation::log);
            let task = if cli.from_vllm.is_some() { None } else { serve::sagemaker::prepare(&mut flags)? };
            serve::run(*flags, &cli.given, task).await.map(|()| ExitCode::SUCCESS)
        }
        Some(Command::Batch(flags)) => batch::run(*flags).await,
        Some(Command::Inspect(flags)) => until_stopped(move || Ok(inspect::run(&flags))).await,
        Some(Command::Selftest { device, flags }) => {
            unless_stopped(selftest::run(flags, || device::choose_one(&device), HOST)).await
        }
        Some(Command::Trial(flags)) => unless_stopped(trial::run(flags, HOST)).await,
        Some(Command::Bench(flags)) => {
            until_stopped(move || bench::run(&flags, HOST).map(|()| ExitCode::SUCCESS)).await
        }
        Some(Command::Key(flags)) => until_stopped(move || key::run(flags)).await,
        Some(Command::Health(flags)) => until_stopped(move || health::run(&flags)).await,
        Some(Command::Completions { shell }) => Ok(Cli::print_completions(shell)),
    }
}

/// Runs `work` that blocks, unless a signal comes first.
async fn until_stopped(
    work: impl FnOnce() -> Result<ExitCode, LoadError> + Send + 'static,
) -> Result<ExitCode, LoadError> {
    unless_stopped(async { tokio::task::spawn_blocking(work).await.unwrap_or(Ok(ExitCode::FAILURE)) }).await
}

/// Runs `work`, and drops it if a signal comes first.
async fn unless_stopped(work: impl Future<Output = Result<ExitCode, LoadError>>) -> Result<ExitCode, LoadError> {
    let mut signals = StopSignals::listen()?;
    tokio::select! {
        status = work => status,
        () = signals.recv() => Ok(ExitCode::FAILURE),
    }
}
