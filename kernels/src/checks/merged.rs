//! Cases for one softmax over two sets of keys, and for the sums of rows that LongT5's second set is made of.

use std::ops::Range;

use super::Case;
use super::attention::{HeadConfig, SLOTS, blocks_for, scatter};
use super::generator::Generator;
use super::values::{Operands, Output};
use crate::{Attention, Backend, Batch, Keys, Mask, RelativeBias, Result};

#[derive(Debug)]
pub(super) struct MergedAttention {
    /// How many keys each sequence has in the first part, and in the second.
    lengths: [[usize; 3]; 2],
    /// How many of each sequence's last rows attend.
    attending: usize,
    mask: Mask,
    /// The positions that a key of the second part stands for, if that part has position biases.
    block: Option<usize>,
    heads: HeadConfig,
    seed: u64,
}

impl MergedAttention {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let heads = if generator.flag() { HeadConfig::generate(generator) } else { HeadConfig::unusual(generator) };
        let mut long = || generator.size(&[17..70, 130..160], &[17..70, 200..600]);
        let (own, other) = (long(), long());
        let lengths = [[own, generator.within(3..17), 2], [other, 0, generator.within(1..40)]];
        Self {
            lengths,
            attending: generator.one_of(generator.sized(&[1, 1, 4], &[1, 20])),
            mask: generator.one_of(&[Mask::Causal, Mask::Window(5), Mask::Band { before: 3, after: 4 }]),
            block: generator.one_of(&[None, Some(3), Some(16)]),
            heads,
            seed: generator.seed(),
        }
    }

    /// Runs a step for each of the `steps`, which has some of the sequences. Those with equally many rows are replayed.
    fn in_steps<B: Backend>(&self, backend: &B, steps: &[Range<usize>]) -> Result<Output> {
        let Self { lengths, heads, .. } = self;
        let (random, width) = (&mut Operands::new(backend, self.seed), heads.query_width());
        let (tables, _) = scatter(&mut random.rng, lengths.as_flattened(), 0);
        let mut cache = heads.poisoned_cache(backend, blocks_for(lengths.as_flattened()))?;
        for ((lengths, tables), slot) in lengths.iter().zip(tables.chunks(3)).zip(SLOTS) {
            let mut stored = Batch::default();
            let spans = lengths.iter().zip(tables).filter(|(len, _)| **len > 0);
            spans.for_each(|(&len, table)| stored.push(len, 0, len, table));
            let mut keys_and_values = random.buffer(stored.rows(), heads.shape.kv_width(), 2.0)?;
            backend.rope_store(&mut keys_and_values, None, &stored, &mut cache, slot)?;
        }
        let table = random.vector(heads.shape.num_heads * 19, 2.0)?;
        let bias = self.block.map(|block| RelativeBias { table, max_distance: 9, block });
        let attentions = [Attention { mask: self.mask, ..heads.plain() }, Attention { bias, ..heads.plain() }];
        let all = lengths[0].map(|len| random.values(len.min(self.attending) * width, 2.0));
        let mut queries = backend.buffer(3 * self.attending, width)?;
        let (mut output, mut values) = (backend.buffer(3 * self.attending, heads.output_width())?, Vec::new());
        for step in steps {
            let mut batches = [Batch::default(), Batch::default()];
            for (part, sequence) in (0..2).flat_map(|part| step.clone().map(move |sequence| (part, sequence))) {
                let (rows, table) = (all[sequence].len() / width, &tables[3 * part + sequence]);
                batches[part].push(rows, lengths[0][sequence] - rows, lengths[part][sequence], table);
            }
            let keys = |part: usize| Keys { attention: &attentions[part], batch: &batches[part], slot: SLOTS[part] };
            let work = || {
                backend.write(&all[step.clone()].concat(), width, &mut queries)?;
                backend.merged_attention(&queries, [0, 1].map(keys), &cache, &mut output)
            };
            backend.repeatable(batches[0].rows(), work)?;
            values.extend(backend.read(&output)?);
        }
        Ok(values.into())
    }
}

impl Case for MergedAttention {
    fn tolerance(&self) -> f32 {
        self.heads.tolerance()
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_steps(backend, std::slice::from_ref(&(0..3)))
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_steps(backend, &[0..1, 1..2, 2..3]))
    }
}

#[derive(Debug)]
pub(super) struct RowSums {
    runs: Vec<Range<usize>>,
    width: usize,
    seed: u64,
}

impl RowSums {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let (mut runs, mut end) = (Vec::new(), 0);
        for _ in 0..generator.within(1..generator.sized(4, 30)) {
            let start = end + generator.within(0..3);
            end = start + generator.within(1..20);
            runs.push(start..end);
        }
        Self { runs, width: generator.size(&[1..40, 250..300], &[1..40, 250..1100]), seed: generator.seed() }
    }
}

impl Case for RowSums {
    fn tolerance(&self) -> f32 {
        1e-5
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let Self { ref runs, width, seed } = *self;
        let input = Operands::new(backend, seed).buffer(runs[runs.len() - 1].end, width, 2.0)?;
        let mut sums = backend.buffer(runs.len(), width)?;
        backend.sum_rows(&input, runs, &mut sums)?;
        Output::read(backend, [&sums])
    }
}
