//! Cases for attention to keys that were stored earlier: cross-attention, and copied KV cache blocks.

use super::Case;
use super::attention::{HeadConfig, SLOT, SLOTS, blocks_for, scatter};
use super::generator::Generator;
use super::values::{Operands, Output, buffer};
use crate::{BLOCK_TOKENS, Backend, Batch, Result};

#[derive(Debug)]
pub(super) struct CrossAttention {
    sources: Vec<usize>,
    /// The source that each row reads. Neighbours with one source share a span, as beams do.
    readers: Vec<usize>,
    /// The rows in a step, in the chunked run that checks batch invariance.
    chunk: usize,
    heads: HeadConfig,
    seed: u64,
}

impl CrossAttention {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let heads = HeadConfig::generate(generator);
        let sources = vec![generator.size(&[17..70, 200..230], &[17..70, 200..900]), generator.within(1..17)];
        let beams = generator.size(&[2..5, 2..5, 64 / heads.group() + 1..64 / heads.group() + 4], &[1..5, 5..80]);
        let readers = [vec![0; beams], vec![1, 1, 0]].concat();
        Self { sources, readers, chunk: generator.sized(beams + 1, 1), heads, seed: generator.seed() }
    }

    fn in_chunks<B: Backend>(&self, backend: &B, chunk: usize) -> Result<Output> {
        let Self { sources, readers, heads, .. } = self;
        let (random, width) = (&mut Operands::new(backend, self.seed), heads.query_width());
        let (tables, _) = scatter(&mut random.rng, sources, 0);
        let (mut cache, mut stored) = (heads.poisoned_cache(backend, blocks_for(sources))?, Batch::default());
        sources.iter().zip(&tables).for_each(|(&len, table)| stored.push(len, 0, len, table));
        let mut keys_and_values = random.buffer(stored.rows(), heads.shape.kv_width(), 2.0)?;
        backend.rope_store(&mut keys_and_values, None, &stored, &mut cache, SLOT)?;

        let attend = |(readers, queries): (&[usize], &[f32])| {
            let (mut batch, mut output) = (Batch::default(), backend.buffer(readers.len(), width)?);
            readers.iter().for_each(|&source| batch.push_unordered(1, sources[source], &tables[source]));
            let queries = buffer(backend, queries, width)?;
            backend.attention(&queries, &heads.plain(), &batch, &cache, SLOT, &mut output)?;
            backend.read(&output)
        };
        let queries = random.values(readers.len() * width, 2.0);
        let steps = readers.chunks(chunk).zip(queries.chunks(chunk * width));
        Ok(steps.map(attend).collect::<Result<Vec<_>>>()?.concat().into())
    }
}

impl Case for CrossAttention {
    fn tolerance(&self) -> f32 {
        self.heads.tolerance()
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_chunks(backend, self.readers.len())
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_chunks(backend, self.chunk))
    }
}

/// Block copies in one step, where later copies read or overwrite what earlier ones wrote.
#[derive(Debug)]
pub(super) struct Copies {
    heads: HeadConfig,
    seed: u64,
}

impl Copies {
    const BLOCKS: usize = 7;
    const COPIES: [(u32, u32); 6] = [(0, 1), (1, 2), (3, 4), (5, 3), (6, 5), (4, 1)];

    pub(super) fn generate(generator: &mut Generator) -> Self {
        let heads = if generator.flag() { HeadConfig::unusual } else { HeadConfig::generate };
        Self { heads: heads(generator), seed: generator.seed() }
    }
}

impl Case for Copies {
    fn tolerance(&self) -> f32 {
        self.heads.tolerance()
    }

    /// Returns the attention output over each layer of each block.
    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let (heads, random) = (self.heads, &mut Operands::new(backend, self.seed));
        let mut cache = heads.poisoned_cache(backend, Self::BLOCKS)?;
        let (mut stored, mut read) = (Batch::default(), Batch::default());
        for block in 0..Self::BLOCKS as u32 {
            stored.push(BLOCK_TOKENS, 0, BLOCK_TOKENS, &[block]);
            read.push_unordered(1, BLOCK_TOKENS, &[block]);
        }
        let width = heads.query_width();
        let queries = random.buffer(Self::BLOCKS, width, 2.0)?;
        let mut outputs =
            SLOTS.iter().map(|_| backend.buffer(Self::BLOCKS, heads.output_width())).collect::<Result<Vec<_>>>()?;
        for slot in SLOTS {
            let mut keys_and_values = random.buffer(stored.rows(), heads.shape.kv_width(), 2.0)?;
            backend.rope_store(&mut keys_and_values, None, &stored, &mut cache, slot)?;
        }
        Self::COPIES.iter().try_for_each(|&(from, to)| backend.copy_block(&mut cache, from, to))?;
        let mut layers = SLOTS.into_iter().zip(&mut outputs);
        layers
            .try_for_each(|(slot, output)| backend.attention(&queries, &heads.plain(), &read, &cache, slot, output))?;
        Output::read(backend, &outputs)
    }
}
