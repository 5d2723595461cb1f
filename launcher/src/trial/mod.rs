//! `penstock trial`: three commands for a GPU that is at hand only briefly. Each ends within ten minutes whatever hangs,
//! needs no network, goes on after a failure, and prints its summary last.

mod check;
mod record;
mod serve;
mod speed;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Subcommand};
use penstock_kernels::cuda::{Unavailable, describe_kernels, survey};
use penstock_protocol::LoadError;
use tokio::time::Instant;

use self::record::Record;
use crate::offline::say;

/// The layers of Qwen3-30B-A3B that are kept. All 48 would take 61 GB of the disk and of the card, and run no other kernel.
const MIXTURE_LAYERS: usize = 12;

#[derive(Args)]
pub struct TrialFlags {
    #[command(subcommand)]
    question: Question,
    /// The folder for the summary and the logs.
    #[arg(long, global = true, env, value_name = "FOLDER", default_value = "penstock-trial")]
    out: PathBuf,
    /// Seconds for the whole command. Each step's own limit grows and shrinks with it.
    #[arg(long, global = true, value_name = "SECONDS", default_value_t = Clock::USUAL_SECONDS)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=86_400))]
    limit: u32,
    /// Run only the steps whose names contain this.
    #[arg(long, global = true, value_name = "TEXT")]
    only: Option<String>,
    /// Use small cases and tiny models, to rehearse it on the stand-ins.
    #[arg(long, global = true)]
    tiny: bool,
}

#[derive(Subcommand)]
enum Question {
    /// Is it right? The self-test, and its small cases under compute-sanitizer's four tools.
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

struct Trial {
    only: String,
    tiny: bool,
    clock: Clock,
    record: Record,
}

struct Clock {
    start: Instant,
    limit: Duration,
}

pub async fn run(flags: TrialFlags) -> Result<ExitCode, LoadError> {
    let clock = Clock { start: Instant::now(), limit: Duration::from_secs(flags.limit.into()) };
    let kernels = describe_kernels().ok_or_else(|| {
        let remedy = "Build it with kernels/cuda/build. A plain `cargo build` or `cargo test` replaces that binary.";
        LoadError::new("this binary has no GPU kernels", remedy)
    })?;
    let begin = |name: &'static str| {
        let cards = survey(1).map_err(|Unavailable { cause, remedy, .. }| LoadError::new(cause, remedy))?;
        let record = Record::create(&flags.out, name, &kernels, &cards[0])?;
        Ok::<_, LoadError>(Trial { only: flags.only.clone().unwrap_or_default(), tiny: flags.tiny, clock, record })
    };
    let Trial { clock, record, .. } = match &flags.question {
        Question::Check => check::run(begin("check")?).await,
        Question::Serve => serve::run(begin("serve")?).await,
        Question::Speed { python } => speed::run(begin("speed")?, python).await,
        Question::Kernels => {
            say(&kernels);
            return Ok(ExitCode::SUCCESS);
        }
    };
    record.close(clock.start.elapsed())
}

impl Trial {
    fn wants(&self, step: &str) -> bool {
        step.contains(&self.only)
    }
}

impl Clock {
    /// What is left of ten minutes is for killing what hangs, and for removing the checkpoints.
    const USUAL_SECONDS: u32 = 560;

    /// The deadline of a step that starts now, and may take so many `seconds` of the usual limit.
    fn within(&self, seconds: u32) -> Instant {
        (Instant::now() + self.limit * seconds / Self::USUAL_SECONDS).min(self.start + self.limit)
    }

    /// The deadline of the first of so many `steps`, which share the rest of the time.
    fn share(&self, steps: usize) -> Instant {
        Instant::now() + self.limit.saturating_sub(self.start.elapsed()) / steps as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_deadline_passes_the_whole_limit() {
        let limit = Duration::from_secs(56);
        let clock = Clock { start: Instant::now(), limit };
        assert_eq!(clock.within(100_000), clock.start + limit);
        assert!(clock.within(100) <= Instant::now() + Duration::from_secs(10));
        assert!(clock.share(4) <= Instant::now() + limit / 4);
    }
}
