//! The paged KV cache, and the operation that applies RoPE and writes to it.
//!
//! A block holds one *page* for each layer and KV head. A page's keys are stored as `[head_size, position]` and its
//! values as `[position, head_size]`, so both of attention's matmuls work on whole vectors. Blocks with neighbouring
//! numbers mostly belong to one sequence, so a *superblock* of them keeps each head's pages side by side.

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::memory::{Buffer, Region, Shared};
use super::simd::{MAX_LANES, Simd, prefetch_near, vectorized};
use super::thread_pool::ThreadPool;
use crate::{BLOCK_TOKENS, Batch, Dtype, KvCacheShape, MAX_HEAD_SIZE, Result, Rope, RopeStyle};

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
    pub(crate) layout: KvLayout,
}

#[derive(Clone, Copy)]
pub(crate) struct KvLayout(pub(crate) KvCacheShape);

impl KvLayout {
    /// The distance between two positions' values.
    pub(crate) fn value_stride(&self) -> usize {
        self.0.head_size.next_multiple_of(MAX_LANES)
    }

    /// Where a page's values begin.
    pub(crate) fn keys_len(&self) -> usize {
        self.0.head_size * BLOCK_TOKENS
    }

    pub(crate) fn page_len(&self) -> usize {
        self.keys_len() + BLOCK_TOKENS * self.value_stride()
    }

    fn pages_per_block(&self) -> usize {
        self.0.layers * self.0.num_kv_heads
    }

    pub(crate) fn page_start(&self, block: usize, layer: usize, head: usize) -> usize {
        ((block / SUPERBLOCK * self.pages_per_block() + layer * self.0.num_kv_heads + head) * SUPERBLOCK
            + block % SUPERBLOCK)
            * self.page_len()
    }

    pub(crate) fn check(&self, batch: &Batch, layer: usize, rows: usize) {
        assert_eq!(batch.rows(), rows, "the batch describes other rows than the buffer holds");
        assert!(batch.fits(self.0.blocks) && layer < self.0.layers, "a block or the layer lies outside the cache");
    }
}

impl KvCache {
    pub(crate) fn new(shape: KvCacheShape) -> Result<Self> {
        assert!(
            (1..=MAX_HEAD_SIZE).contains(&shape.head_size) && shape.num_kv_heads > 0,
            "no cache has the shape {shape:?}"
        );
        let layout = KvLayout(shape);
        let len =
            shape.blocks.div_ceil(SUPERBLOCK).saturating_mul(SUPERBLOCK * layout.pages_per_block() * layout.page_len());
        let pages = match shape.dtype {
            Dtype::F16 => Pages::F16(Region::new(len)?),
            // Float32 holds every bfloat16, and a third copy of the attention kernels would serve no model.
            Dtype::F32 | Dtype::Bf16 => Pages::F32(Region::new(len)?),
        };
        Ok(Self { pages, layout })
    }

    pub(crate) fn copy_block(&mut self, pool: &ThreadPool, from: usize, to: usize) {
        let layout = self.layout;
        assert!(from != to && from.max(to) < layout.0.blocks, "cannot copy block {from} to block {to}");
        with_pages!(&mut self.pages, |pages| {
            let pages = Shared::new(pages);
            pool.run_rows(layout.pages_per_block(), layout.page_len(), |part| {
                for page in part {
                    let start =
                        |block| layout.page_start(block, page / layout.0.num_kv_heads, page % layout.0.num_kv_heads);
                    // SAFETY: the blocks differ, and `run_rows` gives this page of both to one task.
                    let [from, to] = [from, to].map(|block| unsafe { pages.part(start(block), layout.page_len()) });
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
    pub(crate) layer: usize,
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
        let (size, kv_width) = (layout.0.head_size, layout.0.num_kv_heads * layout.0.head_size);
        layout.check(self.batch, self.layer, rows);
        assert!(width >= 2 * kv_width && width % size == 0, "rope_store: the rows are not whole heads");
        let fits = |rope: &Rope<Buffer>| rope.angles.rows() == rows && rope.angles.width() <= size;
        assert!(self.rope.as_ref().is_none_or(fits), "rope_store: the angles do not fit the rows");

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
                    let parts = |row| unsafe { projected.part(row, 0..width) }.split_at_mut(width - kv_width);
                    if let Some(rope) = &self.rope {
                        for row in rows.clone() {
                            for head in parts(row).0.chunks_exact_mut(size) {
                                rotate(head, rope.angles.row(row), rope.style);
                            }
                        }
                    }
                    // This goes page by page, because all pages of a block map to the same sets of the L1 cache.
                    for head in 0..layout.0.num_kv_heads {
                        // SAFETY: a block has one task.
                        let page = unsafe { pages.part(layout.page_start(block, self.layer, head), layout.page_len()) };
                        for (row, offset) in rows.clone().zip(first..) {
                            let (rotated, values) = parts(row);
                            let [key, value] =
                                [&rotated[width - 2 * kv_width..], values].map(|all| &all[head * size..][..size]);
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
    let slot = &mut values[offset * layout.value_stride()..][..value.len()];
    // The value's slot is first used as scratch space for converting the key.
    T::narrow(s, key, slot);
    for (positions, narrowed) in keys.as_chunks_mut::<BLOCK_TOKENS>().0.iter_mut().zip(&*slot) {
        positions[offset] = *narrowed;
    }
    T::narrow(s, value, slot);
}
