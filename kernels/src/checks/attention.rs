//! Rotating, storing and attending, over sequences whose blocks are scattered and move.

use rand::Rng;
use rand::seq::SliceRandom;

use super::dealer::Dealer;
use super::values::{Operands, Output, buffer};
use super::{Case, Plan};
use crate::{Attention, BLOCK_TOKENS, Backend, Batch, CacheShape, Dtype, Mask, Pairing, RelativeBias, Result, Rope};

/// The last of the cache's layers.
pub(super) const LAYER: usize = 1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    pub(super) cached: usize,
    /// Query heads to each cached one.
    pub(super) group: usize,
    pub(super) size: usize,
    dtype: Dtype,
    plan: Plan,
}

impl Heads {
    /// A GPU has a kernel for each dtype and for heads of up to 64, 128 and 256.
    pub(super) fn dealt(dealer: &mut Dealer) -> Self {
        let sizes = [2..40, 64..65, 65..128, 128..129, 129..256, 256..257];
        let (dtype, size) = dealer.pair_of(dealer.cache_dtypes(), &sizes);
        let group = dealer.size(&[1..2, 2..5, 5..9], &[1..2, 2..5, 2..5, 5..9]);
        Self { cached: dealer.one_of(&[1, 2]), group, size: dealer.within(size), dtype, plan: dealer.plan }
    }

    pub(super) fn queries(&self) -> usize {
        self.cached * self.group
    }

    pub(super) fn plain<V>(&self) -> Attention<V> {
        let scale = (self.size as f32).sqrt().recip();
        Attention { heads: self.queries(), scale, soft_cap: None, bias: None, mask: Mask::Full }
    }

    pub(super) fn tolerance(&self) -> f32 {
        // A key that differs in its last bit may round to another float16.
        let exact = if self.dtype == Dtype::F16 { 2e-3 } else { 3e-5 };
        self.plan.tolerance(self.dtype, exact, [1e-4, 2e-2, 3e-3])
    }

    /// A cache in which whatever is read before it is stored shows as NaN.
    pub(super) fn poisoned_cache<B: Backend>(&self, backend: &B, blocks: usize) -> Result<B::Cache> {
        let Self { cached: heads, size: head_size, dtype, .. } = *self;
        let mut cache = backend.cache(CacheShape { blocks, layers: LAYER + 1, heads, head_size, dtype })?;
        let (mut batch, rows, width) = (Batch::default(), blocks * BLOCK_TOKENS, 2 * heads * head_size);
        batch.push(rows, 0, rows, &Vec::from_iter(0..blocks as u32));
        let mut poison = buffer(backend, &vec![f32::NAN; rows * width], width)?;
        (0..=LAYER).try_for_each(|layer| backend.rope_store(&mut poison, None, &batch, &mut cache, layer))?;
        Ok(cache)
    }
}

/// A table for each of `lengths`, out of shuffled blocks, and the `spare` blocks that are left.
pub(super) fn scatter(rng: &mut impl Rng, lengths: &[usize], spare: usize) -> (Vec<Vec<u32>>, Vec<u32>) {
    let mut free = Vec::from_iter(0..(spare + blocks_for(lengths)) as u32);
    free.shuffle(rng);
    (lengths.iter().map(|len| free.split_off(free.len() - len.div_ceil(BLOCK_TOKENS))).collect(), free)
}

pub(super) fn blocks_for(lengths: &[usize]) -> usize {
    lengths.iter().map(|len| len.div_ceil(BLOCK_TOKENS)).sum()
}

#[derive(Debug)]
pub(super) struct SelfAttention {
    lengths: Vec<usize>,
    /// How many of each sequence's last rows attend. The others are only stored.
    attending: usize,
    /// Rows of each sequence in a step, when they are run apart.
    chunk: usize,
    heads: Heads,
    mask: Mask,
    soft_cap: Option<f32>,
    reach: Option<usize>,
    pairing: Option<Pairing>,
    seed: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Load {
    Prompts,
    /// Few rows and many keys, which a GPU splits.
    LongDecode,
    /// More query heads to a key head than a GPU's tile has rows.
    WideGroup,
}

impl SelfAttention {
    pub(super) fn dealt(dealer: &mut Dealer) -> Self {
        use Load::{LongDecode, Prompts, WideGroup};
        let (mut heads, small) = (Heads::dealt(dealer), dealer.plan.small);
        let loads = [Prompts, LongDecode, Prompts, WideGroup, Prompts, LongDecode, Prompts, Prompts, Prompts];
        let load = dealer.one_of(&loads[..dealer.sized(6, 9)]);
        if load == WideGroup {
            (heads.cached, heads.group) = (1, dealer.within(65..72));
        }
        let mut lengths = Vec::new();
        for index in 0..dealer.within(1..dealer.sized(3, 4)) {
            let range = match load {
                LongDecode if index == 0 => dealer.sized(200..280, 200..3000),
                // More rows of queries than a tile holds.
                Prompts if small && index == 0 => 64 / heads.group + 1..64 / heads.group + 12,
                Prompts if !small && dealer.rng.random_ratio(1, 4) => 250..560,
                _ => 1..dealer.sized(20, 50),
            };
            lengths.push(dealer.within(range));
        }
        let longest = lengths.iter().copied().fold(1, usize::max);
        let attending = if load == Prompts { longest } else { dealer.within(1..3).min(longest) };
        let chunk = dealer.one_of(&[1..2, 2..70]);
        let window = Mask::Window(dealer.within(1..longest + 2));
        Self {
            lengths,
            attending,
            chunk: if small { (attending - 1).max(1) } else { dealer.within(chunk) },
            heads,
            mask: dealer.one_of(&[Mask::Full, Mask::Causal, window]),
            soft_cap: dealer.maybe(|rng| rng.random_range(1.0..5.0)),
            reach: dealer.maybe(|rng| rng.random_range(1..140)),
            pairing: dealer.one_of(&[None, Some(Pairing::Halves), Some(Pairing::Adjacent)]),
            seed: dealer.seed(),
        }
    }

    /// Each sequence's outputs, computing `chunk` rows of every sequence in a step. Between steps, each sequence's
    /// first block moves, and with `spoil` the blocks behind a window are swapped for one of NaN.
    fn in_chunks<B: Backend>(&self, backend: &B, chunk: usize, spoil: bool) -> Result<Output> {
        let Self { lengths, heads: Heads { cached, size, .. }, .. } = self;
        let (random, heads) = (&mut Operands::new(backend, self.seed), self.heads.queries());
        let (width, turned) = ((heads + 2 * cached) * size, 2 * size.div_ceil(3));
        let rows: Vec<_> = lengths.iter().map(|len| random.values(len * width, 2.0)).collect();
        let angles: Vec<_> = lengths.iter().map(|len| random.values(len * turned, 1.0)).collect();
        let bias = |reach| random.vector(heads * (2 * reach + 1), 2.0).map(|table| RelativeBias { table, reach });
        let bias = self.reach.map(bias).transpose()?;
        let attention = Attention { soft_cap: self.soft_cap, bias, mask: self.mask, ..self.heads.plain() };
        let (mut tables, free) = scatter(&mut random.rng, lengths, 2);
        let (poisoned, mut spare) = (free[0], free[1]);
        let mut cache = self.heads.poisoned_cache(backend, free.len() + blocks_for(lengths))?;

        let (mut outputs, mut done) = (vec![Vec::new(); lengths.len()], vec![0; lengths.len()]);
        let mut attends = false;
        while done != *lengths {
            let (mut batch, mut inputs, mut turns, mut owners) = (Batch::default(), Vec::new(), Vec::new(), Vec::new());
            for (index, table) in tables.iter_mut().enumerate() {
                let (start, len) = (done[index], lengths[index]);
                let end = if attends { len.min(start + chunk) } else { len.saturating_sub(self.attending) };
                if start == end {
                    continue;
                }
                backend.copy_block(&mut cache, table[0], spare)?;
                std::mem::swap(&mut table[0], &mut spare);
                let mut table = table.clone();
                if spoil {
                    table[..self.mask.visible(start, end).start / BLOCK_TOKENS].fill(poisoned);
                }
                batch.push(end - start, start, end, &table);
                inputs.extend(&rows[index][start * width..end * width]);
                turns.extend(&angles[index][start * turned..end * turned]);
                owners.resize(batch.rows(), index);
                done[index] = end;
            }
            if batch.rows() > 0 {
                let (mut projected, turns) = (buffer(backend, &inputs, width)?, buffer(backend, &turns, turned)?);
                let rope = self.pairing.map(|pairing| Rope { angles: &turns, pairing });
                backend.step(|| backend.rope_store(&mut projected, rope, &batch, &mut cache, LAYER))?;
                if attends {
                    let mut output = backend.buffer(batch.rows(), heads * size)?;
                    backend.step(|| backend.attention(&projected, &attention, &batch, &cache, LAYER, &mut output))?;
                    let output = backend.read(&output)?;
                    output.chunks(heads * size).zip(owners).for_each(|(row, owner)| outputs[owner].extend(row));
                }
            }
            attends = true;
        }
        Ok(Output::from(outputs.concat()))
    }
}

impl Case for SelfAttention {
    fn tolerance(&self) -> f32 {
        self.heads.tolerance()
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_chunks(backend, self.attending, false)
    }

    fn run_apart<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        // Without a mask, a row would miss the keys of later chunks.
        (self.mask != Mask::Full).then(|| self.in_chunks(backend, self.chunk, true))
    }
}
