//! The cases with quantized weights.

use half::{bf16, f16};

use super::generator::{DTYPES, Generator};
use super::values::{Operands, Output, buffer};
use super::{Case, Plan, Subject, Verdict, heads, layer, matmul, moe, rows, run_cases};
use crate::{Activation, Backend, Bits, Dtype, Epilogue, Fusion, MatmulShape, Result, Tensor};

/// The checks for a back end that quantizes weights to the same integers as the reference. The CPU's does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantized {
    Embed,
    Matmul,
    MatmulHeads,
    FarWeights,
    Moe,
    Replay,
}

impl Quantized {
    pub const ALL: [Self; 6] =
        [Self::Embed, Self::Matmul, Self::MatmulHeads, Self::FarWeights, Self::Moe, Self::Replay];

    /// The name of its self-test step, which `--only` and `--step` take.
    pub fn name(self) -> &'static str {
        match self {
            Self::Embed => "lookups",
            Self::Matmul => "products",
            Self::MatmulHeads => "matmuls by head",
            Self::FarWeights => "far weights",
            Self::Moe => "mixtures",
            Self::Replay => "repeated operations",
        }
    }

    /// A verdict for each subject.
    pub fn check<B: Backend>(self, subjects: &[Subject<B>], plan: Plan, bits: Bits) -> Vec<Verdict> {
        let bits = Some(bits);
        match self {
            Self::Embed => run_cases(subjects, plan.cases_with(bits, [3, 24], rows::Embed::generate)),
            Self::Matmul => run_cases(subjects, plan.cases_with(bits, [8, 90], matmul::Matmul::quantized)),
            Self::MatmulHeads => run_cases(subjects, plan.cases_with(bits, [2, 12], heads::MatmulHeads::generate)),
            Self::FarWeights => run_cases(subjects, plan.cases_with(bits, [3, 12], FarWeights::generate)),
            Self::Moe => run_cases(subjects, plan.cases_with(bits, [2, 36], moe::Moe::quantized)),
            Self::Replay => run_cases(subjects, plan.cases_with(bits, [1, 9], layer::Layer::replayed)),
        }
    }
}

/// As [`check_matmuls`], for the back ends that [`Quantized`] is for.
pub fn check_quantized_matmuls<B: Backend>(
    subjects: &[Subject<B>],
    shapes: &[MatmulShape],
    rows: &[usize],
    bits: Bits,
) -> Vec<Verdict> {
    run_cases(subjects, shapes.iter().map(|&shape| matmul::Periodic::new(shape, Some(bits), rows)))
}

/// Weights over their type's whole range, read back by every path. One-hot rows select them, so they must equal the
/// reference's to the last bit.
#[derive(Debug)]
pub(super) struct FarWeights {
    dtype: Dtype,
    bits: Option<Bits>,
    seed: u64,
}

impl FarWeights {
    const INPUTS: usize = 43;

    pub(super) fn generate(generator: &mut Generator) -> Self {
        Self { dtype: generator.one_of(&DTYPES), bits: generator.bits, seed: generator.seed() }
    }

    /// An output of each size, and two that have a weight which is not finite.
    fn weights<B: Backend>(&self, backend: &B) -> Vec<f32> {
        let (least, most) = if self.dtype == Dtype::F16 { (1e-6, f16::MAX.into()) } else { (1e-30, bf16::MAX.into()) };
        let (sizes, mut weights) = ([0.0, least, 1e-4, 1.0, most, -most, 1.0, 1.0], Vec::new());
        let random = &mut Operands::new(backend, self.seed);
        for size in sizes {
            weights.extend(random.values(Self::INPUTS - 1, 1.0).into_iter().chain([1.0]).map(|weight| weight * size));
        }
        (weights[6 * Self::INPUTS], weights[7 * Self::INPUTS + 40]) = (f32::NAN, f32::INFINITY);
        weights
    }
}

impl Case for FarWeights {
    fn tolerance(&self) -> f32 {
        0.0
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let (inputs, weights) = (Self::INPUTS, self.weights(backend));
        let (outputs, random) = (weights.len() / inputs, Operands::new(backend, 0).quantized(self.bits));
        let matrix = random.join(&[Tensor::new(weights.clone(), inputs)], Fusion::Stacked, self.dtype)?;
        let mut looked_up = backend.buffer(outputs, inputs)?;
        backend.embed(&matrix, &Vec::from_iter(0..outputs as u32), 1.0, &mut looked_up)?;
        let mut values = backend.read(&looked_up)?;
        for rows in [8, 32, inputs, 257] {
            let ones = Vec::from_iter((0..rows * inputs).map(|at| f32::from(at % inputs == at / inputs * 5 % inputs)));
            let (plain, mut output) =
                (Epilogue { bias: None, activation: Activation::Identity }, backend.buffer(rows, outputs)?);
            backend.matmul(&buffer(backend, &ones, inputs)?, &matrix, plain, &mut output)?;
            values.extend(backend.read(&output)?);
        }
        // NaN equals nothing, so it is compared as an infinity, which no dequantized weight is.
        Ok(Vec::from_iter(values.into_iter().map(|value| if value.is_nan() { f32::INFINITY } else { value })).into())
    }
}
