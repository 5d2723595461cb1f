//! Compiles the CUDA kernels if `PENSTOCK_NVCC` names a compiler. Without one, the binary has none.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

const OPTIONS: &[&str] = &[
    "-std=c++17",
    "-fatbin",
    "--threads=0",
    "-Werror=all-warnings",
    "-Xptxas=-warn-spills,-Werror",
    // It changes no code, and lets a sanitizer name the line.
    "-lineinfo",
    "-Xfatbin=-compress-all",
];
/// Machine code runs on the later cards of the same major version too. A driver cannot compile the PTX of a later nvcc,
/// so that is only for cards that are newer than all these.
const ARCHITECTURES: &[u32] = &[80, 90, 100, 120];
/// Jetson's Orin and Thor, which run only their own.
const ON_ARM: &[u32] = &[87, 110];
/// These can leave stale values in registers after nested divergent branches, which our kernels have. NVIDIA's release
/// notes for CUDA 13.2 Update 2 list the mend as 6111901.
const FAULTY: Range<[u32; 3]> = [12, 8, 0]..[13, 2, 86];

fn main() {
    println!("cargo::rerun-if-env-changed=PENSTOCK_NVCC");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
    let fatbin = out.join("kernels.fatbin");
    let toolkit = match std::env::var_os("PENSTOCK_NVCC").filter(|nvcc| !nvcc.is_empty()) {
        Some(nvcc) => compile(Path::new(&nvcc), &fatbin),
        None => {
            std::fs::write(&fatbin, []).expect("OUT_DIR is writable");
            "None".into()
        }
    };
    std::fs::write(out.join("toolkit.rs"), toolkit).expect("OUT_DIR is writable");
}

/// Returns the value of `TOOLKIT`, as Rust.
fn compile(nvcc: &Path, fatbin: &Path) -> String {
    watch_sources();
    let version @ [major, minor, patch] = version(nvcc).expect("nvcc --version names its release");
    assert!(
        !FAULTY.contains(&version),
        "PENSTOCK_NVCC is nvcc {major}.{minor}.{patch}, and those from 12.8 to 13.2 Update 1 can compile the kernels \
         wrongly. Unset it and run kernels/cuda/build, which installs a sound one."
    );
    let known = run(Command::new(nvcc).arg("--list-gpu-code"));
    let on_arm = std::env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "aarch64");
    let mut architectures = [ARCHITECTURES, if on_arm { ON_ARM } else { &[] }].concat();
    architectures.retain(|number| known.lines().any(|name| name == format!("sm_{number}")));
    // Only sm_90a has Hopper's warpgroup matmuls.
    let names = architectures.iter().map(|&number| if number == 90 { "90a".into() } else { number.to_string() });
    let targets = names.map(|name| format!("-gencode=arch=compute_{name},code=sm_{name}"));
    let ptx = architectures.iter().max().map(|newest| format!("-gencode=arch=compute_{newest},code=compute_{newest}"));
    run(Command::new(nvcc).args(OPTIONS).args(targets).args(ptx).args(["cuda/kernels.cu", "-o"]).arg(fatbin));
    let capabilities: Vec<_> = architectures.iter().map(|number| (number / 10, number % 10)).collect();
    format!("Some(Toolkit {{ version: ({major}, {minor}), capabilities: &{capabilities:?} }})")
}

fn version(nvcc: &Path) -> Option<[u32; 3]> {
    let text = run(Command::new(nvcc).arg("--version"));
    let numbers = text.split_once(", V")?.1.lines().next()?.split('.').map(|number| number.parse().ok());
    numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn watch_sources() {
    let files = Path::new("cuda").read_dir().expect("the kernels are there").flatten().map(|entry| entry.path());
    files
        .filter(|file| file.extension().is_some())
        .for_each(|file| println!("cargo::rerun-if-changed={}", file.display()));
}

fn run(nvcc: &mut Command) -> String {
    let output = nvcc.output().unwrap_or_else(|error| panic!("cannot run PENSTOCK_NVCC, {nvcc:?}: {error}"));
    assert!(output.status.success(), "nvcc failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
