//! The operations that work along a row.

use super::generator::{DTYPES, Generator};
use super::values::{Operands, Output};
use super::{Case, Plan};
use crate::{Backend, Bits, Dtype, Fusion, NO_ROW, Norm, NormKind, Residual, Result};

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
        backend.step(|| backend.embed(&table, &ids, 0.5, &mut output))?;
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
        let (kind, residual) = generator.pair_of(&kinds, &[Residual::Sum, Residual::Normed]);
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
        backend.step(|| backend.add_norm(&mut hidden, delta, norm.as_ref(), residual, &mut output))?;
        backend.select_rows(&output, &(0..rows as u32).rev().collect::<Vec<_>>(), &mut reversed)?;
        Output::read(backend, [&hidden, &reversed])
    }
}

#[derive(Debug)]
pub(super) struct NormHeads {
    rows: usize,
    size: usize,
    seed: u64,
}

impl NormHeads {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let sizes = [1..32, 32..128, 128..256, 256..257];
        Self {
            rows: generator.within(1..generator.sized(5, 40)),
            size: generator.size(&sizes, &sizes),
            seed: generator.seed(),
        }
    }
}

impl Case for NormHeads {
    fn tolerance(&self) -> f32 {
        NORM_TOLERANCE
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let random = &mut Operands::new(backend, self.seed);
        let mut projected = random.buffer(self.rows, 5 * self.size, 9.0)?;
        let norm = Norm { kind: NormKind::Rms, eps: 0.01, weight: random.vector(self.size, 2.0)?, bias: None };
        backend.step(|| backend.norm_heads(&mut projected, 1..4, &norm))?;
        Output::read(backend, [&projected])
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
