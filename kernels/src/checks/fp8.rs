//! The cases of matmuls whose weights are FP8 with a scale for each output, and whose inputs may be rounded to FP8 too.

use rand::Rng;

use super::generator::Generator;
use super::values::{Operands, Output, buffer, rounded};
use super::{Case, Plan, Subject, Verdict, run_cases};
use crate::reference::Reference;
use crate::{
    Activation, Backend, Dtype, Epilogue, Fusion, LoraWeights, QuantizedTensor, Result, Tensor, WeightFormat, Weights,
};

/// `rounds_inputs` says whether the subjects multiply in FP8.
pub fn check_fp8_matmuls<B: Backend>(subjects: &[Subject<B>], plan: Plan, rounds_inputs: bool) -> Vec<Verdict> {
    run_cases(subjects, plan.cases([12, 48], Fp8Matmul::generate).map(|case| Fp8Matmul { rounds_inputs, ..case }))
}

#[derive(Debug)]
struct Fp8Matmul {
    rounds_inputs: bool,
    rows: usize,
    inputs: usize,
    outputs: usize,
    fusion: Fusion,
    has_bias: bool,
    has_lora: bool,
    /// Whether one input of the first row is NaN.
    is_broken: bool,
    dtype: Dtype,
    seed: u64,
}

/// Rounds to four significant bits, with ties to even.
fn cut(value: f32) -> f32 {
    let bits = value.to_bits();
    if value.is_nan() { value } else { f32::from_bits((bits + 0x7_ffff + (bits >> 20 & 1)) & !0xf_ffff) }
}

impl Fp8Matmul {
    fn generate(generator: &mut Generator) -> Self {
        Self {
            rounds_inputs: true,
            rows: generator.size(&[1..5, 9..12, 17..20], &[1..9, 9..40, 97..300]),
            inputs: 16 * generator.size(&[1..8, 9..20, 100..110], &[1..8, 9..40, 200..300]),
            outputs: 16 * generator.size(&[1..2, 2..4], &[1..3, 3..40]),
            fusion: generator.one_of(&[Fusion::Stacked, Fusion::Gated]),
            has_bias: generator.one_of(&[false, true]),
            has_lora: generator.one_of(&[false, false, true]),
            is_broken: generator.one_of(&[false, false, true]),
            dtype: generator.one_of(&[Dtype::Bf16, Dtype::F16]),
            seed: generator.seed(),
        }
    }

    fn in_batches<B: Backend>(&self, backend: &B, batch: usize, prepare: fn(f32) -> f32) -> Result<Output> {
        let Self { rows, inputs, outputs, fusion, dtype, .. } = *self;
        let random = &mut Operands::new(backend, self.seed);
        let (sizes, activation) = match fusion {
            Fusion::Gated => ([outputs; 2], Activation::Silu),
            Fusion::Stacked => ([outputs - 3, 3], Activation::Identity),
        };
        // Both operands' rows differ in size, so that a scale of the wrong row shows.
        let mut rows_of = |count: usize, magnitude: f32| {
            let row = |_| {
                let size = magnitude * random.rng.random_range(0.1..1.0);
                random.values(inputs, size)
            };
            Vec::from_iter((0..count).flat_map(row))
        };
        let parts =
            sizes.map(|size| QuantizedTensor::fp8(Tensor::new(rows_of(size, 3.0 / (inputs as f32).sqrt()), inputs)));
        // A LoRA takes its inputs unrounded.
        let prepare = if self.has_lora { cut } else { prepare };
        let mut input = Vec::from_iter(rounded(rows_of(rows, 2.0), dtype).into_iter().map(prepare));
        if self.is_broken {
            input[inputs / 3] = f32::NAN;
        }
        let weights = Weights::new(&parts, fusion, WeightFormat::Float(dtype));
        let mut matrix = backend.matrix(Weights { takes_fp8_inputs: true, ..weights })?;
        if self.has_lora {
            let (all, rank) = (sizes[0] + sizes[1], 4);
            let a = Tensor::new(rounded(random.values(rank * inputs, (inputs as f32).sqrt().recip()), dtype), inputs);
            let b = Tensor::new(rounded(random.values(all * rank, 0.5), dtype), rank);
            matrix = backend
                .adapt(&matrix, &LoraWeights { a, b, scales: vec![1.0; all], shifts: None, is_table: false, dtype })?;
        }
        let (bias, mut output) = (random.vector(sizes[0] + sizes[1], 1.0)?, backend.buffer(rows, outputs)?);
        let mut values = Vec::new();
        for input in input.chunks(batch * inputs) {
            let epilogue = Epilogue { bias: self.has_bias.then_some(&bias), activation };
            backend.matmul(&buffer(backend, input, inputs)?, &matrix, epilogue, &mut output)?;
            // No NaN equals another, so a number stands for it.
            values.extend(backend.read(&output)?.into_iter().map(|value| if value.is_nan() { 1e6 } else { value }));
        }
        Ok(values.into())
    }
}

impl Case for Fp8Matmul {
    /// Leaving the inputs unrounded would be off by 0.05. FP8 tensor cores add up with about 14 bits.
    fn tolerance(&self) -> f32 {
        if self.dtype == Dtype::Bf16 { 1.5e-2 } else { 4e-3 }
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_batches(backend, self.rows, |value| value)
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_batches(backend, 7, |value| value))
    }

    fn expected(&self) -> Result<Output> {
        self.in_batches(&Reference, self.rows, if self.rounds_inputs { cut } else { |value| value })
    }
}
