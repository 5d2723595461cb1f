//! Paged attention, and writes and block copies in the KV cache.

use std::ptr::{null, null_mut};

use super::kernels::{Grid, HEAD_SIZES, Kernel};
use super::operands::{padded_head, word};
use super::params::{
    Attend, BLOCK, CopyBlocks, Join, Merge, PageCodes, Pages, Partials, RopeStore, Rows, TILE_KEY_BYTES, TILE_KEYS,
    TILE_PADDING, TILE_QUERIES, Type, WIDE_TILE_QUERIES, WIDEST_NARROW_HEAD, WIDEST_VALUE,
};
use super::queue::Ticket;
use super::tiles::{Cuts, Tiles};
use super::workspace::{Staged, StagedTiles, Use};
use super::{Buffer, Context, KvCache, Vector};
use crate::{
    Attention, BLOCK_TOKENS, Batch, CacheSlot, Heads, Keys, MAX_HEAD_SIZE, MAX_LATENT_SIZE, Mask, Result, Rope,
    RopeStyle, SparseIndex,
};

const _: () = assert!(BLOCK as usize == BLOCK_TOKENS);
const _: () = assert!(WIDEST_VALUE as usize == MAX_HEAD_SIZE && HEAD_SIZES[HEAD_SIZES.len() - 1] == MAX_LATENT_SIZE);

const COPIES_IN_A_LAUNCH: usize = 64;

/// The launch config of an attention kernel.
#[derive(Clone, Copy)]
pub(super) struct AttentionTiling<'a> {
    pub(super) kernel: &'a Kernel<Attend>,
    pub(super) block: Grid,
    /// The queries of a tile, and the columns that it has for their values.
    queries: usize,
    columns: usize,
}

impl Context {
    pub(super) fn once<T: Copy>(
        &self,
        staged: &Staged<T>,
        batch: &Batch,
        cache: &KvCache,
        reader: Option<(Heads, Mask)>,
        stage: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (submission, mut known) = (self.queue().submission(), staged.0.borrow_mut());
        let in_section = self.queue().is_in_section();
        let this = Use { submission, in_section, revision: batch.revision(), blocks: cache.shape.blocks, reader };
        known.retain(|(other, _)| other.submission == submission);
        if let Some((_, found)) = known.iter().find(|(other, _)| *other == this) {
            return Ok(*found);
        }
        assert!(batch.fits(cache.shape.blocks), "the batch names a block that the cache lacks");
        stage().inspect(|&new| known.push((this, new)))
    }

    pub(super) fn rope_store(
        &self,
        projected: &mut Buffer,
        rope: Option<Rope<Buffer>>,
        batch: &Batch,
        cache: &mut KvCache,
        slot: CacheSlot,
    ) -> Result<()> {
        let heads = cache.shape.heads(slot);
        let queries = projected.width.checked_sub(heads.kv_width()).filter(|queries| queries % heads.head_dim == 0);
        let num_heads = queries.expect("rope_store: the rows are not whole heads") / heads.head_dim;
        assert_eq!(projected.rows, batch.rows(), "rope_store: the batch describes other rows");
        let slots = self.once(&self.attention.slots, batch, cache, None, || {
            let slots: Vec<u32> = batch.slots().map(|(block, offset)| word(block * BLOCK_TOKENS + offset)).collect();
            self.queue().stage(&slots)
        })?;
        let (heads, pages) = (Heads { num_heads, ..heads }, cache.pages(slot));
        if !pages.codes.are_used() {
            // SAFETY: each row has its heads, and a slot in a block that the cache has.
            unsafe { self.launch_rope(projected, heads, rope, pages, slots) };
            return Ok(());
        }
        // A key's scale needs the whole key, so RoPE first rotates it in place as it does a query.
        let with_keys = Heads { num_heads: num_heads + heads.num_kv_heads, ..heads };
        rope.map_or(Ok(()), |rope| self.rope(projected, with_keys, rope))?;
        // SAFETY: as above.
        unsafe { self.store_codes(projected, heads, pages, slots) };
        Ok(())
    }

    pub(super) fn rope(&self, queries: &mut Buffer, heads: Heads, rope: Rope<Buffer>) -> Result<()> {
        assert!(heads.num_heads * heads.head_dim <= queries.width, "rope: the rows have fewer heads");
        let (keys, key_size) = (Rows { stride: word(padded_head(heads.head_dim)), ..Rows::NONE }, word(heads.head_dim));
        let none =
            Pages { keys, values: Rows::NONE, codes: PageCodes::NONE, block_len: 0, heads: 0, key_size, value_size: 0 };
        // SAFETY: each row has its query heads, and nothing is stored.
        unsafe { self.launch_rope(queries, Heads { num_kv_heads: 0, ..heads }, Some(rope), none, null()) };
        Ok(())
    }

    /// # Safety
    /// Each row has these `heads`. If they include KV heads, `slots` gives each row a place in `pages`.
    unsafe fn launch_rope(
        &self,
        projected: &mut Buffer,
        heads: Heads,
        rope: Option<Rope<Buffer>>,
        pages: Pages,
        slots: *const u32,
    ) {
        let (rows, rotary_dim) = (projected.rows, rope.as_ref().map_or(0, |rope| rope.angles.width));
        assert!(rope.as_ref().is_none_or(|rope| rope.angles.rows == rows), "RoPE: each row needs angles");
        let fits = heads.rope_start() + rotary_dim <= heads.head_dim && rotary_dim.is_multiple_of(2);
        assert!(fits, "RoPE: the angles do not fit a head");
        let value_heads = if heads.latent { 0 } else { heads.num_kv_heads };
        let angles = rope.as_ref().map_or(Rows::NONE, |rope| rope.angles.view(&mut self.queue()));
        let params = RopeStore {
            projected: projected.view(&mut self.queue()),
            angles,
            pages,
            slots,
            query_heads: word(heads.num_heads),
            value_heads: word(value_heads),
            rope_start: word(heads.rope_start()),
            rotary_dim: word(rotary_dim),
            adjacent: rope.is_some_and(|rope| rope.style == RopeStyle::GptJ),
        };
        let pairs = pages.keys.stride.max(pages.values.stride) as usize / 2;
        let grid = Grid::across(rows, (heads.num_heads + heads.num_kv_heads + value_heads) * pairs);
        // SAFETY: the caller's, and each row has its angles.
        unsafe { self.launch(self.kernels.rope_store.on(grid, params)) };
    }

    /// Attention is sparse if its heads have an index, and then needs the groups that are `selected`.
    pub(super) fn attention(
        &self,
        (queries, selected): (&Buffer, Option<&Buffer>),
        keys: Keys<Vector>,
        cache: &KvCache,
        output: &mut Buffer,
    ) -> Result<()> {
        let Heads { num_heads, value_dim, .. } = keys.attention.heads;
        let results = output.reshape(queries.rows, num_heads * value_dim);
        // SAFETY: `reshape` has found room for the results.
        output.leave_open(unsafe { self.launch_attention((queries, selected), keys, cache, results, null_mut()) }?);
        Ok(())
    }

    /// Each part is an attention of its own, and their outputs are then weighted by their shares of the softmax.
    pub(super) fn merged_attention(
        &self,
        queries: &Buffer,
        parts: [Keys<Vector>; 2],
        cache: &KvCache,
        output: &mut Buffer,
    ) -> Result<()> {
        let (Heads { num_heads, value_dim, .. }, rows) = (Keys::merged_heads(&parts), queries.rows);
        let width = num_heads * value_dim;
        let values = self.attention.merged_values.rows(&self.device, 2 * rows, width, Type::F32)?;
        let weights: *mut f32 = self.attention.merged_weights.reserve(&self.device, 4 * rows * num_heads)?;
        for (first, keys) in [0, rows].into_iter().zip(parts) {
            let own = (values.skip(first * values.stride as usize), weights.wrapping_add(2 * first * num_heads));
            // SAFETY: both have room for two parts.
            unsafe { self.launch_attention((queries, None), keys, cache, own.0, own.1) }?;
        }
        let (heads, value_size) = (word(num_heads), word(value_dim));
        let params = Merge { values, weights, output: output.reshape(rows, width), heads, value_size };
        // SAFETY: the output has the shape of one part.
        output.leave_open(unsafe { self.launch(self.kernels.merge.on(Grid::across(rows, width), params)) });
        Ok(())
    }

    /// # Safety
    /// `results` has room for each query's output. `weights` is null, or has room for two numbers for each query.
    unsafe fn launch_attention(
        &self,
        (queries, selected): (&Buffer, Option<&Buffer>),
        Keys { attention, batch, slot }: Keys<Vector>,
        cache: &KvCache,
        results: Rows,
        weights: *mut f32,
    ) -> Result<Ticket> {
        let Attention {
            heads: Heads { num_heads: heads, num_kv_heads: kv_heads, head_dim, value_dim, .. }, mask, ..
        } = *attention;
        assert!(queries.rows == batch.rows() && heads * head_dim <= queries.width, "attention: the rows do not fit");
        assert!(attention.heads.can_read(cache.shape.heads(slot)), "attention: the cache has other heads");
        let (pages, group) = (cache.pages(slot), heads / kv_heads);
        let (index, kind) = (attention.heads.index, pages.keys.kind);
        let needed = index.map(|index| (queries.rows, index.top_k));
        assert_eq!(selected.map(|it| (it.rows, it.width)), needed, "attention: the selected groups do not fit");
        let tiling @ AttentionTiling { kernel, block, .. } = match index {
            // A tile has only one row's queries, and in the wide tiling all warps work on so few.
            Some(_) => AttentionTiling {
                kernel: self.kernels.attend_sparse.of(kind),
                ..self.attention_tiling(kind, MAX_LATENT_SIZE)
            },
            None => self.attention_tiling(kind, head_dim.max(value_dim)),
        };
        // Split-KV, as in Flash-Decoding: keys are split until the thread blocks fill the card once.
        let wanted = kernel.resident_blocks(&self.device, block)?;
        let shares = if self.options.batch_invariant { 1 } else { (wanted / kv_heads).max(1) };
        let stage = || self.stage_tiles(batch, mask, index, Cuts { group, queries: tiling.queries, shares });
        let StagedTiles { tiles: (tiles, tile_count), joints: (joints, joint_count) } =
            self.once(&self.attention.tiles, batch, cache, Some((attention.heads, mask)), stage)?;
        // This reserves room for any batch, even if this one is not split, so that the warm-up allocates it.
        let places = 2 * shares * tiling.queries * kv_heads;
        let partials = Partials {
            weights: self.attention.weights.reserve(&self.device, 2 * places)?,
            values: self.attention.values.reserve(&self.device, places * tiling.columns)?,
        };
        let (bias, alibi) = (attention.bias.as_ref(), attention.alibi.as_ref());
        let [before, after, chunk] = match mask {
            Mask::Full => [usize::MAX, usize::MAX, 0],
            Mask::Causal => [usize::MAX, 0, 0],
            Mask::Window(size) => [size - 1, 0, 0],
            Mask::Chunked(size) => [0, 0, size],
            Mask::Band { before, after } => [before, after, 0],
        }
        .map(|keys| word(keys.min(i32::MAX as usize)));
        let selected = selected.map_or(Rows::NONE, |selected| selected.view_wide(&mut self.queue()));
        let params = Attend {
            queries: self.queries_for(pages, queries, heads)?,
            output: results,
            pages,
            partials,
            weights,
            tiles,
            bias: bias.map_or(null(), |bias| bias.table.values(heads * (2 * bias.max_distance + 1))),
            max_distance: word(bias.map_or(0, |bias| bias.max_distance)),
            bias_block: word(bias.map_or(1, |bias| bias.block)),
            group: word(group),
            before,
            after,
            chunk,
            scale: attention.scale,
            soft_cap: attention.soft_cap.unwrap_or(0.0),
            sinks: attention.sinks.as_ref().map_or(null(), |sinks| sinks.values(heads)),
            slopes: alibi.map_or(null(), |alibi| alibi.slopes.values(heads)),
            slope_scale: alibi.map_or(0.0, |alibi| alibi.scale),
            rounds_to_bfloat16: alibi.is_some_and(|alibi| alibi.rounds_to_bfloat16),
            selected,
            ratio: word(index.map_or(0, |index| index.ratio)),
        };
        let (value_size, tile_queries) = (pages.value_size, word(tiling.queries));
        let join = Join { partials, weights, output: results, joints, group: word(group), value_size, tile_queries };
        let joint_grid = Grid::new([joint_count, kv_heads, 1], word(tiling.columns));
        // SAFETY: the tiles cover the batch's rows, their tables cover their keys with blocks that the cache has, and
        // the partials have room for all the slots that `Tiles` can use.
        Ok(unsafe {
            let attended = self.launch(kernel.on(block.times([tile_count, kv_heads, 1]), params));
            attended.and(self.launch(self.kernels.join.on(joint_grid, join)))
        })
    }

    /// The tiling for keys and values of at most this `size`.
    pub(super) fn attention_tiling(&self, kind: Type, size: usize) -> AttentionTiling<'_> {
        let variant = HEAD_SIZES.partition_point(|&widest| widest < size);
        let (widest, warps) = (word(HEAD_SIZES[variant]), TILE_QUERIES / 16);
        let row_bytes = widest * word(kind.bytes());
        let (queries, shared_bytes) = match widest > WIDEST_NARROW_HEAD {
            // One block's keys and values, and each warp's part of their float32 scores.
            true => (WIDE_TILE_QUERIES, 2 * BLOCK * row_bytes + warps * WIDE_TILE_QUERIES * BLOCK * 4),
            false => (TILE_QUERIES, (TILE_QUERIES + 2 * TILE_KEYS.min(TILE_KEY_BYTES / row_bytes)) * row_bytes),
        };
        AttentionTiling {
            kernel: &self.kernels.attend.of(kind)[variant],
            block: Grid::new([1; 3], 32 * warps).sharing(shared_bytes + TILE_PADDING),
            queries: queries as usize,
            columns: widest.min(WIDEST_VALUE) as usize,
        }
    }

    fn stage_tiles(&self, batch: &Batch, mask: Mask, index: Option<SparseIndex>, cuts: Cuts) -> Result<StagedTiles> {
        let mut queue = self.queue();
        let tables = batch.spans().iter().map(|span| queue.stage_loosely(batch.table(span)));
        let tables = tables.collect::<Result<Vec<_>>>()?;
        let mut all = match index {
            Some(index) => Tiles::sparse(batch, &tables, index, cuts),
            None => Tiles::new(batch, &tables, mask, cuts),
        };
        if queue.is_in_section() {
            all.pad(batch.rows(), cuts);
        }
        let Tiles { tiles, joints } = all;
        Ok(StagedTiles { tiles: (queue.stage(&tiles)?, tiles.len()), joints: (queue.stage(&joints)?, joints.len()) })
    }

    /// Copies that follow each other share a launch, unless their order matters.
    pub(super) fn copy_block(&self, cache: &mut KvCache, from: u32, to: u32) -> Result<()> {
        assert!((from.max(to) as usize) < cache.shape.blocks, "copy_block: the cache lacks this block");
        let is_apart = |earlier: &[u32]| earlier.chunks(2).all(|pair| !pair.contains(&to) && pair[1] != from);
        let joined = self.attention.copies.take().filter(|(launch, of, earlier)| {
            let may_join = *of == cache.memory.address && earlier.len() < 2 * COPIES_IN_A_LAUNCH && is_apart(earlier);
            may_join && self.queue().withdraw(*launch)
        });
        let mut blocks = joined.map_or(Vec::new(), |(_, _, earlier)| earlier);
        blocks.extend([from, to]);
        let bytes = KvCache::block_bytes(&cache.shape);
        let params = CopyBlocks {
            cache: cache.memory.pointer(),
            blocks: self.queue().stage(&blocks)?,
            block_bytes: bytes as u64,
        };
        // A thread copies 16 bytes at a time, and does so a few times.
        let grid = Grid::across(blocks.len() / 2, bytes.div_ceil(64).min(1 << 16));
        // SAFETY: the cache has these blocks, and a block's bytes are a multiple of 16.
        let launch = unsafe { self.launch(self.kernels.copy_blocks.on(grid, params)) };
        self.attention.copies.replace(Some((launch, cache.memory.address, blocks)));
        Ok(())
    }
}
