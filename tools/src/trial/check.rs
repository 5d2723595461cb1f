//! Is it right? The whole self-test, and then its small cases under compute-sanitizer's tools.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use futures::{StreamExt, stream};
use penstock_kernels::cuda::KERNEL_PREFIX;
use tokio::time::Instant;

use super::context::Trial;
use crate::harness::{Device, Totals, Verdict};
use crate::selftest::{Outcome, Suite, jobs_within};

const SELFTEST_SECONDS: u32 = 240;
/// compute-sanitizer has ten ports to reach its processes by.
const MAX_JOBS: usize = 8;
/// The slowest is last, so that it has all the time that the others leave. Initcheck is of no use: it misses what
/// cuBLASLt writes on Hopper, and takes a short `cp.async` for a read of 16 bytes. Unwritten memory holds NaN instead.
const TOOLS: [&str; 3] = ["memcheck", "synccheck", "racecheck"];
/// The sanitizer's exit code when it has found a fault. No step ends so by itself.
const SANITIZER_ERROR: i32 = 86;
/// How many of each suite's failures the summary quotes.
const MAX_QUOTED_FAILURES: usize = 4;

pub async fn run(mut trial: Trial) -> Trial {
    let golden = Some(trial.record.path("golden.json"));
    let suite = Suite { device: Device::Cuda, host: trial.host, quick: trial.tiny, sanitized: false, golden };
    let tools: Vec<_> = TOOLS.into_iter().filter(|tool| trial.wants(tool)).collect();
    if trial.wants("selftest") {
        let deadline = if tools.is_empty() { trial.clock.share(1) } else { trial.clock.within(SELFTEST_SECONDS) };
        run_suite(&mut trial, "selftest", &suite, &[], deadline).await;
    }

    let (suite, sanitizer) = (Suite { quick: true, sanitized: true, golden: None, ..suite }, find_sanitizer());
    for (index, &tool) in tools.iter().enumerate() {
        let Some(sanitizer) = &sanitizer else {
            trial.record.conclude(tool, &Verdict::Skipped("compute-sanitizer is not on PATH".into()));
            continue;
        };
        let (wrapper, deadline) = (wrapper(sanitizer, tool), trial.clock.share(tools.len() - index));
        run_suite(&mut trial, tool, &suite, &wrapper, deadline).await;
    }
    trial
}

fn find_sanitizer() -> Option<PathBuf> {
    let folders = std::env::var_os("PATH")?;
    std::env::split_paths(&folders).map(|folder| folder.join("compute-sanitizer")).find(|path| path.is_file())
}

fn wrapper(sanitizer: &Path, tool: &str) -> Vec<OsString> {
    let own_flags = match tool {
        // cuBLASLt and NCCL make calls that they expect to fail. The padding parts one allocation from the next.
        "memcheck" => "--report-api-errors no --padding 256".into(),
        // It fails with an illegal address after a cuBLASLt kernel that it was told to pass over.
        "racecheck" => String::new(),
        _ => format!("--kernel-name kns={KERNEL_PREFIX}"),
    };
    let flags =
        format!("--tool {tool} --error-exitcode {SANITIZER_ERROR} --print-limit 5 --show-backtrace device {own_flags}");
    [sanitizer.into()].into_iter().chain(flags.split_whitespace().map(OsString::from)).collect()
}

/// A step that the `deadline` cuts short, or keeps from starting, has failed.
async fn run_suite(trial: &mut Trial, title: &str, suite: &Suite, wrapper: &[OsString], deadline: Instant) {
    let (names, start) = (suite.names(), Instant::now());
    let outcomes = stream::iter(&names).map(|name| suite.run_isolated(name, wrapper, Some(deadline)));
    let (mut outcomes, mut totals) = (outcomes.buffer_unordered(jobs_within(MAX_JOBS)), Totals::default());
    let mut quoted = Vec::new();
    trial.record.log(&format!("== {title} {wrapper:?}"));
    while let Some(outcome) = outcomes.next().await {
        trial.record.log(&outcome.report());
        let Outcome { name, verdict, .. } = outcome;
        totals.count(&verdict);
        let is_quoted = match verdict {
            Verdict::Failed(_) => totals.failed <= MAX_QUOTED_FAILURES,
            // The first names the card and the libraries.
            Verdict::Passed(_) => wrapper.is_empty() && name == names[0],
            Verdict::Skipped(_) => wrapper.is_empty(),
        };
        quoted.extend(is_quoted.then(|| format!("  {}", verdict.line(&name))));
    }
    let words = format!("{totals} in {} s", start.elapsed().as_secs());
    trial.record.conclude(title, &if totals.failed == 0 { Verdict::Passed(words) } else { Verdict::Failed(words) });
    quoted.into_iter().for_each(|line| trial.record.note(line));
}
