//! The cases for a back end that rounds each weight of a quantized checkpoint once to the matmul's type, as a GPU does.
//! The reference is given the rounded weights, so that the tolerance in 16 bits is as tight as in float32.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::generator::{DTYPES, Generator};
use super::values::{Operands, Output, buffer, rounded};
use super::{Case, Plan, Subject, Verdict, run_cases};
use crate::reference::Reference;
use crate::{Activation, Backend, Codes, Dtype, Epilogue, Error, Fusion, Offsets, QuantizedRows, QuantizedTensor};
use crate::{Result, RowSource, Scales, Scheme, Tensor, WeightFormat, WeightPart, Weights};

const BF16_ZERO_POINTS: Scheme = Scheme::integers(4, 0, 48, Scales::Float(Dtype::Bf16), Offsets::ZeroPoints);
const F16_ZERO_POINTS: Scheme = Scheme::integers(8, 0, 32, Scales::Float(Dtype::F16), Offsets::ZeroPoints);
/// These take branches that none of [`Scheme::SAMPLES`] does.
const RARE: [Scheme; 4] = [
    BF16_ZERO_POINTS,
    Scheme::integers(3, 4, 80, Scales::Float(Dtype::Bf16), Offsets::Added),
    Scheme::integers(2, 0, 16, Scales::Float(Dtype::F32), Offsets::Added),
    Scheme::scaled(Codes::E4m3, 32, Scales::E8m0),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounded {
    /// Each scheme in each of the matmul's strategies.
    Schemes,
    /// Parts and heads of several forms, with inputs that are long enough for split-K.
    MixedForms,
    FarCodes,
}

impl Rounded {
    pub const ALL: [Self; 3] = [Self::Schemes, Self::MixedForms, Self::FarCodes];

    /// The name of its self-test step, which `--only` and `--step` take.
    pub fn name(self) -> &'static str {
        match self {
            Self::Schemes => "schemes",
            Self::MixedForms => "mixed forms",
            Self::FarCodes => "far codes",
        }
    }

    /// A verdict for each subject.
    pub fn check<B: Backend>(self, subjects: &[Subject<B>], plan: Plan) -> Vec<Verdict> {
        let schemes = Scheme::SAMPLES.len() + RARE.len();
        match self {
            Self::Schemes => run_cases(subjects, plan.cases([schemes, 3 * schemes], Product::of_one_scheme)),
            Self::MixedForms => run_cases(subjects, plan.cases([2, 18], Product::of_mixed_forms)),
            Self::FarCodes => run_cases(subjects, FarCodes::ALL.into_iter()),
        }
    }
}

fn schemes() -> Vec<Scheme> {
    Scheme::SAMPLES.into_iter().map(|(_, scheme)| scheme).chain(RARE).collect()
}

/// With `as_floats`, the quantized parts are dequantized first, so the back end rounds them as it does any floats.
fn matrix<B: Backend>(backend: &B, parts: &[WeightPart], dtype: Dtype, as_floats: bool) -> Result<B::Matrix> {
    let given = |part: &WeightPart| match part {
        WeightPart::Quantized(part) if as_floats => part.dequantize().map(WeightPart::Floats).map_err(Error::Read),
        _ => Ok(part.clone()),
    };
    let parts = parts.iter().map(given).collect::<Result<Vec<_>>>()?;
    backend.matrix(Weights::new(&parts, Fusion::Stacked, WeightFormat::Float(dtype)))
}

fn plain<'a, V>() -> Epilogue<'a, V> {
    Epilogue { bias: None, activation: Activation::Identity }
}

#[derive(Debug)]
struct Product {
    /// Each one's scheme, unless it is floats, and its outputs.
    parts: Vec<(Option<Scheme>, usize)>,
    /// Whether each part is a head's matrix.
    by_head: bool,
    /// Whether the columns are in reverse, which takes a column map.
    reversed: bool,
    inputs: usize,
    /// Each has the first rows of one input.
    batches: Vec<usize>,
    dtype: Dtype,
    seed: u64,
}

impl Product {
    fn of_one_scheme(generator: &mut Generator) -> Self {
        let (dtype, scheme) = match generator.plan.small {
            true => (generator.one_of(&DTYPES), generator.one_of(&schemes())),
            false => generator.pair_of(&DTYPES, &schemes()),
        };
        // A batch-invariant back end takes long over the rows that are there to make another expand its weights.
        let most = generator.one_of(&[33, 33, 33, 257]);
        let batches = generator.sized(vec![3, 9, most], vec![3, 9, 33, 257]);
        let (parts, seed) = (vec![(Some(scheme), 13), (Some(scheme), 6)], generator.seed());
        Self { parts, by_head: false, reversed: false, inputs: 512, batches, dtype, seed }
    }

    /// The parts start where cuBLASLt can write, then where only split-K can, and then at an odd output. The batch of
    /// two is replayed.
    fn of_mixed_forms(generator: &mut Generator) -> Self {
        let (by_head, dtype) = (generator.flag(), generator.one_of(&[Dtype::Bf16, Dtype::F16]));
        let [first, second] = [(); 2].map(|()| Some(generator.one_of(&schemes())));
        let (parts, batches) = match by_head {
            true => (vec![(first, 6), (None, 6), (second, 6), (first, 6)], vec![2, 2, 2, 9, 49]),
            false => {
                let parts = vec![(None, 64), (first, 64), (None, 4), (second, 9), (None, 2), (first, 3)];
                (parts, vec![2, 2, 2, 9, 257])
            }
        };
        Self { parts, by_head, reversed: true, inputs: 1030, batches, dtype, seed: generator.seed() }
    }

    fn multiply<B: Backend>(&self, backend: &B, as_floats: bool) -> Result<Output> {
        let Self { by_head, inputs, dtype, seed, .. } = *self;
        let (random, magnitude) = (&mut Operands::new(backend, seed), 8.0 / (inputs as f32).sqrt());
        let part = |(&(scheme, outputs), seed): (&(Option<Scheme>, usize), u64)| -> WeightPart {
            let Some(scheme) = scheme else {
                return Tensor::new(random.values(outputs * inputs, magnitude), inputs).into();
            };
            let saved = QuantizedTensor::random(scheme, outputs, inputs, magnitude, seed);
            if self.reversed { saved.select_columns((0..inputs).rev()) } else { saved }.into()
        };
        let parts = Vec::from_iter(self.parts.iter().zip(seed / 2..).map(part));
        let matrices = parts.chunks(if by_head { 1 } else { parts.len() });
        let matrices = matrices.map(|parts| matrix(backend, parts, dtype, as_floats).map(Arc::new));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        let (most, width) = (self.batches.iter().copied().fold(0, usize::max), matrices.len() * inputs);
        let all = rounded(random.values(most * width, 1.0), dtype);
        let (mut input, mut values) = (backend.buffer(most, width)?, Vec::new());
        let mut output = backend.buffer(most, parts.iter().map(WeightPart::rows).sum())?;
        for &rows in &self.batches {
            backend.repeatable(rows, || {
                backend.write(&all[..rows * width], width, &mut input)?;
                match by_head {
                    true => backend.matmul_heads(&input, &matrices, &mut output),
                    false => backend.matmul(&input, &matrices[0], plain(), &mut output),
                }
            })?;
            values.extend(backend.read(&output)?);
        }
        Ok(values.into())
    }
}

impl Case for Product {
    fn tolerance(&self) -> f32 {
        3e-4
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.multiply(backend, false)
    }

    fn expected(&self) -> Result<Output> {
        self.multiply(&Reference, true)
    }
}

/// Every code, zero point and one-byte scale, with those that are not finite. They must come back to the last bit.
#[derive(Clone, Copy, Debug)]
struct FarCodes(Scheme, Dtype);

impl FarCodes {
    const ROWS: usize = 256;
    const ALL: [Self; 7] = [
        Self(Scheme::scaled(Codes::E4m3, 32, Scales::Float(Dtype::F32)), Dtype::Bf16),
        Self(Scheme::scaled(Codes::E5m2, 32, Scales::Float(Dtype::F32)), Dtype::F16),
        Self(BF16_ZERO_POINTS, Dtype::Bf16),
        Self(F16_ZERO_POINTS, Dtype::F16),
        Self(Scheme::MXFP4, Dtype::Bf16),
        Self(Scheme::NVFP4, Dtype::F16),
        Self(Scheme::Q6_K, Dtype::Bf16),
    ];

    fn read_back<B: Backend>(&self, backend: &B, as_floats: bool) -> Result<Output> {
        let Self(scheme, dtype) = *self;
        let inputs = if scheme.has_super_blocks() { Scheme::SUPER_BLOCK } else { Scheme::GRAIN };
        let parts = [QuantizedTensor::new(Arc::new(*self), scheme, Self::ROWS, inputs).into()];
        let mut output = backend.buffer(Self::ROWS, Self::ROWS)?;
        // A lookup does not round.
        backend.embed(&matrix(backend, &parts, dtype, false)?, &Vec::from_iter(0..256), 1.0, &mut output)?;
        let mut values = backend.read(&output)?;
        // No manual says what a tensor core does with the subnormal weights of these scales.
        if scheme.scales != Scales::E8m0 {
            let input = buffer(backend, &Vec::from_iter((0..inputs).map(|at| f32::from(at == 5))), inputs)?;
            backend.matmul(&input, &matrix(backend, &parts, dtype, as_floats)?, plain(), &mut output)?;
            values.extend(backend.read(&output)?);
        }
        // NaN equals nothing, so it is compared as a number that no weight is.
        Ok(Vec::from_iter(values.into_iter().map(|value| if value.is_nan() { 0.1 } else { value })).into())
    }
}

impl RowSource for FarCodes {
    fn read(&self, rows: Range<usize>, to: &mut QuantizedRows) -> io::Result<()> {
        let (Self(scheme, _), count) = (*self, rows.len());
        let bytes = |len: usize| rows.clone().flat_map(move |row| std::iter::repeat_n(row as u8, len / count));
        let scale = |byte: u8| match scheme.scales {
            Scales::E8m0 => 2_f64.powi(i32::from(byte.min(254)) - 127) as f32,
            Scales::E4m3 => Codes::E4m3.level(byte),
            Scales::Bytes => f32::from(byte as i8),
            _ => 1.0,
        };
        let mask = u8::MAX >> (8 - scheme.codes.bits());
        to.codes = bytes(to.codes.len()).map(|byte| byte.wrapping_mul(7).wrapping_add(3) & mask).collect();
        to.scales = bytes(to.scales.len()).map(scale).collect();
        to.offsets = bytes(to.offsets.len()).map(f32::from).collect();
        to.outer_scales.fill(1.0);
        Ok(())
    }
}

impl Case for FarCodes {
    fn tolerance(&self) -> f32 {
        0.0
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.read_back(backend, false)
    }

    fn expected(&self) -> Result<Output> {
        self.read_back(&Reference, true)
    }
}
