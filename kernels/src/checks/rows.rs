//! The operations that work along a row.

use super::generator::{DTYPES, Generator};
use super::values::{Operands, Output};
use super::{Case, Plan};
use crate::reference::Reference;
use crate::{Activation, Backend, Bits, Dtype, Fusion, Gate, Groups, NO_ROW, Norm, NormKind, Residual, Result};

const NORM_TOLERANCE: f32 = 2e-5;

#[derive(Debug)]
pub(super) struct Embed {
    rows: usize,
    width: usize,
    dtype: Dtype,
    bits: Option<Bits>,
    seed: u64,
    plan: Plan,
}

impl Embed {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let rows = generator.within(1..generator.sized(12, 70));
        let width = generator.size(&[1..40, 250..300], &[1..300, 1..300, 1..300, 2000..5000]);
        Self {
            rows,
            width,
            dtype: generator.one_of(&DTYPES),
            bits: generator.bits,
            seed: generator.seed(),
            plan: generator.plan,
        }
    }
}

impl Case for Embed {
    fn tolerance(&self) -> f32 {
        self.plan.on_cpu(self.dtype, 0.0, 5e-4)
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let Self { rows, width, dtype, bits, seed, .. } = *self;
        let table =
            Operands::new(backend, seed).quantized(bits).matrix(&[rows], width, 30.0, Fusion::Stacked, dtype)?;
        let ids: Vec<u32> = (0..rows as u32).rev().chain([NO_ROW]).collect();
        let mut output = backend.buffer(ids.len(), width)?;
        backend.embed(&table, &ids, 0.5, &mut output)?;
        Output::read(backend, [&output])
    }
}

#[derive(Debug)]
pub(super) struct AddNorm {
    rows: usize,
    width: usize,
    kind: Option<NormKind>,
    residual: Residual,
    with_delta: bool,
    with_bias: bool,
    seed: u64,
}

impl AddNorm {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let kinds = [None, Some(NormKind::Rms), Some(NormKind::Layer)];
        let (kind, residual) = generator.pair_of(&kinds, &[Residual::Sum, Residual::Normed, Residual::Scaled(0.3)]);
        let rows = generator.within(1..generator.sized(5, 60));
        let width =
            generator.size(&[1..40, 64..65, 1000..1300], &[1..40, 1..40, 1..900, 1..900, 4096..4097, 4097..9000]);
        Self {
            rows,
            width,
            kind,
            residual,
            with_delta: generator.flag(),
            with_bias: generator.flag(),
            seed: generator.seed(),
        }
    }
}

impl Case for AddNorm {
    fn tolerance(&self) -> f32 {
        NORM_TOLERANCE
    }

    /// Returns the residual stream, and then the output with its rows reversed.
    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let Self { rows, width, kind, residual, with_delta, with_bias, seed } = *self;
        let random = &mut Operands::new(backend, seed);
        let mut buffer = || random.buffer(rows, width, 9.0);
        let (mut hidden, delta, mut output, mut reversed) = (buffer()?, buffer()?, buffer()?, buffer()?);
        let (weight, bias) = (random.vector(width, 2.0)?, random.vector(width, 2.0)?);
        let norm = kind.map(|kind| Norm { kind, eps: 0.01, weight, bias: with_bias.then_some(bias) });
        let delta = with_delta.then_some(&delta);
        backend.add_norm(&mut hidden, delta, norm.as_ref(), residual, &mut output)?;
        backend.select_rows(&output, &(0..rows as u32).rev().collect::<Vec<_>>(), &mut reversed)?;
        Output::read(backend, [&hidden, &reversed])
    }
}

#[derive(Debug)]
pub(super) struct NormGroups {
    rows: usize,
    size: usize,
    kind: NormKind,
    /// Whether the groups have one weight between them.
    shares_weight: bool,
    /// Whether the mean square is summed beforehand, as it is across shards.
    sums_first: bool,
    seed: u64,
}

impl NormGroups {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let sizes = [1..32, 32..128, 128..256, 256..257, 512..1100];
        let kinds = [(NormKind::Rms, false), (NormKind::Layer, false), (NormKind::Rms, true)];
        let ((kind, sums_first), shares_weight) = generator.pair_of(&kinds, &[true, false]);
        let (rows, size) = (generator.within(1..generator.sized(5, 40)), generator.size(&sizes, &sizes));
        Self { rows, size, kind, shares_weight, sums_first, seed: generator.seed() }
    }
}

impl Case for NormGroups {
    fn tolerance(&self) -> f32 {
        NORM_TOLERANCE
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let Self { rows, size, kind, shares_weight, sums_first, seed } = *self;
        let (random, columns) = (&mut Operands::new(backend, seed), 3..3 + 3 * size);
        let (mut values, mut sums) = (random.buffer(rows, columns.end + 2, 9.0)?, backend.buffer(rows, 2)?);
        let weights = if shares_weight { size } else { columns.len() };
        let (weight, bias) = (random.vector(weights, 2.0)?, random.vector(weights, 2.0)?);
        let norm = Norm { kind, eps: 0.01, weight, bias: (kind == NormKind::Layer).then_some(bias) };
        backend.sum_squares(&values, &[(0..3, 0.5), (columns.clone(), 0.3 / size as f32)], &mut sums)?;
        let mean_square = sums_first.then_some((&sums, 1));
        backend.norm_groups(&mut values, Groups { columns, size, mean_square }, &norm)?;
        Output::read(backend, [&values, &sums])
    }
}

#[derive(Debug)]
pub(super) struct Gates {
    rows: usize,
    count: usize,
    span: usize,
    activation: Activation,
    seed: u64,
}

impl Gates {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let (counts, spans) = generator.one_of(&[(1..40, 1..2), (128..700, 1..2), (2..70, 2..40), (1..2, 200..900)]);
        Self {
            rows: generator.within(1..generator.sized(5, 40)),
            count: generator.within(counts),
            span: generator.within(spans),
            activation: generator.one_of(&[Activation::Identity, Activation::Silu, Activation::SoftCap(2.0)]),
            seed: generator.seed(),
        }
    }
}

impl Case for Gates {
    fn tolerance(&self) -> f32 {
        NORM_TOLERANCE
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let Self { rows, count, span, activation, seed } = *self;
        let random = &mut Operands::new(backend, seed);
        let (mut values, by) = (random.buffer(rows, count * span + 3, 3.0)?, &random.buffer(rows, count + 7, 6.0)?);
        backend.gate(&mut values, Gate { by, columns: 5..5 + count, span, activation })?;
        let mut clamped = random.buffer(rows, count + 7, 6.0)?;
        backend.clamp(&mut clamped, 3..3 + count, [-1.25, 2.5])?;
        Output::read(backend, [&values, &clamped])
    }
}

/// Angles up to those of a million positions, where a quick sine would be far off.
#[derive(Debug)]
pub(super) struct Angles {
    rows: usize,
    pairs: usize,
    largest: f32,
    seed: u64,
}

impl Angles {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let (rows, pairs) = (generator.within(1..9), generator.size(&[1..33, 257..290], &[1..33, 33..290]));
        Self { rows, pairs, largest: generator.one_of(&[4.0, 1e4, 1e6]), seed: generator.seed() }
    }

    fn angles<B: Backend>(&self, backend: &B) -> Vec<f32> {
        Operands::new(backend, self.seed).values(self.rows * self.pairs, self.largest)
    }
}

impl Case for Angles {
    fn tolerance(&self) -> f32 {
        3e-7
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let mut output = backend.buffer(self.rows, 2 * self.pairs)?;
        backend.write_cos_sin(&mut self.angles(backend), self.pairs, 1.25, &mut output)?;
        Output::read(backend, [&output])
    }

    fn expected(&self) -> Result<Output> {
        let angles = self.angles(&Reference);
        let of = |row: &[f32], wave: fn(f64) -> f64| {
            Vec::from_iter(row.iter().map(|&angle| 1.25 * wave(angle.into()) as f32))
        };
        let rows = angles.chunks(self.pairs).flat_map(|row| [of(row, f64::cos), of(row, f64::sin)]);
        Ok(Vec::from_iter(rows.flatten()).into())
    }
}

/// With one rank, both collectives give back what they were given.
#[derive(Debug)]
pub(super) struct Collectives {
    rows: usize,
    width: usize,
    seed: u64,
}

impl Collectives {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let width = generator.size(&[1..50, 250..300], &[1..50, 30_000..70_000]);
        Self { rows: generator.within(2..6), width, seed: generator.seed() }
    }
}

impl Case for Collectives {
    fn tolerance(&self) -> f32 {
        0.0
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let mut own = Operands::new(backend, self.seed).buffer(self.rows, self.width, 1e3)?;
        let mut whole = backend.buffer(self.rows, self.width)?;
        backend.all_reduce(&mut own)?;
        backend.all_gather(&own, &[self.width], &mut whole)?;
        Output::read(backend, [&own, &whole])
    }
}
