//! Cases for sparse attention and its indexer.

use std::ops::Range;

use super::attention::{blocks_for, scatter};
use super::generator::Generator;
use super::values::{Operands, Output, buffer};
use super::{Case, Plan};
use crate::{
    BLOCK_TOKENS, Backend, Batch, CacheSlot, Dtype, Heads, KvCacheShape, KvCodes, Result, SparseIndex, SparseQueries,
};

const SLOT: CacheSlot = CacheSlot { group: 0, layer: 1 };

/// The indexer's operands are small whole numbers, so its scores are exact in any type and order, and many are equal.
#[derive(Debug)]
pub(super) struct SparseAttention {
    lengths: [usize; 2],
    /// How many of each sequence's last rows attend. The others are only stored.
    attending: usize,
    heads: Heads,
    index: SparseIndex,
    index_heads: usize,
    dtype: Dtype,
    codes: Option<KvCodes>,
    seed: u64,
    plan: Plan,
}

impl SparseAttention {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let (ratio, attending) =
            (generator.one_of(&[1, 3, 4, 4, 16, 21]), generator.size(&[4..7, 4..7], &[4..9, 33..40]));
        let groups = generator.size(&[3..9, 9..20, 9..20], &[3..9, 20..90, 1100..1300]).min(2400 / ratio);
        let (dim, top_k) = (generator.size(&[1..20, 32..33], &[1..20, 20..128, 128..129]), generator.within(1..groups));
        let index = SparseIndex { dim, ratio, top_k };
        let size = generator.size(&[2..40, 64..65, 256..257], &[2..40, 65..128, 256..257, 300..513]);
        let (group, num_kv_heads) = (generator.size(&[1..5, 5..19], &[1..5, 5..19]), generator.one_of(&[1, 2]));
        // The second sequence passes the budget while it attends, or just before.
        let passing = (top_k + 1) * ratio + attending / 2;
        Self {
            lengths: [groups * ratio + attending, passing.max(attending + 1)],
            attending,
            heads: Heads { index: Some(index), ..Heads::new(group * num_kv_heads, num_kv_heads, size) },
            index,
            index_heads: generator.size(&[1..3, 3..7], &[1..3, 3..18]),
            dtype: generator.one_of(generator.cache_dtypes()),
            codes: generator.kv_codes,
            seed: generator.seed(),
            plan: generator.plan,
        }
    }

    /// With a `chunk` of one, the steps are replayed.
    fn in_chunks<B: Backend>(&self, backend: &B, chunk: usize) -> Result<Output> {
        let Self { lengths, attending, heads, index, dtype, codes, .. } = *self;
        let (random, blocks) = (&mut Operands::new(backend, self.seed), blocks_for(&lengths) + 1);
        let (mut tables, spare) = scatter(&mut random.rng, &lengths, 1);
        let mut cache = backend.kv_cache(KvCacheShape { blocks, groups: vec![vec![heads; 2]], dtype, codes })?;
        let store = |[keys_and_values, index_keys]: [&[f32]; 2], batch: &Batch, cache: &mut B::KvCache| {
            backend.rope_store(&mut buffer(backend, keys_and_values, heads.kv_width())?, None, batch, cache, SLOT)?;
            backend.store_index_keys(&buffer(backend, index_keys, index.dim)?, batch, cache, SLOT)
        };
        // NaN shows a read of what was never written.
        let (mut batch, all) = (Batch::default(), blocks * BLOCK_TOKENS);
        batch.push(all, 0, all, &Vec::from_iter(0..blocks as u32));
        store([&vec![f32::NAN; all * heads.kv_width()], &vec![f32::NAN; all * index.dim]], &batch, &mut cache)?;

        // These are the keys and values, the index keys, the indexer's queries and attention's.
        let widths = [heads.kv_width(), index.dim, self.index_heads * index.dim, heads.num_heads * heads.head_dim];
        let operands = lengths.map(|len| {
            let rows = [len, len, attending, attending];
            let mut all = [0, 1, 2, 3].map(|which| random.values(rows[which] * widths[which], 2.0));
            all[1..3].iter_mut().flatten().for_each(|value| *value = value.trunc());
            all
        });
        // Takes some of the last `attending` rows of both sequences.
        let take = |which: usize, rows: Range<usize>| {
            let of = |all: &[Vec<f32>; 4]| {
                all[which][all[which].len() - (attending - rows.start) * widths[which]..][..rows.len() * widths[which]]
                    .to_vec()
            };
            operands.each_ref().map(of).concat()
        };
        for ((len, table), all) in lengths.map(|len| len - attending).into_iter().zip(&tables).zip(&operands) {
            batch.clear();
            batch.push(len, 0, len, table);
            store([0, 1].map(|which| &all[which][..len * widths[which]]), &batch, &mut cache)?;
        }
        // A copy of a block must have its index keys too.
        let moved = &mut tables[0][(lengths[0] - attending - 1) / BLOCK_TOKENS];
        backend.copy_block(&mut cache, std::mem::replace(moved, spare[0]), spare[0])?;

        let new = |width: usize| backend.buffer(2 * chunk, width);
        let mut inputs = [new(widths[0])?, new(widths[1])?, new(widths[2])?, new(widths[3])?];
        let (mut selected, mut attended) = (new(index.top_k)?, new(widths[3])?);
        let mut outputs = [Output::default(), Output::default()];
        for rows in (0..attending).step_by(chunk).map(|first| first..attending.min(first + chunk)) {
            batch.clear();
            for (first, table) in lengths.map(|len| len - attending).into_iter().zip(&tables) {
                batch.push(rows.len(), first + rows.start, first + rows.end, table);
            }
            for (which, input) in inputs.iter_mut().enumerate() {
                backend.write(&take(which, rows.clone()), widths[which], input)?;
            }
            let [keys_and_values, index_keys, index_queries, queries] = &mut inputs;
            let mut work = || {
                backend.rope_store(keys_and_values, None, &batch, &mut cache, SLOT)?;
                backend.store_index_keys(index_keys, &batch, &mut cache, SLOT)?;
                backend.select_groups(index_queries, &batch, &cache, SLOT, &mut selected)?;
                let scale = (heads.head_dim as f32).sqrt().recip();
                let queries = SparseQueries { queries: &*queries, scale, selected: &selected };
                backend.sparse_attention(queries, &batch, &cache, SLOT, &mut attended)
            };
            if chunk == 1 { backend.repeatable(2, work) } else { work() }?;
            let (groups, values) = (backend.read(&selected)?, backend.read(&attended)?);
            let halves = groups.chunks(groups.len() / 2).zip(values.chunks(values.len() / 2));
            for (output, (groups, values)) in outputs.iter_mut().zip(halves) {
                output.tokens.extend(groups.iter().map(|&group| Ok((group + 1.0) as u32)));
                output.values.extend(values);
            }
        }
        let [first, second] = outputs;
        Ok(Output { values: [first.values, second.values].concat(), tokens: [first.tokens, second.tokens].concat() })
    }
}

impl Case for SparseAttention {
    fn tolerance(&self) -> f32 {
        self.plan.tolerance(self.dtype, 3e-5, [1e-4, 2e-2, 3e-3])
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_chunks(backend, self.attending)
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_chunks(backend, 1))
    }
}
