//! Runs that are killed, or that fail part-way.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};

use rustix::process::Signal;

use super::{Job, Ran, lines, records};
use crate::support::{Server, Tiny, assert_mentions, eventually};

const FLAGS: &str = "--input in.jsonl --max-new-tokens 40 --ignore-eos --temperature 2";
const RECORDS: usize = 800;

/// A run that takes one token a step, so that it is far from its end when it first writes.
struct Slow {
    process: Child,
    log: BufReader<ChildStderr>,
    shard: u32,
}

impl Slow {
    fn start(job: &Job, more: &str) -> Self {
        let flags = format!("{FLAGS} --output out.jsonl --max-concurrent-requests 1 --speculate 0 {more}");
        let mut process = job.command(&flags).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap());
        let shard = (&mut log).lines().find_map(|line| line.unwrap().split_once("shard processes: ")?.1.parse().ok());
        let slow = Self { process, log, shard: shard.unwrap() };
        wait_for_more(job);
        slow
    }

    fn ending(mut self) -> (Option<i32>, String) {
        let log = std::io::read_to_string(&mut self.log).unwrap();
        (self.process.wait().unwrap().code(), log)
    }
}

impl Drop for Slow {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn wait_for_more(job: &Job) {
    let size = || job.path("out.jsonl").metadata().map_or(0, |it| it.len());
    let before = size();
    eventually("more is written", || size() > before);
}

#[test]
fn no_kill_of_the_run_or_its_shard_changes_the_output() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.jsonl", lines(&records(RECORDS)));

    let run = Slow::start(&job, "");
    Server::signal(run.process.id(), Signal::KILL);
    assert_eq!(run.ending().0, None);

    let mut run = Slow::start(&job, "");
    Server::signal(run.shard, Signal::KILL);
    assert!((&mut run.log).lines().any(|line| line.unwrap().contains("restarted in")));
    wait_for_more(&job);
    Server::signal(run.process.id(), Signal::TERM);
    let (status, log) = run.ending();
    assert_mentions(&log, &["a signal", "The same command goes on"]);
    assert_eq!(status, Some(1));

    let run = Slow::start(&job, "--max-restarts 0");
    Server::signal(run.shard, Signal::KILL);
    let (status, log) = run.ending();
    assert_mentions(&log, &["giving up", "The same command goes on"]);
    assert_eq!(status, Some(1));

    assert!(job.read("out.jsonl").lines().count() < RECORDS);
    job.run(&format!("{FLAGS} --output out.jsonl")).ends_with(0);
    assert!(job.read("out.jsonl") == job.run(FLAGS).ends_with(0).stdout);
}

#[test]
fn a_run_whose_output_is_meddled_with_fails() {
    let tiny = Tiny::new("llama");
    let open = |path: &Path| File::options().write(true).open(path).unwrap();
    type Meddling<'a> = &'a dyn Fn(&Path);
    let cases: [(Meddling, &str); 6] = [
        (&|path| fs::remove_file(path).unwrap(), "removed"),
        (&|path| fs::remove_dir_all(path.parent().unwrap()).unwrap(), "removed"),
        (&|path| fs::rename(path.with_file_name("other"), path).unwrap(), "replaced"),
        (&|path| open(path).set_len(0).unwrap(), "cut short"),
        (&|path| File::options().append(true).open(path).unwrap().write_all(b"{}\n").unwrap(), "added to"),
        (&|path| open(path).write_all(b"[").unwrap(), "edited"),
    ];
    for (meddle, word) in cases {
        let job = Job::new(tiny.folder());
        job.write("in.jsonl", lines(&records(RECORDS)));
        job.write("other", "");
        let run = Slow::start(&job, "");
        meddle(&job.path("out.jsonl"));
        let (status, log) = run.ending();
        assert_mentions(&log, &[&format!("out.jsonl was {word}"), "not whole"]);
        assert_eq!(status, Some(1));
    }
}

#[test]
fn a_standard_output_that_is_full_fails_the_run_and_the_null_device_does_not() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.txt", "t5\n");
    let run = |redirection: &str| {
        let (plain, mut shell) = (job.command("--input in.txt --max-new-tokens 1"), Command::new("/bin/sh"));
        shell.args(["-c", &format!(r#"exec "$@" {redirection}"#), "sh"]).arg(plain.get_program());
        Ran::of(shell.args(plain.get_args()).env_clear().env("DEVICE", "cpu").current_dir(job.folder.path()), b"")
    };
    run(">/dev/full").assert_refused(&["cannot write standard output"]);
    run(">/dev/null").ends_with(0);
    // As Python's `subprocess.DEVNULL` opens it.
    run("1<>/dev/null").ends_with(0);
    run(">both.txt 2>&1").ends_with(0);
}

#[test]
fn a_full_disk_stops_the_run_and_the_next_goes_on() {
    let tiny = Tiny::new("llama");
    let job = Job::new(tiny.folder());
    job.write("in.jsonl", lines(&records(120)));
    let flags = "--input in.jsonl --max-new-tokens 12 --ignore-eos";
    let mut unlimited = job.command(&format!("{flags} --output out.jsonl"));
    let mut limited = Command::new("/bin/sh");
    limited.args(["-c", r#"trap "" XFSZ; ulimit -f 8; exec "$@""#, "sh"]).arg(unlimited.get_program());
    limited.args(unlimited.get_args()).env_clear().env("DEVICE", "cpu").current_dir(job.folder.path());
    let whole = job.run(flags).ends_with(0).stdout;
    Ran::of(&mut limited, b"").assert_refused(&["cannot write out.jsonl", "Make room"]);
    assert!((1..whole.len()).contains(&job.read("out.jsonl").len()));
    Ran::of(&mut unlimited, b"").ends_with(0);
    assert_eq!(job.read("out.jsonl"), whole);
}
