//! The matmul's activations alone, to a tighter tolerance than the sums before them allow.

use penstock_kernels::cpu::{Cpu, Isa};
use penstock_kernels::reference::Reference;
use penstock_kernels::{Activation, Backend, Dtype, Epilogue, Fusion, Tensor, WeightFormat, Weights};

/// Enough columns for several interleaved vectors, a single one, and part of one.
const OUTPUTS: usize = 85;
const CURVED: [Activation; 3] = [Activation::Gelu, Activation::GeluTanh, Activation::Silu];

/// Each input's activation, in every column of its row.
fn activated<B: Backend>(backend: &B, activation: Activation, inputs: &[f32]) -> Vec<f32> {
    let ones = Tensor::new(vec![1.0; OUTPUTS], 1);
    let matrix = backend.matrix(Weights::new(&[ones], Fusion::Stacked, WeightFormat::Float(Dtype::F32))).unwrap();
    let [mut from, mut to] = [1, OUTPUTS].map(|width| backend.buffer(inputs.len(), width).unwrap());
    backend.write(inputs, 1, &mut from).unwrap();
    backend.matmul(&from, &matrix, Epilogue { bias: None, activation }, &mut to).unwrap();
    backend.read(&to).unwrap()
}

fn cases() -> impl Iterator<Item = (Isa, Activation)> {
    super::instruction_sets().into_iter().flat_map(|isa| CURVED.map(|activation| (isa, activation)))
}

#[test]
fn an_activation_is_within_a_few_roundings_and_the_same_in_every_column() {
    let inputs: Vec<f32> = (-512..=512).map(|step| step as f32 / 64.0).collect();
    for (isa, activation) in cases() {
        let ours = activated(&Cpu::new(isa, 1).unwrap(), activation, &inputs);
        let exact = activated(&Reference, activation, &inputs);
        for ((input, ours), exact) in inputs.iter().zip(ours.chunks(OUTPUTS)).zip(exact.chunks(OUTPUTS)) {
            let error = (ours[0] - exact[0]).abs();
            assert!(error <= 4e-7 * input.abs().max(1.0), "{isa}: {activation:?} is off by {error} at {input}");
            assert!(ours.iter().all(|&value| value == ours[0]), "{isa}: {activation:?} of {input}");
        }
    }
}

#[test]
fn an_activation_hides_neither_an_overflow_nor_a_nan() {
    for (isa, activation) in cases() {
        let values = activated(&Cpu::new(isa, 1).unwrap(), activation, &[f32::NAN, f32::INFINITY]);
        assert!(values.iter().all(|value| !value.is_finite()), "{isa}: {activation:?}");
    }
}
