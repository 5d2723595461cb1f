//! Cases for MoE layers, with few and many rows for each expert, and with few and many experts.

use super::generator::{DTYPES, Generator};
use super::values::{Operands, Output, buffer};
use super::{Case, Plan};
use crate::{Activation, Backend, Bits, Dtype, Experts, Fusion, Result, Routing};

#[derive(Debug)]
pub(super) struct Moe {
    rows: usize,
    width: usize,
    inner: usize,
    count: usize,
    routing: Routing,
    dtype: Dtype,
    bits: Option<Bits>,
    seed: u64,
    plan: Plan,
}

impl Moe {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        // Rows, experts, and how many of them a row takes.
        let small = [[1..6, 1..7, 1..4], [130..150, 2..4, 2..3], [2..5, 33..70, 2..5]];
        let few = [1..20, 1..7, 1..4];
        let large = [few.clone(), few.clone(), few, [280..300, 1..7, 1..4], [1..60, 33..130, 1..9]];
        let (dtype, counts) = generator.pair_of(&DTYPES, generator.sized(&small[..], &large));
        let [rows, count, top_k] = counts.map(|range| generator.within(range));
        let [width, inner] = [(); 2].map(|()| generator.size(&[1..40, 30..70], &[1..40, 1..40, 1..40, 129..200]));
        let routing = Routing { top_k: top_k.min(count), normalize: generator.flag() };
        Self {
            rows,
            width,
            inner,
            count,
            routing,
            dtype,
            bits: generator.bits,
            seed: generator.seed(),
            plan: generator.plan,
        }
    }

    /// Has a row count for each tiling of the quantized matmul, and one case whose inputs are split (split-K).
    pub(super) fn quantized(generator: &mut Generator) -> Self {
        let counts = [[1..6, 3..9, 1..70], [14..20, 3..4, 1030..1100], [66..80, 2..3, 1..70]];
        let [rows, count, width] = generator.one_of(&counts).map(|range| generator.within(range));
        let routing = Routing { top_k: 2, normalize: generator.flag() };
        let inner = generator.size(&[1..9, 9..17], &[1..70, 129..300]);
        Self { rows, width, inner, count, routing, dtype: generator.one_of(&DTYPES), ..Self::generate(generator) }
    }

    fn in_batches<B: Backend>(&self, backend: &B, batch: usize) -> Result<Output> {
        let Self { rows, width, inner, count, routing, dtype, seed, .. } = *self;
        let random = &mut Operands::new(backend, seed).quantized(self.bits);
        let expert = |_| {
            let up = random.matrix(&[inner; 2], width, 2.5, Fusion::Gated, dtype)?;
            Ok([up, random.matrix(&[width], inner, 2.0, Fusion::Stacked, dtype)?])
        };
        let matrices = (0..count).map(expert).collect::<Result<Vec<_>>>()?;
        let weights: Vec<_> = matrices.iter().map(|expert| expert.each_ref()).collect();
        let (input, scores) = (random.values(rows * width, 1.0), random.values(rows * count, 3.0));
        let mix = |(input, scores): (&[f32], &[f32])| {
            let (input, scores) = (buffer(backend, input, width)?, buffer(backend, scores, count)?);
            let experts = Experts { weights: &weights, activation: Activation::Silu, routing };
            let mut output = backend.buffer(batch, width)?;
            backend.step(|| backend.experts(&input, &scores, experts, &mut output))?;
            backend.read(&output)
        };
        let batches = input.chunks(batch * width).zip(scores.chunks(batch * count));
        Ok(batches.map(mix).collect::<Result<Vec<_>>>()?.concat().into())
    }
}

impl Case for Moe {
    fn tolerance(&self) -> f32 {
        self.plan.tolerance(self.dtype, self.plan.on_cpu(self.dtype, 2e-5, 2e-3), [1e-4, 2.5e-2, 3e-3])
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_batches(backend, self.rows)
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        // Each batch costs a GPU its allocations and a wait, and an emulator far more.
        Some(self.in_batches(backend, if self.plan.on_gpu { (self.rows - 1).max(1) } else { 1 }))
    }
}
