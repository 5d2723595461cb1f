//! The paged cache, and the operation that fills it.
//!
//! A block holds one *page* for each layer and head. A page's keys lie value by value with the positions side by side,
//! and its values position by position, so both of attention's products are sums down the lanes of whole vectors.
//! Blocks with neighbouring numbers are mostly one sequence's, so a *shelf* of them has each head's pages side by side.

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::memory::{Buffer, Region, Shared};
use super::simd::{MAX_LANES, Simd, prefetch_near, vectorized};
use super::team::Team;
use crate::{BLOCK_TOKENS, Batch, CacheShape, Dtype, MAX_HEAD_SIZE, Pairing, Result, Rope};

/// Blocks on a shelf. Memory is taken a shelf at a time.
const SHELF: usize = 16;

/// A type that keys and values are stored in.
pub(crate) trait Cached: Pod + Send + Sync {
    fn narrow<S: Simd>(s: S, from: &[f32], to: &mut [Self]);

    /// # Safety
    /// `from` is readable for `LANES` values.
    unsafe fn load<S: Simd>(s: S, from: *const Self) -> S::V;
}

impl Cached for f32 {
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

impl Cached for f16 {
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
            $crate::cpu::cache::Pages::F32($values) => $body,
            $crate::cpu::cache::Pages::F16($values) => $body,
        }
    };
}
pub(crate) use with_pages;

pub struct Cache {
    pub(crate) pages: Pages,
    pub(crate) layout: Layout,
}

#[derive(Clone, Copy)]
pub(crate) struct Layout(pub(crate) CacheShape);

impl Layout {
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
        self.0.layers * self.0.heads
    }

    pub(crate) fn page_start(&self, block: usize, layer: usize, head: usize) -> usize {
        ((block / SHELF * self.pages_per_block() + layer * self.0.heads + head) * SHELF + block % SHELF)
            * self.page_len()
    }

    pub(crate) fn check(&self, batch: &Batch, layer: usize, rows: usize) {
        assert_eq!(batch.rows(), rows, "the batch describes other rows than the buffer holds");
        assert!(batch.fits(self.0.blocks) && layer < self.0.layers, "a block or the layer lies outside the cache");
    }
}

impl Cache {
    pub(crate) fn new(shape: CacheShape) -> Result<Self> {
        assert!((1..=MAX_HEAD_SIZE).contains(&shape.head_size) && shape.heads > 0, "no cache has the shape {shape:?}");
        let layout = Layout(shape);
        let len = shape.blocks.div_ceil(SHELF).saturating_mul(SHELF * layout.pages_per_block() * layout.page_len());
        let pages = match shape.dtype {
            Dtype::F16 => Pages::F16(Region::new(len)?),
            // Float32 holds every bfloat16, and a third copy of the attention kernels would serve no model.
            Dtype::F32 | Dtype::Bf16 => Pages::F32(Region::new(len)?),
        };
        Ok(Self { pages, layout })
    }

    pub(crate) fn copy_block(&mut self, team: &Team, from: usize, to: usize) {
        let layout = self.layout;
        assert!(from != to && from.max(to) < layout.0.blocks, "cannot copy block {from} to block {to}");
        with_pages!(&mut self.pages, |pages| {
            let pages = Shared::new(pages);
            team.run_rows(layout.pages_per_block(), layout.page_len(), |part| {
                for page in part {
                    let start = |block| layout.page_start(block, page / layout.0.heads, page % layout.0.heads);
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
    pub(crate) layout: Layout,
    pub(crate) layer: usize,
}

impl Store<'_> {
    pub(crate) fn run<S: Simd, T: Cached>(
        &self,
        s: S,
        team: &Team,
        owners: &mut Vec<(usize, usize)>,
        projected: &mut Buffer,
        pages: &mut [T],
    ) {
        let (layout, rows, width) = (self.layout, projected.rows(), projected.width());
        let (size, kv_width) = (layout.0.head_size, layout.0.heads * layout.0.head_size);
        layout.check(self.batch, self.layer, rows);
        assert!(width >= 2 * kv_width && width % size == 0, "rope_store: the rows are not whole heads");
        let fits = |rope: &Rope<Buffer>| rope.angles.rows() == rows && rope.angles.width() <= size;
        assert!(self.rope.as_ref().is_none_or(fits), "rope_store: the angles do not fit the rows");

        let (projected, pages) = (projected.share(), Shared::new(pages));
        // Scattering a key misses the cache once for every few values, so it is worth sharing out early.
        let tasks = team.tasks_for(4 * rows * width);
        // A block goes to the thread that has the first of its rows.
        owners.clear();
        owners.extend(self.batch.stretches().map(|(rows, block, _)| (block, rows.start * tasks / self.batch.rows())));
        owners.sort_unstable();
        owners.dedup_by_key(|owner| owner.0);
        team.run(tasks, |task, _| {
            vectorized!(s, {
                for (rows, block, first) in self.batch.stretches() {
                    if owners.binary_search(&(block, task)).is_err() {
                        continue;
                    }
                    // SAFETY: a row has one block, and a block one task.
                    let parts = |row| unsafe { projected.part(row, 0..width) }.split_at_mut(width - kv_width);
                    if let Some(rope) = &self.rope {
                        for row in rows.clone() {
                            for head in parts(row).0.chunks_exact_mut(size) {
                                rotate(head, rope.angles.row(row), rope.pairing);
                            }
                        }
                    }
                    // Page by page: those of a block all fall into the same sets of the nearest cache.
                    for head in 0..layout.0.heads {
                        // SAFETY: a block has one task.
                        let page = unsafe { pages.part(layout.page_start(block, self.layer, head), layout.page_len()) };
                        for (row, offset) in rows.clone().zip(first..) {
                            let (rotated, values) = parts(row);
                            let [key, value] =
                                [&rotated[width - 2 * kv_width..], values].map(|all| &all[head * size..][..size]);
                            // The next head's, since the processor does not follow so many rows at once.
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
fn rotate(head: &mut [f32], angles: &[f32], pairing: Pairing) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let turns = cosines.iter().zip(sines);
    match pairing {
        Pairing::Halves => {
            let (first, second) = head.split_at_mut(cosines.len());
            for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(turns) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
        Pairing::Adjacent => {
            for ([x, y], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(turns) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }
}

#[inline(always)]
fn store<S: Simd, T: Cached>(s: S, layout: Layout, page: &mut [T], offset: usize, key: &[f32], value: &[f32]) {
    let (keys, values) = page.split_at_mut(layout.keys_len());
    let slot = &mut values[offset * layout.value_stride()..][..value.len()];
    // The value's slot serves first as the place to narrow the key in.
    T::narrow(s, key, slot);
    for (positions, narrowed) in keys.as_chunks_mut::<BLOCK_TOKENS>().0.iter_mut().zip(&*slot) {
        positions[offset] = *narrowed;
    }
    T::narrow(s, value, slot);
}
