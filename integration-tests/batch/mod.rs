//! `penstock batch`, on files in a folder of the test's own.

mod ambiguous;
mod answers;
mod earlier;
mod encoders;
mod generation_config;
mod images;
mod openai;
mod reading;
mod resuming;
mod speech;
mod stopping;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Launch, assert_mentions};

const BAD_RECORDS: i32 = 3;

struct Job {
    model: PathBuf,
    folder: TempDir,
}

struct Ran {
    status: i32,
    stdout: String,
    log: String,
}

impl Job {
    fn new(model: impl AsRef<Path>) -> Self {
        Self { model: model.as_ref().into(), folder: tempfile::tempdir().unwrap() }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(file), content).unwrap();
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).unwrap()
    }

    fn launch(&self) -> Launch {
        Launch::with_subcommand(Some("batch"), &self.model).flags("--threads 1")
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = self.launch().flags(flags).command();
        command.current_dir(self.folder.path());
        command
    }

    fn run(&self, flags: &str) -> Ran {
        Ran::of(&mut self.command(flags), b"")
    }
}

impl Ran {
    fn of(command: &mut Command, stdin: &[u8]) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        process.stdin.take().unwrap().write_all(stdin).unwrap();
        let output = process.wait_with_output().unwrap();
        let [stdout, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!log.contains("panicked"), "{log}");
        Self { status: output.status.code().unwrap(), stdout, log }
    }

    #[track_caller]
    fn ends_with(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}", self.log);
        self
    }

    #[track_caller]
    fn assert_refused(self, words: &[&str]) {
        assert_mentions(&self.ends_with(1).log, words);
    }

    /// Before the model has loaded.
    #[track_caller]
    fn assert_refused_at_once(self, words: &[&str]) {
        assert!(!self.log.contains("shard processes"), "{}", self.log);
        self.assert_refused(words);
    }

    fn rows(&self) -> Vec<Value> {
        rows(&self.stdout)
    }
}

fn rows(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn lines<'a>(records: impl IntoIterator<Item = &'a Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

/// In a tiny model's words, and of mixed lengths.
fn records(count: usize) -> Vec<Value> {
    let text = |id: usize| (0..=id * 7 % 11).map(|at| format!("t{}", 4 + (id + at * at) % 30)).collect::<Vec<_>>();
    (0..count).map(|id| json!({"id": id, "text": text(id).join(" ")})).collect()
}
