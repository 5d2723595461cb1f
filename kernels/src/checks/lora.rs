//! Cases for LoRAs that are not merged, in every operation that takes a matrix.

use std::sync::Arc;

use rand::Rng;

use super::generator::{DTYPES, Generator};
use super::values::{Operands, Output, buffer};
use super::{Case, Plan};
use crate::{Activation, Backend, Dtype, Epilogue, Experts, Fusion, LoraWeights, NO_ROW, QuantizedTensor, Result};
use crate::{Adapter, Routing, RowAdapters, Scheme, SharedExpert, Tensor, WeightFormat, Weights};

/// The first has no LoRA, and the others differ in rank.
const MATRICES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reader {
    Lookup,
    Matmul,
    Heads,
    Experts,
}

#[derive(Debug)]
pub(super) struct Lora {
    reader: Reader,
    /// Whether each row has one of two adapters, or none.
    by_row: bool,
    rows: usize,
    inputs: usize,
    outputs: usize,
    rank: usize,
    fusion: Fusion,
    dtype: Dtype,
    seed: u64,
    plan: Plan,
}

/// The adapters that rows choose among.
struct Choice<B: Backend> {
    rows: RowAdapters<B::Lora>,
    adapters: [Adapter<B::Lora>; 2],
    sites: usize,
}

impl Lora {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let readers = [Reader::Lookup, Reader::Matmul, Reader::Heads, Reader::Experts];
        let (reader, dtype) = generator.pair_of(&readers, &DTYPES);
        Self {
            reader,
            by_row: generator.one_of(&[false, true]),
            rows: generator.size(&[1..5, 9..12, 26..30], &[1..5, 5..17, 26..48, 97..130]),
            inputs: generator.size(&[1..40, 64..65], &[1..70, 256..257, 257..600]),
            outputs: generator.size(&[1..9, 17..20], &[1..20, 64..65, 129..200]),
            rank: generator.size(&[1..4, 8..9], &[1..8, 16..17, 17..40]),
            fusion: generator.one_of(&[Fusion::Stacked, Fusion::Gated]),
            dtype,
            seed: generator.seed(),
            plan: generator.plan,
        }
    }

    /// A matrix of two parts with so many `outputs` each, which have `rank` ranks of their own.
    fn matrix<B: Backend>(
        &self,
        (backend, random, choice): (&B, &mut Operands<B>, &mut Choice<B>),
        [outputs, inputs]: [usize; 2],
        fusion: Fusion,
        rank: usize,
    ) -> Result<Arc<B::Matrix>> {
        let (dtype, size) = (self.dtype, (inputs as f32).sqrt().recip());
        // Only in float32 are codes multiplied so exactly that an error of the LoRA's would show.
        let base = match dtype {
            Dtype::F32 => {
                let part = |seed| QuantizedTensor::random(Scheme::Q4_0, outputs, inputs, size, seed);
                let parts = [random.rng.random(), random.rng.random()].map(part);
                backend.matrix(Weights::new(&parts, fusion, WeightFormat::Float(dtype)))
            }
            _ => random.matrix(&[outputs; 2], inputs, 1.0, fusion, dtype),
        }?;
        if !self.by_row {
            let lora = (rank > 0).then(|| self.lora::<B>(random, [outputs, inputs], rank));
            return if let Some(lora) = lora { backend.adapt(&base, &lora) } else { Ok(base) }.map(Arc::new);
        }
        choice.sites += 1;
        for (adapter, rank) in choice.adapters.iter_mut().zip([rank, self.rank]).filter(|(_, rank)| *rank > 0) {
            adapter.insert(choice.sites, backend.lora(&base, &self.lora::<B>(random, [outputs, inputs], rank))?);
        }
        Ok(Arc::new(backend.adaptable(&base, &choice.rows, choice.sites)))
    }

    fn lora<B: Backend>(&self, random: &mut Operands<B>, [outputs, inputs]: [usize; 2], rank: usize) -> LoraWeights {
        let is_table = self.reader == Reader::Lookup;
        let a = Tensor::new(random.values(2 * rank * inputs, 2.0 * (inputs as f32).sqrt().recip()), inputs);
        let mut b = random.values(4 * outputs * rank, (rank as f32).sqrt().recip());
        for (output, row) in b.chunks_mut(2 * rank).enumerate() {
            row[output / outputs * rank..][..rank].fill(0.0);
        }
        let mut scales = random.values(if is_table { inputs } else { 2 * outputs }, 1.5);
        if self.by_row && matches!(self.reader, Reader::Heads | Reader::Experts) {
            scales.fill(1.0);
        }
        let shifts = (self.reader == Reader::Matmul && rank % 2 == 1).then(|| random.values(2 * outputs, 1.0));
        LoraWeights { a, b: Tensor::new(b, 2 * rank), scales, shifts, is_table, dtype: self.dtype }
    }

    /// Runs `batch` rows at a time, in a section that a GPU replays.
    fn in_batches<B: Backend>(&self, backend: &B, batch: usize) -> Result<Output> {
        let Self { reader, rows, inputs, outputs, rank, .. } = *self;
        let random = &mut Operands::new(backend, self.seed);
        let fusion = if matches!(reader, Reader::Matmul | Reader::Experts) { self.fusion } else { Fusion::Stacked };
        let (mut weights, inner) = (Vec::new(), if fusion == Fusion::Gated { outputs } else { 2 * outputs });
        let mut all_choices = Choice::<B> { rows: RowAdapters::default(), adapters: Default::default(), sites: 0 };
        for index in 0..MATRICES {
            let choice = &mut all_choices;
            let up = self.matrix((backend, random, choice), [outputs, 2 * inputs], fusion, index * rank)?;
            let down = (reader == Reader::Experts).then(|| {
                self.matrix((backend, random, choice), [inputs, inner], Fusion::Stacked, (MATRICES - 1 - index) * rank)
            });
            weights.push([up.clone(), down.unwrap_or(Ok(up))?]);
        }
        let (assigned, adapters) = (all_choices.rows, all_choices.adapters.map(Arc::new));
        // Runs of one row and of many, some without an adapter.
        let adapter_of = |row: usize| adapters.get(if row < 12 { (row + 1) % 3 } else { row / 11 % 3 });
        let (heads, bias) = (Vec::from_iter(weights.iter().map(|it| it[0].clone())), random.vector(2 * outputs, 1.0)?);
        let width = if reader == Reader::Heads { MATRICES * (2 * inputs + 1) } else { 2 * inputs };
        let (all, all_logits) = (random.values(rows * width, 1.0), random.values(rows * MATRICES, 3.0));
        let id = |row| if row == 2 { NO_ROW } else { random.rng.random_range(0..2 * outputs as u32) };
        let (ids, routing, activation) = (Vec::from_iter((0..rows).map(id)), &Routing::top(2), Activation::Silu);

        let (mut input, mut logits) = (buffer(backend, &all, width)?, buffer(backend, &all_logits, MATRICES)?);
        let mut output = backend.buffer(rows, MATRICES * (2 * outputs + 1) + 4 * inputs)?;
        let run = |first: usize| {
            let (own, [table, other]) = (first..rows.min(first + batch), [&heads[1], &heads[2]]);
            assigned.assign(own.clone().map(adapter_of));
            let work = || {
                backend.write(&all[own.start * width..own.end * width], width, &mut input)?;
                backend.write(&all_logits[own.start * MATRICES..own.end * MATRICES], MATRICES, &mut logits)?;
                match reader {
                    Reader::Lookup if rows % 2 == 0 => backend.embed(table, &ids[own.clone()], 1.5, &mut output),
                    Reader::Lookup => {
                        backend.embed_concat(&[&**table, &**other], &ids[own.clone()].repeat(2), &mut output)
                    }
                    Reader::Matmul => {
                        backend.matmul(&input, table, Epilogue { bias: Some(&bias), activation }, &mut output)
                    }
                    Reader::Heads => backend.matmul_heads(&input, &heads, &mut output),
                    Reader::Experts => {
                        let (weights, shared) = (&weights[..], SharedExpert::None);
                        let experts = Experts { weights, biases: [None; 2], activation, routing, shared };
                        backend.experts(&input, &logits, experts, &mut output)
                    }
                }
            };
            backend.repeatable(own.len(), work)?;
            backend.read(&output)
        };
        Ok((0..rows).step_by(batch).map(run).collect::<Result<Vec<_>>>()?.concat().into())
    }
}

impl Case for Lora {
    fn tolerance(&self) -> f32 {
        self.plan.tolerance(self.dtype, self.plan.on_cpu(self.dtype, 3e-5, 2e-3), [3e-4, 3e-2, 4e-3])
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_batches(backend, self.rows)
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_batches(backend, (self.rows / 4).max(1)))
    }
}
