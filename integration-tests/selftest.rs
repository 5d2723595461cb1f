//! `penstock selftest`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::assert_mentions;

pub const PENSTOCK: &str = env!("CARGO_BIN_EXE_penstock");

pub struct Ran {
    pub ok: bool,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { ok: output.status.success(), stdout, stderr }
}

impl Ran {
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.ok, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn assert_fails_with(self, words: &[&str]) {
        assert!(!self.ok && !self.stderr.contains("panicked"), "{}{}", self.stdout, self.stderr);
        assert_mentions(&(self.stdout + &self.stderr), words);
    }
}

pub fn command(program: impl AsRef<OsStr>, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).args(arguments.split_whitespace());
    command
}

pub fn penstock(arguments: &str) -> Command {
    command(PENSTOCK, arguments)
}

/// The folder of the stand-ins that have no sanitizer.
pub fn standins() -> PathBuf {
    Path::new(&std::env::var_os("PENSTOCK_STANDINS").expect("kernels/cuda/test sets it")).join("plain")
}

#[test]
fn the_cpu_passes_every_step_that_applies_to_it() {
    let report = run(&mut penstock("selftest --device cpu --quick")).success();
    assert_mentions(
        &report,
        &["Penstock 0.", "ok      self-attention: 36 cases", "ok      logits of tiny-t5 in float16"],
    );
    assert!(report.ends_with("30 passed, 0 failed, 0 skipped\n"), "{report}");
}

#[test]
fn steps_are_chosen_by_name() {
    let report = run(&mut penstock("selftest --device cpu --only logits")).success();
    assert!(report.ends_with("7 passed, 0 failed, 0 skipped\n"), "{report}");
    run(&mut penstock("selftest --device cpu --only nothing")).assert_fails_with(&["matches no step"]);
    run(&mut penstock("selftest --device cpu --step logits")).assert_fails_with(&["no step is called"]);
    run(&mut penstock("selftest --device cpu --golden unwritten")).assert_fails_with(&["--golden", "CPU"]);
}

#[test]
#[ignore = "needs the stand-ins: kernels/cuda/test runs it"]
fn cuda_kernels_fit_twice_on_a_multiprocessor_of_100_kib() {
    let mut kernels = penstock("selftest --device cuda --step kernels");
    let report = run(kernels.env("LD_LIBRARY_PATH", standins()).env("STANDIN_CAPABILITY", "89")).success();
    let pairs =
        ["attention 128", "matmul 16", "int8 1", "int8 32", "int8 64", "int4 1", "int4 32", "int4 64", "Q4_K 1"];
    pairs.iter().for_each(|kernel| assert_mentions(&report, &[&format!("{kernel} (2)")]));
}

#[test]
#[ignore = "needs the stand-ins: kernels/cuda/test runs it"]
fn cuda_step_that_crashes_is_reported_with_its_last_words() {
    // The stand-in aborts if NCCL would open its monitor's port, which it does only when it is asked to.
    run(penstock("selftest --device cuda --quick --step NCCL").env("LD_LIBRARY_PATH", standins())).success();
    let mut selftest = penstock("selftest --device cuda --quick --jobs 1 --only N");
    run(selftest.env("LD_LIBRARY_PATH", standins()).env("NCCL_RAS_ENABLE", "1")).assert_fails_with(&[
        "FAILED  NCCL: it ended with signal",
        "port 28028",
        "0 passed, 1 failed",
    ]);
}

#[test]
#[ignore = "needs the stand-ins: kernels/cuda/test runs it"]
fn cuda_self_test_says_what_it_lacks() {
    let selftest = |flags: &str, libraries: &Path| {
        let mut command = penstock(&format!("selftest --quick {flags}"));
        command.env("LD_LIBRARY_PATH", libraries);
        command
    };
    run(selftest("--device cuda", &standins()).env("STANDIN_CARDS", "0")).assert_fails_with(&["GPU"]);
    let fallback = run(selftest("--only embed", &standins()).env("STANDIN_CARDS", "0").env("CUDA_VISIBLE_DEVICES", ""));
    assert_mentions(&fallback.stderr, &["running on the CPU"]);
    run(selftest("--only PTX --golden", &standins()).arg(standins()))
        .assert_fails_with(&["FAILED  PTX wrappers: cannot write", "0 passed, 1 failed"]);

    // An empty file hides any NCCL that this machine has.
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libnccl.so.2"), "").unwrap();
    let libraries = std::env::join_paths([folder.path(), &standins()]).unwrap();
    let report = run(&mut selftest("--only NCCL", libraries.as_ref())).success();
    assert_mentions(&report, &["skipped NCCL", "0 failed, 1 skipped"]);
}
