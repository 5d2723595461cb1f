//! Sparse attention and its indexer. Each row reads keys of its own, so both multiply one row's heads by keys that lie
//! anywhere, with the lanes along a key. One kernel serves every row, however few its keys.

mod attend;
mod select;

use super::kv_cache::KvLayout;
use super::kv_cache::element::KvElement;
use super::memory::{Buffer, CACHE_LINE};
use super::simd::{Bytes, MAX_LANES, Simd, prefetch_far};
use crate::{Batch, SparseIndex};

/// The heads in a register tile. Heads of zeros fill the last tile.
const TILE_HEADS: usize = 4;
/// How many keys ahead are prefetched.
const KEYS_AHEAD: usize = 16;

/// One layer's pages, and where a step's rows are in them.
pub(crate) struct Layer<'a, E> {
    /// The type of what is read: the index keys to select, or the keys and values to attend.
    element: E,
    batch: &'a Batch,
    pages: &'a [u8],
    layout: KvLayout,
    index: SparseIndex,
}

impl<'a, E> Layer<'a, E> {
    pub(crate) fn new(element: E, batch: &'a Batch, pages: &'a [u8], layout: KvLayout) -> Self {
        Self { element, batch, pages, layout, index: layout.heads.index.expect("the layer has an indexer") }
    }
}

/// Where a group's index key starts, and its padded size.
#[inline(always)]
fn index_key(layout: &KvLayout, index: SparseIndex, table: &[u32], group: usize) -> (usize, usize) {
    let ((entry, place), len) =
        (index.place(group), index.dim.next_multiple_of(MAX_LANES) * layout.index_format.bytes());
    (layout.page_start(table[entry] as usize, layout.heads.num_kv_heads) + place * len, len)
}

pub(crate) fn store_keys<S: Simd>(s: S, keys: &Buffer, batch: &Batch, layout: KvLayout, pages: &mut [u8]) {
    let index = layout.heads.index.filter(|index| index.dim == keys.width()).expect("the layer has such index keys");
    layout.check(batch, keys.rows());
    for row in 0..keys.rows() {
        let (position, table) = batch.locate(row);
        if let Some((start, len)) = index.ending_at(position).map(|group| index_key(&layout, index, table, group)) {
            layout.index_format.narrow(s, keys.row(row), &mut pages[start..][..len]);
        }
    }
}

/// Copies `heads` of this `size` to rows of whole vectors, times `scale`. The rest of `to` becomes zeros.
#[inline(always)]
fn pad_heads(heads: &[f32], size: usize, scale: f32, to: &mut [f32]) {
    to.fill(0.0);
    for (to, head) in to.chunks_mut(size.next_multiple_of(MAX_LANES)).zip(heads.chunks(size)) {
        to.iter_mut().zip(head).for_each(|(to, value)| *to = value * scale);
    }
}

#[inline(always)]
fn prefetch(bytes: &[u8]) {
    bytes.chunks(CACHE_LINE).for_each(|line| prefetch_far(line.as_ptr()));
}

/// The dot products of a `tile` of heads with each of the `keys`. No sum depends on the other heads or keys.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn dots<S: Bytes, E: KvElement, const KEYS: usize>(
    s: S,
    e: E,
    tile: &[f32],
    keys: [&[u8]; KEYS],
) -> [[f32; KEYS]; TILE_HEADS] {
    let len = tile.len() / TILE_HEADS;
    assert!(
        len.is_multiple_of(S::LANES) && keys.iter().all(|key| key.len() == len * E::BYTES),
        "the keys are not padded alike"
    );
    let mut sums = [[s.splat(0.0); KEYS]; TILE_HEADS];
    for at in (0..len).step_by(S::LANES) {
        let mut loaded = [s.splat(0.0); KEYS];
        for key in 0..KEYS {
            // SAFETY: each key has `len` values, which are whole vectors (asserted above).
            loaded[key] = unsafe { e.load(s, keys[key].as_ptr().add(at * E::BYTES)) };
        }
        for head in 0..TILE_HEADS {
            // SAFETY: so has each head of the tile.
            let query = s.in_order(unsafe { s.load(tile.as_ptr().add(head * len + at)) });
            for key in 0..KEYS {
                sums[head][key] = s.fma(query, loaded[key], sums[head][key]);
            }
        }
    }
    let mut totals = [[0.0; KEYS]; TILE_HEADS];
    for head in 0..TILE_HEADS {
        for key in 0..KEYS {
            totals[head][key] = s.sum_lanes(sums[head][key]);
        }
    }
    totals
}
