//! Runs a step in a process of its own.

use std::ffi::OsString;
use std::io;

use tokio::time::Instant;

use super::suite::Suite;
use crate::harness::{Device, Exit, Process, Verdict};

pub struct Outcome {
    pub name: String,
    pub verdict: Verdict,
    /// What the process wrote besides its verdict.
    pub remarks: String,
}

impl Suite {
    /// Runs the step under `wrapper`, such as a sanitizer with its flags, unless that is empty. It passes only if the
    /// step says so, and the process then exits successfully before the `deadline`.
    pub async fn run_isolated(&self, name: &str, wrapper: &[OsString], deadline: Option<Instant>) -> Outcome {
        let ended = match deadline {
            Some(deadline) if deadline <= Instant::now() => Err(io::Error::other("the deadline had passed")),
            _ => async { self.spawn(name, wrapper)?.finish(deadline).await }.await,
        };
        match ended {
            Ok(ended) => Outcome::of(name, &ended),
            Err(error) => {
                let verdict = Verdict::Failed(format!("it did not run: {error}"));
                Outcome { name: name.into(), verdict, remarks: String::new() }
            }
        }
    }

    fn spawn(&self, name: &str, wrapper: &[OsString]) -> io::Result<Process> {
        let words = [wrapper, &[std::env::current_exe()?.into()]].concat();
        let mut step = self.host.command(&words[0]);
        step.args(&words[1..]).args(["selftest", "--step", name]);
        match self.device {
            Device::Cpu { threads } => step.args(["--device", "cpu", "--threads", &threads.to_string()]),
            Device::Cuda => step.args(["--device", "cuda"]),
        };
        step.args(self.quick.then_some("--quick")).args(self.sanitized.then_some("--sanitized"));
        if let Some(golden) = &self.golden {
            step.arg("--golden").arg(golden);
        }
        Process::spawn(step)
    }
}

impl Outcome {
    fn of(name: &str, ended: &Exit) -> Self {
        let said = Verdict::find(&ended.output, name);
        let own_line = said.as_ref().map(|verdict| verdict.line(name));
        let remarks: Vec<_> = ended.output.lines().filter(|&line| Some(line) != own_line.as_deref()).collect();
        let verdict = match (said, ended.error()) {
            (Some(failed @ Verdict::Failed(_)), _) => failed,
            (_, Some(error)) => Verdict::Failed(error),
            (Some(verdict), None) => verdict,
            (None, None) => Verdict::Failed("it ended without a verdict".into()),
        };
        Self { name: name.into(), verdict, remarks: remarks.join("\n") }
    }

    /// The verdict's line, and after a failure the remarks.
    pub fn report(&self) -> String {
        let remarks = self.remarks.lines().filter(|_| matches!(self.verdict, Verdict::Failed(_)));
        remarks.fold(self.verdict.line(&self.name), |report, line| format!("{report}\n        {line}"))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_step_passes_only_if_it_says_so_and_its_process_ends_well() {
        let line = |wait_status: Option<i32>, output: &str| {
            let ended = Exit { status: wait_status.map(ExitStatusExt::from_raw), output: output.into() };
            Outcome::of("embed", &ended).verdict.line("embed")
        };
        assert_eq!(line(Some(0), "a banner\nok      embed: fine\n"), "ok      embed: fine");
        assert_eq!(line(Some(1 << 8), "FAILED  embed: wrong\n"), "FAILED  embed: wrong");
        assert_eq!(line(Some(0), "ok      int4 embed: fine\n"), "FAILED  embed: it ended without a verdict");
        assert_eq!(line(None, "ok      embed: fine\n"), "FAILED  embed: it was cut short by its deadline");
        assert!(line(Some(86 << 8), "ok      embed: fine\n1 error\n").starts_with("FAILED  embed: it ended with exit"));
        assert!(line(Some(11), "").contains("SIGSEGV"));
    }
}
