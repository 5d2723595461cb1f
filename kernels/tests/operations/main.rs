//! Each CPU operation against the reference, at odd sizes and on every instruction set that this processor has, and
//! each row against itself in another batch.

mod attention;
mod choose;
mod collectives;
mod matmul;
mod rows;

use candle_core::{Device, Tensor};
use penstock_kernels::Backend;
use penstock_kernels::cpu::{Cpu, Isa};
use proptest::test_runner::{Config, RngSeed};
use rand::Rng;
use rand::rngs::StdRng;

fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, max_shrink_iters: 64, ..Config::default() }
}

/// Calls `check` with each instruction set's back end on three threads, and on one.
fn for_each_cpu(check: impl Fn(&Cpu, &Cpu, &str)) {
    for isa in Isa::available() {
        check(&Cpu::new(isa, 3).unwrap(), &Cpu::new(isa, 1).unwrap(), isa.name());
    }
}

fn random(rng: &mut StdRng, count: usize, scale: f32) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-scale..scale)).collect()
}

fn tensor(values: &[f32], width: usize) -> Tensor {
    Tensor::from_slice(values, (values.len() / width, width), &Device::Cpu).unwrap()
}

fn buffer<B: Backend>(backend: &B, values: &[f32], width: usize) -> B::Buffer {
    let mut buffer = backend.buffer(values.len() / width, width).unwrap();
    backend.write(values, width, &mut buffer).unwrap();
    buffer
}

fn vector<B: Backend>(backend: &B, values: &[f32]) -> B::Vector {
    backend.vector(&tensor(values, 1)).unwrap()
}

#[track_caller]
fn assert_close(got: &[f32], expected: &[f32], tolerance: f32, isa: &str) {
    assert_eq!(got.len(), expected.len(), "{isa}");
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!(
            (got - expected).abs() <= tolerance * (1.0 + expected.abs()),
            "{isa}: value {index} is {got}, not {expected}"
        );
    }
}
