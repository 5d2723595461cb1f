//! What a trial leaves: a short summary in `NAME.txt`, and all that its processes wrote in `NAME.log`. Both are written
//! as it goes, so they are there even if it is killed.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use indicatif::HumanBytes;
use penstock_kernels::cuda::Card;
use penstock_protocol::LoadError;

use crate::harness::{Totals, Verdict, print_line};

/// The longest line in the summary. The log has the whole line.
const MAX_CHARACTERS: usize = 400;

pub struct TrialLog {
    folder: PathBuf,
    log: File,
    summary: File,
    lines: Vec<String>,
    totals: Totals,
    /// The first write that failed. The trial goes on, since its output is printed too.
    unwritten: Option<io::Error>,
}

impl TrialLog {
    pub fn create(folder: &Path, name: &str, kernels: &str, card: &Card) -> Result<Self, LoadError> {
        let create = |extension: &str| {
            let file = std::fs::create_dir_all(folder)
                .and_then(|()| File::create(folder.join(name).with_extension(extension)));
            file.map_err(|error| cannot_write(folder, &error))
        };
        let (log, summary, totals) = (create("log")?, create("txt")?, Totals::default());
        let mut record = Self { folder: folder.into(), log, summary, lines: Vec::new(), totals, unwritten: None };
        let commit = std::env::var("PENSTOCK_COMMIT").map_or(String::new(), |commit| format!(" at commit {commit}"));
        record.note(format!("== trial {name} of Penstock {}{commit}, with {kernels}", env!("CARGO_PKG_VERSION")));
        let Card { name, capability: (major, minor), total_bytes } = card;
        let driver = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
        let (memory, driver) = (HumanBytes(*total_bytes as u64), driver.lines().next().unwrap_or(""));
        record.note(format!("{name} (sm_{major}{minor}), {memory}. {driver}"));
        Ok(record)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.join(file)
    }

    pub fn log(&mut self, text: &str) {
        let written = writeln!(self.log, "{}", text.trim_end());
        self.keep(written);
    }

    /// Writes one more file.
    pub fn save(&mut self, file: &str, text: &str) {
        let written = std::fs::write(self.path(file), text);
        self.keep(written);
    }

    /// Adds a line to the summary.
    pub fn note(&mut self, line: String) {
        self.log(&line);
        let line: String = line.trim_end().chars().take(MAX_CHARACTERS).collect();
        let written = writeln!(self.summary, "{line}");
        self.keep(written);
        self.lines.push(line);
    }

    /// Adds a step to the summary, and prints it at once, to show progress.
    pub fn conclude(&mut self, name: &str, verdict: &Verdict) {
        self.totals.count(verdict);
        self.note(verdict.line(name));
        print_line(&self.lines[self.lines.len() - 1]);
    }

    fn keep(&mut self, written: io::Result<()>) {
        self.unwritten = self.unwritten.take().or(written.err());
    }

    pub fn close(mut self, took: Duration) -> Result<ExitCode, LoadError> {
        if self.totals == Totals::default() {
            return Err(LoadError::new("--only matches no step's name", "docs/trial.md lists the steps."));
        }
        self.note(format!("{} in {} s. The logs are in {}", self.totals, took.as_secs(), self.folder.display()));
        print_line(format!("\n{}", self.lines.join("\n")));
        match self.unwritten {
            Some(error) => Err(cannot_write(&self.folder, &error)),
            None => Ok(if self.totals.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        }
    }
}

fn cannot_write(folder: &Path, error: &io::Error) -> LoadError {
    LoadError::new(format!("cannot write to {}: {error}", folder.display()), "Give --out a folder with room in it.")
}
