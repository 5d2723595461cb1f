//! Cases for MoE layers, with few and many rows for each expert, and with few and many experts.

use std::sync::Arc;

use super::generator::{DTYPES, Generator};
use super::values::{Operands, Output, buffer};
use super::{Case, Plan};
use crate::{Activation, Backend, Bits, Dtype, ExpertGroups, Experts, Fusion, Result, Routing, Scoring, SharedExpert};

const FORMS: [(Fusion, Activation); 3] = [
    (Fusion::Gated, Activation::Silu),
    (Fusion::Gated, Activation::ClampedSwiglu { alpha: 1.702, limit: 1.0 }),
    (Fusion::Stacked, Activation::Relu2),
];

#[derive(Debug)]
pub(super) struct Moe {
    rows: usize,
    width: usize,
    inner: usize,
    count: usize,
    /// Each of its vectors is given as the size of its random values.
    routing: Routing<f32>,
    form: (Fusion, Activation),
    biased: [bool; 2],
    shared: SharedExpert,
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
        let top_k = top_k.min(count);
        let group_size = generator.within(2..count / 4 + 3);
        let groups = (generator.flag() && count > group_size).then(|| ExpertGroups {
            count: count.div_ceil(group_size),
            kept: top_k.div_ceil(group_size).max(count / group_size / 2),
        });
        let count = groups.map_or(count, |groups| groups.count * group_size);
        let routing = Routing {
            top_k,
            scoring: generator.one_of(&[Scoring::Softmax, Scoring::Sigmoid]),
            choice_bias: generator.flag().then_some(0.3),
            groups,
            normalize: generator.one_of(&[None, Some(0.0), Some(0.25)]),
            scale: generator.one_of(&[1.0, 0.6]),
            expert_scales: generator.flag().then_some(1.0),
            weights_inputs: generator.one_of(&[false, false, true]),
        };
        Self {
            rows,
            width,
            inner,
            count,
            routing,
            form: generator.one_of(&FORMS),
            biased: [generator.flag(), generator.flag()],
            shared: generator.one_of(&[SharedExpert::None, SharedExpert::Added, SharedExpert::Gated]),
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
        let inner = generator.size(&[1..9, 9..17], &[1..70, 129..300]);
        let (dtype, other) = (generator.one_of(&DTYPES), Self::generate(generator));
        Self { rows, width, inner, count, routing: Routing { top_k: 2, groups: None, ..other.routing }, dtype, ..other }
    }

    fn in_batches<B: Backend>(&self, backend: &B, batch: usize) -> Result<Output> {
        let Self { rows, width, inner, count, form: (fusion, activation), shared, dtype, seed, .. } = *self;
        let random = &mut Operands::new(backend, seed).quantized(self.bits);
        let parts = vec![inner; if fusion == Fusion::Gated { 2 } else { 1 }];
        let expert = |_| {
            let up = random.matrix(&parts, width, 2.5, fusion, dtype)?;
            Ok([up, random.matrix(&[width], inner, 2.0, Fusion::Stacked, dtype)?].map(Arc::new))
        };
        let weights = &(0..count).map(expert).collect::<Result<Vec<_>>>()?;
        let routing = &self.routing.try_map(|&size| random.vector(count, size))?;
        let up_biases = self.biased[0].then(|| random.vector(count * parts.len() * inner, 0.5)).transpose()?;
        let down_biases = self.biased[1].then(|| random.vector(count * width, 0.5)).transpose()?;
        let (biases, scored) =
            ([up_biases.as_ref(), down_biases.as_ref()], count + usize::from(shared == SharedExpert::Gated));
        let [input, earlier] = [(); 2].map(|()| random.values(rows * width, 1.0));
        let logits = random.values(rows * scored, 3.0);
        let mix = |((input, earlier), logits): ((&[f32], &[f32]), &[f32])| {
            let (input, logits) = (buffer(backend, input, width)?, buffer(backend, logits, scored)?);
            let mut output = buffer(backend, earlier, width)?;
            let experts = Experts { weights, biases, activation, routing, shared };
            backend.experts(&input, &logits, experts, &mut output)?;
            backend.read(&output)
        };
        let batches = input.chunks(batch * width).zip(earlier.chunks(batch * width)).zip(logits.chunks(batch * scored));
        Ok(batches.map(mix).collect::<Result<Vec<_>>>()?.concat().into())
    }
}

impl Case for Moe {
    fn tolerance(&self) -> f32 {
        // Sigmoid weights that are not normalized add up to more than one, and so do their experts' errors.
        let Routing { scoring, normalize, top_k, .. } = self.routing;
        let weights = if scoring == Scoring::Sigmoid && normalize.is_none() { top_k as f32 } else { 1.0 };
        weights.sqrt() * self.plan.tolerance(self.dtype, self.plan.on_cpu(self.dtype, 2e-5, 2e-3), [1e-4, 2.5e-2, 3e-3])
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_batches(backend, self.rows)
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        // Each batch costs a GPU its allocations and a wait, and an emulator far more.
        Some(self.in_batches(backend, if self.plan.on_gpu { (self.rows - 1).max(1) } else { 1 }))
    }
}
