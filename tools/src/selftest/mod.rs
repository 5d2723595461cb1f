//! `penstock selftest`: whether this machine's device computes what the reference does.
//!
//! Each step has a process of its own, since one illegal address ruins a GPU's context for all that follows.

mod cpu;
mod gpu;
mod isolated;
mod logits;
mod suite;

use std::io;
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use clap::Args;
use futures::{StreamExt, stream};
use penstock_kernels::cuda::{describe_kernels, nccl_settings};
use penstock_protocol::LoadError;

pub(crate) use self::isolated::Outcome;
use self::suite::Step;
pub(crate) use self::suite::Suite;
use crate::harness::{Device, Host, Totals, Verdict, describe_cpu, print_line};

/// Each job takes a CUDA context and some gigabytes of the card.
const DEFAULT_GPU_JOBS: usize = 4;

#[derive(Args)]
pub struct SelftestFlags {
    /// Keep to few and small cases, for an emulator or compute-sanitizer.
    #[arg(long)]
    quick: bool,
    /// Run only the steps whose names contain this.
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Steps to run in parallel [default: 1 on the CPU; on a GPU one for each core, up to 4].
    #[arg(long)]
    jobs: Option<NonZeroUsize>,
    /// Write what a GPU's PTX wrappers gave to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    golden: Option<PathBuf>,
    /// Run the step of exactly this name, in this process, as a debugger or a sanitizer needs.
    #[arg(long, value_name = "NAME", conflicts_with_all = ["only", "jobs"])]
    step: Option<String>,
    /// Allocate each buffer separately and run one kernel at a time, so that compute-sanitizer sees every bad access.
    #[arg(long)]
    sanitized: bool,
}

pub async fn run(
    flags: SelftestFlags,
    choose_device: impl FnOnce() -> Result<Device, LoadError>,
    host: Host,
) -> Result<ExitCode, LoadError> {
    if flags.step.as_deref() == Some(gpu::NCCL) {
        take_nccl_settings().map_err(|error| {
            let remedy = "Check the limits on memory, processes and open files.";
            LoadError::new(format!("cannot start again with NCCL's settings: {error}"), remedy)
        })?;
    }
    let device = choose_device()?;
    if (flags.golden.is_some() || flags.sanitized) && !matches!(device, Device::Cuda) {
        let cause = "--golden and --sanitized are for a GPU, and the device is the CPU";
        return Err(LoadError::new(cause, "Leave them out."));
    }
    let suite = Suite { device, host, quick: flags.quick, sanitized: flags.sanitized, golden: flags.golden };
    let failed = match flags.step {
        Some(name) => {
            let ran = tokio::task::spawn_blocking(move || suite.run_here(&name)).await;
            matches!(ran.unwrap_or_else(|_| Ok(Verdict::Failed("it panicked".into())))?, Verdict::Failed(_))
        }
        None => run_all(&suite, flags.only.as_deref().unwrap_or(""), flags.jobs).await?.failed > 0,
    };
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// NCCL reads its settings from the variables, and a process with threads can change those only by starting again.
fn take_nccl_settings() -> io::Result<()> {
    if nccl_settings().next().is_none() {
        return Ok(());
    }
    Err(Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)).envs(nccl_settings()).exec())
}

async fn run_all(suite: &Suite, only: &str, jobs: Option<NonZeroUsize>) -> Result<Totals, LoadError> {
    let names: Vec<_> = suite.names().into_iter().filter(|name| name.contains(only)).collect();
    if names.is_empty() {
        return Err(LoadError::new("--only matches no step's name", "Run without it to see the names."));
    }
    let (computes, default_jobs) = match suite.device {
        Device::Cpu { threads } => (describe_cpu(threads), 1),
        Device::Cuda => (describe_kernels().unwrap_or_default(), jobs_within(DEFAULT_GPU_JOBS)),
    };
    print_line(format!("Penstock {}; {computes}", env!("CARGO_PKG_VERSION")));
    let outcomes = stream::iter(&names).map(|name| suite.run_isolated(name, &[], None));
    let (mut outcomes, mut totals) =
        (outcomes.buffer_unordered(jobs.map_or(default_jobs, usize::from)), Totals::default());
    while let Some(outcome) = outcomes.next().await {
        totals.count(&outcome.verdict);
        print_line(outcome.report());
    }
    print_line(&totals);
    Ok(totals)
}

/// One for each core, up to `most`.
pub(crate) fn jobs_within(most: usize) -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(most)
}

impl Suite {
    pub fn names(&self) -> Vec<String> {
        self.steps().into_iter().map(|step| step.name).collect()
    }

    fn steps(&self) -> Vec<Step> {
        match self.device {
            Device::Cpu { threads } => cpu::steps(threads, self.quick),
            Device::Cuda => gpu::steps(self),
        }
    }

    fn run_here(&self, name: &str) -> Result<Verdict, LoadError> {
        let step = self.steps().into_iter().find(|step| step.name == name).ok_or_else(|| {
            LoadError::new(format!("no step is called {name:?}"), "Run without --step to see the names.")
        })?;
        let verdict = (step.run)();
        print_line(verdict.line(name));
        Ok(verdict)
    }
}
