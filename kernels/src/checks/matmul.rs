//! Cases for the matmul with every epilogue, at odd sizes and at a real model's.

use super::generator::{DTYPES, Generator};
use super::values::{Operands, Output, buffer, rounded};
use super::{Case, Plan};
use crate::reference::Reference;
use crate::{Activation, Backend, Bits, Dtype, Epilogue, Fusion, MatmulShape, Result, Tensor};

const ACTIVATIONS: [Activation; 9] = [
    Activation::Identity,
    Activation::Relu,
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::SoftCap(3.0),
    Activation::Relu2,
    Activation::Sigmoid,
    Activation::ClampedSwiglu { alpha: 1.702, limit: 2.0 },
];

/// Tensor cores truncate their sums instead of rounding them. This bound is still too tight for a matmul in plain tf32.
const GPU_SUMS: f32 = 3e-4;
/// A GPU rounds a bfloat16 matmul's sums before the activation.
const ROUNDED_SUMS: f32 = 3e-2;

/// Multiplies each of `batches` by the matrix.
fn multiply<'a, B: Backend>(
    backend: &B,
    batches: impl IntoIterator<Item = &'a [f32]>,
    (matrix, [outputs, inputs]): (&B::Matrix, [usize; 2]),
    Epilogue { bias, activation }: Epilogue<B::Vector>,
) -> Result<Output> {
    let matmul = |rows: &[f32]| {
        let mut output = backend.buffer(rows.len() / inputs, outputs)?;
        backend.matmul(&buffer(backend, rows, inputs)?, matrix, Epilogue { bias, activation }, &mut output)?;
        backend.read(&output)
    };
    Ok(batches.into_iter().map(matmul).collect::<Result<Vec<_>>>()?.concat().into())
}

#[derive(Debug)]
pub(super) struct Matmul {
    rows: usize,
    inputs: usize,
    parts: Vec<usize>,
    fusion: Fusion,
    biased: bool,
    dtype: Dtype,
    bits: Option<Bits>,
    activation: Activation,
    seed: u64,
    plan: Plan,
}

impl Matmul {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let (dtype, rows) = generator.pair_of(&DTYPES, &[1..5, 5..17, 17..40, generator.sized(129..140, 120..300)]);
        let (activation, fusion) = generator.pair_of(&ACTIVATIONS, &[Fusion::Stacked, Fusion::Gated]);
        let inputs = generator.size(&[1..20, 64..65, 65..150], &[1..20, 100..300, 256..257, 1000..1700]);
        let first = generator.size(&[1..20, 20..70, 129..140], &[1..20, 1..150, 129..300]);
        let others = (0..generator.within(0..3)).map(|_| generator.within(1..generator.sized(20, 150)));
        let parts = if fusion == Fusion::Gated { vec![first; 2] } else { [first].into_iter().chain(others).collect() };
        let (rows, biased, seed) = (generator.within(rows), generator.flag(), generator.seed());
        Self {
            rows,
            inputs,
            parts,
            fusion,
            biased,
            dtype,
            bits: generator.bits,
            activation,
            seed,
            plan: generator.plan,
        }
    }

    /// Has the sizes that select each of the quantized matmul kernels.
    pub(super) fn quantized(generator: &mut Generator) -> Self {
        // These are rows, inputs and a part's outputs. Long inputs wrap around the pipeline's stages, or are split
        // (split-K).
        let sizes = [
            [1..9, 1..200, 17..40],
            [2..9, 2100..2700, 1..9],
            [9..33, 1030..1200, 1..9],
            [66..80, 65..128, 65..75],
            [257..270, 65..100, 1..17],
        ];
        let (dtype, sizes) = generator.pair_of(&DTYPES, &sizes);
        let [rows, inputs, outputs] = sizes.map(|range| generator.within(range));
        let [longer, wider] = generator.one_of(generator.sized(&[[1, 1]], &[[1, 1], [3, 1], [1, 37], [2, 7]]));
        let (other, outputs) = (Self::generate(generator), outputs * wider);
        let parts = vec![outputs, outputs + usize::from(other.fusion == Fusion::Stacked)];
        Self { rows, inputs: inputs * longer, parts, dtype, ..other }
    }

    /// The `first` rows are a batch, and the rest go in batches of `others`.
    fn in_batches<B: Backend>(&self, backend: &B, first: usize, others: usize) -> Result<Output> {
        let Self { rows, inputs, fusion, dtype, activation, .. } = *self;
        let (random, outputs) = (&mut Operands::new(backend, self.seed).quantized(self.bits), self.parts.iter().sum());
        let matrix = random.matrix(&self.parts, inputs, 4.0, fusion, dtype)?;
        let bias = self.biased.then(|| random.vector(outputs, 1.0)).transpose()?;
        // Inputs that a GPU need not round keep the tolerance tight enough for one missing term to show.
        let input = rounded(random.values(rows * inputs, 1.0), if self.plan.on_gpu { dtype } else { Dtype::F32 });
        let (first, rest) = input.split_at(first * inputs);
        let batches = [first].into_iter().chain(rest.chunks(others * inputs));
        multiply(backend, batches, (&matrix, [outputs, inputs]), Epilogue { bias: bias.as_ref(), activation })
    }
}

impl Case for Matmul {
    fn tolerance(&self) -> f32 {
        let is_plain = self.activation == Activation::Identity && self.fusion == Fusion::Stacked;
        self.plan.tolerance(
            self.dtype,
            self.plan.on_cpu(self.dtype, 5e-5, if is_plain { 3e-3 } else { 1e-2 }),
            [GPU_SUMS, if is_plain { GPU_SUMS } else { ROUNDED_SUMS }, GPU_SUMS],
        )
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_batches(backend, self.rows, 1)
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_batches(backend, 1, if self.plan.small { self.rows } else { 1 + self.rows / 3 }))
    }
}

/// An activation where its exponentials overflow or vanish.
#[derive(Debug)]
pub(super) struct FarActivation(Activation, Plan);

impl FarActivation {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        Self(generator.one_of(&ACTIVATIONS), generator.plan)
    }
}

impl Case for FarActivation {
    fn tolerance(&self) -> f32 {
        if self.1.on_gpu { 1e-5 } else { 1e-6 }
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let input = [-1e4, -100.0, -64.5, -20.0, -1e-20, 0.0, 1e-20, 20.0, 64.5, 100.0, 1e4];
        let one = Operands::new(backend, 0).join(&[Tensor::new(vec![1.0], 1)], Fusion::Stacked, Dtype::F32)?;
        multiply(backend, [&input[..]], (&one, [1, 1]), Epilogue { bias: None, activation: self.0 })
    }
}

/// A matmul whose weights and rows repeat, so that the reference has little to multiply however large it is. The
/// periods are prime, so no tile's size hides a wrong index.
#[derive(Debug)]
pub(super) struct Periodic {
    shape: MatmulShape,
    bits: Option<Bits>,
    batches: Vec<usize>,
}

impl Periodic {
    const OUTPUTS: usize = 251;
    const ROWS: usize = 37;
    /// A vocabulary's logits are never computed for thousands of rows at once.
    const MOST_SUMS: usize = 1 << 26;

    pub(super) fn new(shape: MatmulShape, bits: Option<Bits>, rows: &[usize]) -> Self {
        Self {
            shape,
            bits,
            batches: rows.iter().copied().filter(|rows| rows * shape.outputs <= Self::MOST_SUMS).collect(),
        }
    }

    fn parts(&self) -> usize {
        if self.shape.fusion == Fusion::Gated { 2 } else { 1 }
    }

    /// Runs the matmul with parts of `width` outputs.
    fn multiply<B: Backend>(&self, backend: &B, width: usize, batches: &[usize]) -> Result<Output> {
        let MatmulShape { inputs, fusion, dtype, .. } = self.shape;
        let random = &mut Operands::new(backend, inputs as u64).quantized(self.bits);
        let part = |_| {
            let period = Tensor::new(random.values(Self::OUTPUTS * inputs, 2.0 / (inputs as f32).sqrt()), inputs);
            period.to_dtype(dtype).tiled(width, inputs)
        };
        let parts = (0..self.parts()).map(part).collect::<Vec<_>>();
        let matrix = random.join(&parts, fusion, dtype)?;
        let periods = batches.iter().max().map_or(0, |rows| rows.div_ceil(Self::ROWS));
        let input = rounded(random.values(Self::ROWS * inputs, 1.0), dtype).repeat(periods);
        let activation = if fusion == Fusion::Gated { Activation::Silu } else { Activation::Identity };
        let batches = batches.iter().map(|rows| &input[..rows * inputs]);
        multiply(backend, batches, (&matrix, [width * self.parts(), inputs]), Epilogue { bias: None, activation })
    }
}

impl Case for Periodic {
    fn tolerance(&self) -> f32 {
        // The sums are up to ten times as long as those of the odd sizes.
        if (self.shape.dtype, self.shape.fusion) == (Dtype::Bf16, Fusion::Gated) {
            ROUNDED_SUMS
        } else {
            3.0 * GPU_SUMS
        }
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.multiply(backend, self.shape.outputs / self.parts(), &self.batches)
    }

    fn expected(&self) -> Result<Output> {
        let period = self.multiply(&Reference, Self::OUTPUTS, &[Self::ROWS])?.values;
        let rows = self.batches.iter().flat_map(|&rows| period.chunks(Self::OUTPUTS).cycle().take(rows));
        let values = rows.flat_map(|row| row.iter().copied().cycle().take(self.shape.outputs / self.parts()));
        Ok(Vec::from_iter(values).into())
    }
}
