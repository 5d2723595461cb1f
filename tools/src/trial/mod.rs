//! `penstock trial`: three commands for a GPU that is at hand only briefly. Each ends within ten minutes whatever
//! hangs, needs no network, goes on after a failure, and prints its summary last.

mod check;
mod context;
mod log;
mod serve;
mod speed;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Subcommand};
use penstock_kernels::cuda::{Unavailable, describe_kernels, survey};
use penstock_protocol::LoadError;
use tokio::time::Instant;

use self::context::{Clock, Trial};
use self::log::TrialLog;
use crate::harness::{Host, print_line};

#[derive(Args)]
pub struct TrialFlags {
    #[command(subcommand)]
    kind: Kind,
    /// The folder for the summary and the logs.
    #[arg(long, global = true, env, value_name = "FOLDER", default_value = "penstock-trial")]
    out: PathBuf,
    /// Seconds for the whole command. Each step's own limit grows and shrinks with it.
    #[arg(long, global = true, value_name = "SECONDS", default_value_t = Clock::DEFAULT_SECONDS)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=86_400))]
    limit: u32,
    /// Run only the steps whose names contain this.
    #[arg(long, global = true, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// Use small cases and tiny models, to test the trial itself on emulated CUDA libraries.
    #[arg(long, global = true)]
    tiny: bool,
}

#[derive(Subcommand)]
enum Kind {
    /// Is it right? The self-test, and its small cases under three of compute-sanitizer's tools.
    Check,
    /// Does it serve? Random checkpoints of real size over HTTP, held against the CPU.
    Serve,
    /// How fast? Shares of the card's ceilings, a profile by kernel, and PyTorch beside it.
    Speed {
        /// The Python that has torch and transformers. Without them, that part is skipped.
        #[arg(long, default_value = "python3")]
        python: PathBuf,
    },
    /// Name the GPU kernels in this binary, or fail if it has none.
    #[command(hide = true)]
    Kernels,
}

pub async fn run(flags: TrialFlags, host: Host) -> Result<ExitCode, LoadError> {
    let clock = Clock { start: Instant::now(), limit: Duration::from_secs(flags.limit.into()) };
    let kernels = describe_kernels().ok_or_else(|| {
        let remedy = "Build it with kernels/cuda/build. A plain `cargo build` or `cargo test` replaces that binary.";
        LoadError::new("this binary has no GPU kernels", remedy)
    })?;
    let begin = |name: &'static str| {
        let cards = survey(1).map_err(|Unavailable { cause, remedy, .. }| LoadError::new(cause, remedy))?;
        let record = TrialLog::create(&flags.out, name, &kernels, &cards[0])?;
        Ok::<_, LoadError>(Trial { host, only: flags.only, tiny: flags.tiny, clock, record })
    };
    let Trial { clock, record, .. } = match &flags.kind {
        Kind::Check => check::run(begin("check")?).await,
        Kind::Serve => serve::run(begin("serve")?).await,
        Kind::Speed { python } => speed::run(begin("speed")?, python).await,
        Kind::Kernels => {
            print_line(&kernels);
            return Ok(ExitCode::SUCCESS);
        }
    };
    record.close(clock.start.elapsed())
}
