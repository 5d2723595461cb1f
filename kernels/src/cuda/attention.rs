//! Paged attention, and writes and block copies in the KV cache.

use std::ptr::null;

use super::kernels::{Grid, HEAD_SIZES, Kernel};
use super::operands::word;
use super::params::{
    Attend, BLOCK, CopyBlocks, Join, Partials, RopeStore, Rows, TILE_KEY_BYTES, TILE_KEYS, TILE_PADDING, TILE_QUERIES,
    Type,
};
use super::tiles::Tiles;
use super::workspace::{Staged, StagedTiles, Use};
use super::{Buffer, Context, KvCache, Vector};
use crate::{Attention, BLOCK_TOKENS, Batch, CacheSlot, Error, Heads, Mask, Result, Rope, RopeStyle};

const _: () = assert!(BLOCK as usize == BLOCK_TOKENS);

const COPIES_IN_A_LAUNCH: usize = 64;

impl Context {
    fn once<T: Copy>(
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
        let (rows, pages, Heads { num_kv_heads, head_dim: size, .. }) =
            (projected.rows, cache.pages(slot), cache.shape.heads(slot));
        let (heads, rotary_dim) = (projected.width / size, rope.as_ref().map_or(0, |rope| rope.angles.width));
        assert!(rows == batch.rows() && heads >= 2 * num_kv_heads, "rope_store: the rows do not fit");
        assert!(rope.as_ref().is_none_or(|rope| rope.angles.rows == rows), "rope_store: each row needs angles");
        assert!(rotary_dim <= size && rotary_dim.is_multiple_of(2), "rope_store: the angles do not fit a head");
        let slots = self.once(&self.attention.slots, batch, cache, None, || {
            let slots: Vec<u32> = batch.slots().map(|(block, offset)| word(block * BLOCK_TOKENS + offset)).collect();
            self.queue().stage(&slots)
        })?;
        let angles = rope.as_ref().map_or(Rows::NONE, |rope| rope.angles.view(&mut self.queue()));
        let params = RopeStore {
            projected: projected.view(&mut self.queue()),
            angles,
            pages,
            slots,
            query_heads: word(heads - 2 * num_kv_heads),
            rotary_dim: word(rotary_dim),
            adjacent: rope.is_some_and(|rope| rope.style == RopeStyle::GptJ),
        };
        let grid = Grid::across(rows, heads * pages.rows.stride as usize / 2);
        // SAFETY: each row has its heads, its angles, and a slot in a block that the cache has.
        unsafe { self.launch(self.kernels.rope_store.on(grid, params)) };
        Ok(())
    }

    pub(super) fn rope(&self, _: &mut Buffer, _: Heads, _: Rope<Buffer>) -> Result<()> {
        Err(Error::Gpu("the GPU's kernels do not serve layers that share their keys and values".into()))
    }

    pub(super) fn attention(
        &self,
        queries: &Buffer,
        attention: &Attention<Vector>,
        batch: &Batch,
        cache: &KvCache,
        slot: CacheSlot,
        output: &mut Buffer,
    ) -> Result<()> {
        if attention.sinks.is_some()
            || attention.alibi.is_some()
            || matches!(attention.mask, Mask::Chunked(_) | Mask::Band { .. })
        {
            return Err(Error::Gpu("the GPU's attention has no sinks, ALiBi, chunks or bidirectional window".into()));
        }
        let (rows, Heads { num_heads: heads, num_kv_heads: kv_heads, head_dim: size, .. }) =
            (queries.rows, attention.heads);
        assert!(rows == batch.rows() && heads * size <= queries.width, "attention: the rows do not fit");
        assert!(attention.heads.can_read(cache.shape.heads(slot)), "attention: the cache has other heads");
        let (pages, group) = (cache.pages(slot), heads / kv_heads);
        let (mask, (kernel, block, widest)) = (attention.mask, self.attention_kernel(pages.rows.kind, size));
        // Split-KV, as in Flash-Decoding: keys are split until the thread blocks fill the card once.
        let wanted = kernel.resident_blocks(&self.device, block)?;
        let shares = if self.options.batch_invariant { 1 } else { (wanted / kv_heads).max(1) };
        let stage = || self.stage_tiles(batch, mask, group, shares);
        let StagedTiles { tiles: (tiles, tile_count), joints: (joints, joint_count) } =
            self.once(&self.attention.tiles, batch, cache, Some((attention.heads, mask)), stage)?;
        let results = output.reshape(rows, heads * size);
        // This reserves room for any batch, even if this one is not split, so that the warm-up allocates it.
        let places = 2 * shares * TILE_QUERIES as usize * kv_heads;
        let partials = Partials {
            weights: self.attention.weights.reserve(&self.device, 2 * places)?,
            values: self.attention.values.reserve(&self.device, places * widest)?,
        };
        let bias = attention.bias.as_ref();
        let window = if let Mask::Window(size) = attention.mask { size } else { usize::MAX };
        let params = Attend {
            queries: queries.view_wide(&mut self.queue()),
            output: results,
            pages,
            partials,
            tiles,
            bias: bias.map_or(null(), |bias| bias.table.values(heads * (2 * bias.max_distance + 1))),
            max_distance: word(bias.map_or(0, |bias| bias.max_distance)),
            group: word(group),
            window: word(window.min(i32::MAX as usize)),
            scale: attention.scale,
            soft_cap: attention.soft_cap.unwrap_or(0.0),
            causal: attention.mask != Mask::Full,
        };
        let join = Join { partials, output: results, joints, group: word(group), head_size: word(size) };
        // SAFETY: the tiles cover the batch's rows, their tables cover their keys with blocks that the cache has, and
        // the partials have room for all the slots that `Tiles` can use.
        output.leave_open(unsafe {
            let attended = self.launch(kernel.on(block.times([tile_count, kv_heads, 1]), params));
            attended.and(self.launch(self.kernels.join.on(Grid::new([joint_count, kv_heads, 1], word(widest)), join)))
        });
        Ok(())
    }

    /// The kernel for heads of this `size`, its thread block, and the widest head that it serves.
    pub(super) fn attention_kernel(&self, kind: Type, size: usize) -> (&Kernel<Attend>, Grid, usize) {
        let variant = HEAD_SIZES.partition_point(|&widest| widest < size);
        let row_bytes = word(HEAD_SIZES[variant] * kind.bytes());
        let rows = TILE_QUERIES + 2 * TILE_KEYS.min(TILE_KEY_BYTES / row_bytes);
        let block = Grid::new([1; 3], TILE_QUERIES / 16 * 32).sharing(rows * row_bytes + TILE_PADDING);
        (&self.kernels.attend.of(kind)[variant], block, HEAD_SIZES[variant])
    }

    fn stage_tiles(&self, batch: &Batch, mask: Mask, group: usize, shares: usize) -> Result<StagedTiles> {
        let mut queue = self.queue();
        let tables = batch.spans().iter().map(|span| queue.stage_loosely(batch.table(span)));
        let mut all = Tiles::new(batch, &tables.collect::<Result<Vec<_>>>()?, mask, group, shares);
        if queue.is_in_section() {
            all.pad(batch.rows(), group, shares);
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
