//! The paged KV cache, and the operation that applies RoPE and writes to it.
//!
//! A block holds one *page* for each layer and KV head. A page's keys are stored as `[head_size, position]` and its
//! values as `[position, head_size]`, so both of attention's matmuls work on whole vectors. Blocks with neighbouring
//! numbers mostly belong to one sequence, so a *superblock* of them keeps each head's pages side by side.
//! A latent's page holds each key once, as `[position, head_size]`. Sparse attention reads scattered positions, so its
//! keys lie that way too, and a layer's pages are followed by its index keys.

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::memory::{Buffer, Region, Shared};
use super::simd::{MAX_LANES, Simd, prefetch_near, vectorized};
use super::thread_pool::ThreadPool;
use crate::{BLOCK_TOKENS, Batch, CacheSlot, Dtype, Heads, KvCacheShape, Result, Rope, RopeStyle};

/// The number of blocks in a superblock. Memory is allocated in whole superblocks.
const SUPERBLOCK: usize = 16;

/// A type that keys and values are stored in.
pub(crate) trait KvElement: Pod + Send + Sync {
    fn narrow<S: Simd>(s: S, from: &[f32], to: &mut [Self]);

    /// # Safety
    /// `from` is readable for `LANES` values.
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::V;
}

impl KvElement for f32 {
    #[inline(always)]
    fn narrow<S: Simd>(s: S, from: &[f32], to: &mut [f32]) {
        s.copy(from, to);
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const f32) -> S::V {
        // SAFETY: the caller's promise is the same.
        unsafe { s.load(from) }
    }
}

impl KvElement for f16 {
    #[inline(always)]
    fn narrow<S: Simd>(_: S, from: &[f32], to: &mut [f16]) {
        to.convert_from_f32_slice(from);
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, from: *const f16) -> S::V {
        // SAFETY: the caller's promise is the same.
        unsafe { s.load_f16(from) }
    }
}

pub(crate) enum Pages {
    F32(Region<f32>),
    F16(Region<f16>),
}

/// Evaluates `$body` with `$values` bound to the pages as a slice of their own type.
macro_rules! with_pages {
    ($pages:expr, |$values:ident| $body:expr) => {
        match $pages {
            $crate::cpu::kv_cache::Pages::F32($values) => $body,
            $crate::cpu::kv_cache::Pages::F16($values) => $body,
        }
    };
}
pub(crate) use with_pages;

pub struct KvCache {
    pub(crate) pages: Pages,
    shape: KvCacheShape,
    block_len: usize,
    /// Pages of several sizes cannot lie side by side, so a cache of them has superblocks of one block.
    superblock: usize,
}

/// Where one layer's pages are.
#[derive(Clone, Copy)]
pub(crate) struct KvLayout {
    pub(crate) heads: Heads,
    page: Page,
    blocks: usize,
    block_len: usize,
    superblock: usize,
    /// The length of the pages that a block has before this layer's.
    offset: usize,
}

#[derive(Clone, Copy)]
struct Page {
    keys_len: usize,
    value_stride: usize,
}

impl Page {
    fn of(heads: Heads) -> Self {
        let key_len = if heads.index.is_some() { heads.head_dim.next_multiple_of(MAX_LANES) } else { heads.head_dim };
        let (key_len, upright) = if heads.latent { (0, heads.head_dim) } else { (key_len, heads.value_dim) };
        Self { keys_len: key_len * BLOCK_TOKENS, value_stride: upright.next_multiple_of(MAX_LANES) }
    }

    fn len(self) -> usize {
        self.keys_len + BLOCK_TOKENS * self.value_stride
    }
}

fn layer_len(heads: Heads) -> usize {
    let index_len = heads.index.map_or(0, |index| index.keys_per_block() * index.dim.next_multiple_of(MAX_LANES));
    heads.num_kv_heads * Page::of(heads).len() + index_len
}

impl KvLayout {
    /// The distance between two positions' values.
    pub(crate) fn value_stride(&self) -> usize {
        self.page.value_stride
    }

    /// Where a page's values begin.
    pub(crate) fn keys_len(&self) -> usize {
        self.page.keys_len
    }

    pub(crate) fn page_len(&self) -> usize {
        self.page.len()
    }

    pub(crate) fn page_start(&self, block: usize, head: usize) -> usize {
        let within = block & (self.superblock - 1);
        (block - within) * self.block_len
            + (self.offset + head * self.page_len()) * self.superblock
            + within * self.page_len()
    }

    pub(crate) fn check(&self, batch: &Batch, rows: usize) {
        assert_eq!(batch.rows(), rows, "the batch describes other rows than the buffer holds");
        assert!(batch.fits(self.blocks), "a block lies outside the cache");
    }
}

impl KvCache {
    pub(crate) fn new(shape: KvCacheShape) -> Result<Self> {
        let layers = || shape.groups.iter().flatten();
        assert!(layers().all(|heads| heads.are_served()), "no cache has the shape {shape:?}");
        let page_lens = || layers().map(|&heads| Page::of(heads).len());
        let are_alike = page_lens().min() == page_lens().max() && layers().all(|heads| heads.index.is_none());
        let superblock = if are_alike { SUPERBLOCK } else { 1 };
        let block_len = shape.block_size(layer_len);
        let len = shape.blocks.div_ceil(superblock).saturating_mul(superblock * block_len);
        let pages = match shape.dtype {
            Dtype::F16 => Pages::F16(Region::new(len)?),
            // Float32 holds every bfloat16, and a third copy of the attention kernels would serve no model.
            Dtype::F32 | Dtype::Bf16 => Pages::F32(Region::new(len)?),
        };
        Ok(Self { pages, shape, block_len, superblock })
    }

    pub(crate) fn layout(&self, slot: CacheSlot) -> KvLayout {
        let Self { ref shape, block_len, superblock, .. } = *self;
        let (heads, offset) = (shape.heads(slot), shape.offset(slot, layer_len));
        KvLayout { heads, page: Page::of(heads), blocks: shape.blocks, block_len, superblock, offset }
    }

    pub(crate) fn copy_block(&mut self, pool: &ThreadPool, from: usize, to: usize) {
        let first = self.layout(CacheSlot::default());
        assert!(from != to && from.max(to) < first.blocks, "cannot copy block {from} to block {to}");
        // A block is copied in its contiguous pieces.
        let len = if self.superblock == 1 { self.block_len } else { first.page_len() };
        with_pages!(&mut self.pages, |pages| {
            let pages = Shared::new(pages);
            pool.run_rows(first.block_len / len, len, |pieces| {
                for piece in pieces {
                    // SAFETY: the blocks differ, and `run_rows` gives this piece of both to one task.
                    let [from, to] = [from, to].map(|block| unsafe { pages.part(first.page_start(block, piece), len) });
                    to.copy_from_slice(from);
                }
            });
        });
    }
}

pub(crate) struct Store<'a> {
    pub(crate) rope: Option<Rope<'a, Buffer>>,
    pub(crate) batch: &'a Batch,
    pub(crate) layout: KvLayout,
}

impl Store<'_> {
    pub(crate) fn run<S: Simd, T: KvElement>(
        &self,
        s: S,
        pool: &ThreadPool,
        owners: &mut Vec<(usize, usize)>,
        projected: &mut Buffer,
        pages: &mut [T],
    ) {
        let (layout, rows, width) = (self.layout, projected.rows(), projected.width());
        let heads = layout.heads;
        let (size, value_size) = (heads.head_dim, heads.stored_value_dim());
        layout.check(self.batch, rows);
        let keys = width.checked_sub(heads.kv_width()).filter(|queries| queries % size == 0);
        let keys = keys.expect("rope_store: the rows are not whole heads");
        self.rope.iter().for_each(|rope| check_angles(rope, rows, heads));

        let (projected, pages) = (projected.share(), Shared::new(pages));
        // Scattering a key misses the processor's cache every few values, so even a small step is worth several
        // threads.
        let tasks = pool.tasks_for(4 * rows * width);
        // A block goes to the thread that has the first of its rows.
        owners.clear();
        owners.extend(self.batch.block_runs().map(|(rows, block, _)| (block, rows.start * tasks / self.batch.rows())));
        owners.sort_unstable();
        owners.dedup_by_key(|owner| owner.0);
        pool.run(tasks, |task, _| {
            vectorized!(s, {
                for (rows, block, first) in self.batch.block_runs() {
                    if owners.binary_search(&(block, task)).is_err() {
                        continue;
                    }
                    // SAFETY: a row has one block, and a block one task.
                    let parts =
                        |row| unsafe { projected.part(row, 0..width) }.split_at_mut(keys + heads.num_kv_heads * size);
                    if let Some(rope) = &self.rope {
                        for row in rows.clone() {
                            rotate_heads(parts(row).0, heads, rope, row);
                        }
                    }
                    // This goes page by page, because all pages of a block map to the same sets of the L1 cache.
                    for head in 0..heads.num_kv_heads {
                        // SAFETY: a block has one task.
                        let page = unsafe { pages.part(layout.page_start(block, head), layout.page_len()) };
                        for (row, offset) in rows.clone().zip(first..) {
                            let (rotated, values) = parts(row);
                            let key = &rotated[keys + head * size..][..size];
                            let value = &values[head * value_size..][..value_size];
                            // The next head is prefetched, since the hardware prefetcher does not follow so many rows
                            // at once.
                            for next in (size..2 * size).step_by(MAX_LANES) {
                                prefetch_near(key.as_ptr().wrapping_add(next).cast());
                                prefetch_near(value.as_ptr().wrapping_add(next).cast());
                            }
                            store(s, layout, page, offset, key, value);
                        }
                    }
                }
            })
        });
    }
}

pub(crate) fn rotate_queries<S: Simd>(
    s: S,
    pool: &ThreadPool,
    queries: &mut Buffer,
    heads: Heads,
    rope: &Rope<Buffer>,
) {
    let (rows, width) = (queries.rows(), heads.num_heads * heads.head_dim);
    assert!(width <= queries.width(), "rope: the rows have fewer heads");
    check_angles(rope, rows, heads);
    let queries = queries.share();
    pool.run_rows(rows, width, |rows| {
        vectorized!(s, {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                rotate_heads(unsafe { queries.part(row, 0..width) }, heads, rope, row);
            }
        })
    });
}

fn check_angles(rope: &Rope<Buffer>, rows: usize, heads: Heads) {
    let fits = rope.angles.rows() == rows && heads.rope_start() + rope.angles.width() <= heads.head_dim;
    assert!(fits, "RoPE: the angles do not fit the rows");
}

#[inline(always)]
fn rotate_heads(all: &mut [f32], heads: Heads, rope: &Rope<Buffer>, row: usize) {
    for head in all.chunks_exact_mut(heads.head_dim) {
        rotate(&mut head[heads.rope_start()..], rope.angles.row(row), rope.style);
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], angles: &[f32], style: RopeStyle) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let turns = cosines.iter().zip(sines);
    match style {
        RopeStyle::Neox => {
            let (first, second) = head.split_at_mut(cosines.len());
            for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(turns) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
        RopeStyle::GptJ => {
            for ([x, y], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(turns) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }
}

#[inline(always)]
fn store<S: Simd, T: KvElement>(s: S, layout: KvLayout, page: &mut [T], offset: usize, key: &[f32], value: &[f32]) {
    let (keys, values) = page.split_at_mut(layout.keys_len());
    let slot = &mut values[offset * layout.value_stride()..][..layout.value_stride()];
    if layout.heads.latent {
        return store_padded(s, key, slot);
    }
    if layout.heads.index.is_some() {
        let stride = keys.len() / BLOCK_TOKENS;
        store_padded(s, key, &mut keys[offset * stride..][..stride]);
        return T::narrow(s, value, &mut slot[..value.len()]);
    }
    // The value's slot is first used as scratch space for converting the key.
    let positions = keys.as_chunks_mut::<BLOCK_TOKENS>().0;
    for (key, positions) in key.chunks(slot.len()).zip(positions.chunks_mut(slot.len())) {
        T::narrow(s, key, &mut slot[..key.len()]);
        for (positions, narrowed) in positions.iter_mut().zip(&*slot) {
            positions[offset] = *narrowed;
        }
    }
    T::narrow(s, value, &mut slot[..value.len()]);
}

/// Stores a key whose dot products run over whole vectors.
#[inline(always)]
pub(super) fn store_padded<S: Simd, T: KvElement>(s: S, key: &[f32], to: &mut [T]) {
    let (own, padding) = to.split_at_mut(key.len());
    T::narrow(s, key, own);
    padding.fill(T::zeroed());
}
