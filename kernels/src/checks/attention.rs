//! Cases for RoPE, KV cache writes and paged attention, over sequences whose blocks are scattered and move.

use rand::Rng;
use rand::seq::SliceRandom;

use super::generator::Generator;
use super::values::{Operands, Output, buffer, rounded};
use super::{Case, Plan};
use crate::{
    Alibi, Attention, BLOCK_TOKENS, Backend, Batch, CacheSlot, Dtype, Heads, KvCacheShape, KvCodes, Mask, RelativeBias,
    Result, Rope, RopeStyle,
};

/// The layers of the cache's last group.
pub(super) const SLOTS: [CacheSlot; 2] = [CacheSlot { group: 1, layer: 0 }, CacheSlot { group: 1, layer: 1 }];
pub(super) const SLOT: CacheSlot = SLOTS[1];

#[derive(Clone, Copy, Debug)]
pub(super) struct HeadConfig {
    pub(super) shape: Heads,
    /// The heads of the cache's other group.
    other: Heads,
    dtype: Dtype,
    codes: Option<KvCodes>,
    plan: Plan,
}

impl HeadConfig {
    /// A GPU has a kernel for each dtype and for heads of up to 64, 128 and 256, and one more for [wide ones](Self::unusual).
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let sizes = [2..40, 64..65, 65..128, 128..129, 129..256, 256..257];
        let (dtype, size) = generator.pair_of(generator.cache_dtypes(), &sizes);
        let group = generator.size(&[1..2, 2..5, 5..9], &[1..2, 2..5, 2..5, 5..9]);
        let num_kv_heads = generator.one_of(&[1, 2]);
        let shape = Heads::new(num_kv_heads * group, num_kv_heads, generator.within(size));
        Self { shape, other: shape, dtype, codes: generator.kv_codes, plan: generator.plan }
    }

    /// Wide heads, latents, and values of another size than their keys, in a cache that also has other heads.
    pub(super) fn unusual(generator: &mut Generator) -> Self {
        // Each has the sizes of the keys, those of the values, and whether the values lie within the keys.
        let kinds = [
            (512..513, 512..513, false),
            (257..512, 100..512, false),
            (40..130, 2..40, false),
            (2..40, 40..130, false),
            (576..577, 512..513, true),
            (40..90, 2..38, true),
        ];
        let (dtype, (keys, values, latent)) = generator.pair_of(generator.cache_dtypes(), &kinds);
        let (group, num_kv_heads) = (generator.size(&[1..5, 5..9], &[1..5, 5..21]), generator.one_of(&[1, 2]));
        let (head_dim, value_dim) = (generator.within(keys), generator.within(values));
        let shape = Heads { num_heads: num_kv_heads * group, num_kv_heads, head_dim, value_dim, latent, index: None };
        Self {
            shape,
            other: Heads::new(1, 1, generator.within(2..300)),
            dtype,
            codes: generator.kv_codes,
            plan: generator.plan,
        }
    }

    pub(super) fn group(&self) -> usize {
        self.shape.num_heads / self.shape.num_kv_heads
    }

    pub(super) fn query_width(&self) -> usize {
        self.shape.num_heads * self.shape.head_dim
    }

    pub(super) fn output_width(&self) -> usize {
        self.shape.num_heads * self.shape.value_dim
    }

    pub(super) fn plain<V>(&self) -> Attention<V> {
        Attention::new(self.shape, Mask::Full)
    }

    pub(super) fn tolerance(&self) -> f32 {
        // A key that differs in its last bit may round to another float16.
        let exact = match self.codes {
            // Queries and weights are rounded to fixed point.
            Some(KvCodes::Int8) if self.plan.fixed_point => 1e-3,
            None if self.dtype == Dtype::F16 => 2e-3,
            _ => 3e-5,
        };
        self.plan.tolerance(self.dtype, exact, [1e-4, 2e-2, 3e-3])
    }

    /// A KV cache filled with NaN, so that a read of a slot that was never written shows.
    pub(super) fn poisoned_cache<B: Backend>(&self, backend: &B, blocks: usize) -> Result<B::KvCache> {
        let groups = vec![vec![self.other; 3], vec![self.shape; SLOTS.len()]];
        let mut cache = backend.kv_cache(KvCacheShape { blocks, groups, dtype: self.dtype, codes: self.codes })?;
        let (mut batch, rows) = (Batch::default(), blocks * BLOCK_TOKENS);
        batch.push(rows, 0, rows, &Vec::from_iter(0..blocks as u32));
        // The other group had the blocks before, so even their padding may hold anything.
        for (slot, heads) in
            [(CacheSlot { group: 0, layer: 2 }, self.other), (SLOTS[0], self.shape), (SLOT, self.shape)]
        {
            let mut poison = buffer(backend, &vec![f32::NAN; rows * heads.kv_width()], heads.kv_width())?;
            backend.rope_store(&mut poison, None, &batch, &mut cache, slot)?;
        }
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
    /// The rows of each sequence in a step, in the chunked run that checks batch invariance.
    chunk: usize,
    heads: HeadConfig,
    mask: Mask,
    soft_cap: Option<f32>,
    max_distance: Option<usize>,
    extra: Extra,
    style: Option<RopeStyle>,
    /// Whether the queries come apart from the keys and values, as in a layer that shares those.
    apart: bool,
    seed: u64,
}

#[derive(Clone, Copy, Debug)]
enum Extra {
    None,
    Sinks,
    Alibi { rounds_to_bfloat16: bool },
}

#[derive(Clone, Copy, PartialEq)]
enum Load {
    Prompts,
    /// Few rows and many keys, for which a GPU splits the keys (split-KV).
    LongDecode,
    /// More query heads to a key head than a GPU's tile has rows.
    WideGroup,
}

impl SelfAttention {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let heads = HeadConfig::generate(generator);
        Self::with_heads(generator, heads)
    }

    pub(super) fn with_unusual_heads(generator: &mut Generator) -> Self {
        let heads = HeadConfig::unusual(generator);
        Self::with_heads(generator, heads)
    }

    fn with_heads(generator: &mut Generator, mut heads: HeadConfig) -> Self {
        use Load::{LongDecode, Prompts, WideGroup};
        // The reference is slow with many rows of wide heads.
        let small = generator.plan.small || heads.shape.head_dim > 256;
        let loads = [Prompts, LongDecode, Prompts, WideGroup, Prompts, LongDecode, Prompts, Prompts, Prompts];
        let load = generator.one_of(&loads[..generator.sized(6, 9)]);
        if load == WideGroup {
            (heads.shape.num_kv_heads, heads.shape.num_heads) = (1, generator.within(65..72));
        }
        let mut lengths = Vec::new();
        for index in 0..generator.within(1..generator.sized(3, 4)) {
            let range = match load {
                LongDecode if index == 0 => generator.sized(200..280, 200..3000),
                // More rows of queries than a tile holds.
                Prompts if small && index == 0 => 64 / heads.group() + 1..64 / heads.group() + 12,
                Prompts if !small && generator.rng.random_ratio(1, 4) => 250..560,
                _ => 1..generator.sized(20, 50),
            };
            lengths.push(generator.within(range));
        }
        let longest = lengths.iter().copied().fold(1, usize::max);
        let attending = if load == Prompts { longest } else { generator.within(1..3).min(longest) };
        let chunk = generator.one_of(&[1..2, 2..70]);
        let window = Mask::Window(generator.within(1..longest + 2));
        let chunked = Mask::Chunked(generator.within(1..longest + 2));
        let band = Mask::Band { before: generator.within(0..longest), after: generator.within(0..longest) };
        let [exact, rounded] = [false, true].map(|rounds_to_bfloat16| Extra::Alibi { rounds_to_bfloat16 });
        Self {
            lengths,
            attending,
            chunk: if small { (attending - 1).max(1) } else { generator.within(chunk) },
            heads,
            mask: generator.one_of(&[Mask::Full, Mask::Causal, window, chunked, band]),
            extra: generator.one_of(&[Extra::None, Extra::Sinks, exact, rounded]),
            apart: generator.flag(),
            soft_cap: generator.maybe(|rng| rng.random_range(1.0..5.0)),
            max_distance: generator.maybe(|rng| rng.random_range(1..140)),
            style: generator.one_of(&[None, Some(RopeStyle::Neox), Some(RopeStyle::GptJ)]),
            seed: generator.seed(),
        }
    }

    /// Each sequence's outputs, computing `chunk` rows of every sequence in a step. Between steps, each sequence's
    /// first block moves, and with `spoil` the blocks behind a window are swapped for one of NaN.
    fn in_chunks<B: Backend>(&self, backend: &B, chunk: usize, spoil: bool) -> Result<Output> {
        let Self { lengths, heads: HeadConfig { shape, .. }, .. } = self;
        let (random, heads) = (&mut Operands::new(backend, self.seed), shape.num_heads);
        let (query_width, output_width) = (self.heads.query_width(), self.heads.output_width());
        let (width, rotary_dim) =
            (query_width + shape.kv_width(), 2 * (shape.head_dim - shape.rope_start()).div_ceil(3));
        // A key that differs in its last bit may round to another code, so for codes RoPE's products are made exact.
        let digits = if self.heads.codes.is_some() { Dtype::Bf16 } else { Dtype::F32 };
        let rows: Vec<_> = lengths.iter().map(|len| rounded(random.values(len * width, 2.0), digits)).collect();
        let angles: Vec<_> = lengths.iter().map(|len| rounded(random.values(len * rotary_dim, 1.0), digits)).collect();
        let bias = |max_distance| {
            random.vector(heads * (2 * max_distance + 1), 2.0).map(|table| RelativeBias {
                table,
                max_distance,
                block: 1,
            })
        };
        let bias = self.max_distance.map(bias).transpose()?;
        let mut attention = Attention { soft_cap: self.soft_cap, bias, mask: self.mask, ..self.heads.plain() };
        match self.extra {
            Extra::None => {}
            Extra::Sinks => attention.sinks = Some(random.vector(heads, 4.0)?),
            Extra::Alibi { rounds_to_bfloat16 } => {
                let slopes = Vec::from_iter(random.values(heads, 0.05).into_iter().map(f32::abs));
                attention.alibi = Some(Alibi { slopes: backend.vector(&slopes)?, scale: 0.6, rounds_to_bfloat16 });
            }
        }
        let (mut tables, free) = scatter(&mut random.rng, lengths, 2);
        let (poisoned, mut spare) = (free[0], free[1]);
        let mut cache = self.heads.poisoned_cache(backend, free.len() + blocks_for(lengths))?;

        let (mut outputs, mut done) = (vec![Vec::new(); lengths.len()], vec![0; lengths.len()]);
        let mut attends = false;
        while done != *lengths {
            let (mut batch, mut inputs, mut rotations, mut owners) =
                (Batch::default(), Vec::new(), Vec::new(), Vec::new());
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
                rotations.extend(&angles[index][start * rotary_dim..end * rotary_dim]);
                owners.resize(batch.rows(), index);
                done[index] = end;
            }
            if batch.rows() > 0 {
                let rotations = buffer(backend, &rotations, rotary_dim)?;
                let rope = || self.style.map(|style| Rope { angles: &rotations, style });
                let mut projected = buffer(backend, &inputs, width)?;
                backend.rope_store(&mut projected, rope(), &batch, &mut cache, SLOT)?;
                if self.apart {
                    let queries = Vec::from_iter(inputs.chunks(width).map(|row| &row[..query_width])).concat();
                    projected = buffer(backend, &queries, query_width)?;
                    rope().map_or(Ok(()), |rope| backend.rope(&mut projected, *shape, rope))?;
                }
                if attends {
                    let mut output = backend.buffer(batch.rows(), output_width)?;
                    backend.attention(&projected, &attention, &batch, &cache, SLOT, &mut output)?;
                    let output = backend.read(&output)?;
                    output.chunks(output_width).zip(owners).for_each(|(row, owner)| outputs[owner].extend(row));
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

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        // Without a causal mask, a row would miss the keys of later chunks.
        self.mask.is_causal().then(|| self.in_chunks(backend, self.chunk, true))
    }
}
