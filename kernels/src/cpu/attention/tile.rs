//! Attention's two matmuls, queries times keys (QKᵀ) and weights times values (PV), summed in registers.

use std::ops::Range;

use super::prefetch::Prefetcher;
use crate::cpu::kv_cache::{KvElement, KvLayout};
use crate::cpu::simd::{MAX_LANES, Simd, vectorized};
use crate::{BLOCK_TOKENS, MAX_HEAD_SIZE, MAX_LATENT_SIZE};

pub(super) const KEY_TILE: usize = 256;
/// The distance between rows of queries, scores and sums. The extra line keeps them out of each other's cache sets.
pub(super) const ROW: usize = MAX_LATENT_SIZE + MAX_LANES;
const _: () = assert!(KEY_TILE <= ROW && MAX_HEAD_SIZE <= ROW);
/// Queries in a tile.
pub(super) const TILE_ROWS: usize = 6;
/// The number of loop iterations between prefetches. Processors drop the prefetches of a longer burst. A full tile is
/// bound by arithmetic, so it takes a longer loop instead.
const fn prefetch_interval(rows: usize) -> usize {
    if rows < TILE_ROWS { 4 } else { 64 }
}

/// This many keys' values are added to every column before the next ones are read, while they are in the L1 cache.
const KEYS_AT_ONCE: usize = 4 * BLOCK_TOKENS;

/// The cached keys and values of one head, from the start of a key tile on.
pub(super) struct KeyTile<'a, T> {
    layout: KvLayout,
    pages: [&'a [T]; KEY_TILE / BLOCK_TOKENS],
}

/// Calls `$function::<_, ROWS, VECTORS>` for each group of the range `$vectors`, the widest that fit first.
macro_rules! in_groups {
    ($s:ident, $rows:expr, $vectors:ident, |$first:ident| $this:ident.$function:ident $arguments:tt) => {
        in_groups!(@rows $s, $rows, $vectors, $first, $this.$function $arguments, 1 2 3 4 5 6)
    };
    (@rows $s:ident, $rows:expr, $vectors:ident, $first:ident, $this:ident.$function:ident $arguments:tt, $($count:literal)*) => {
        match $rows {
            $($count => vectorized!($s, {
                let mut $first = $vectors.start;
                // Few rows need more vectors to keep the multipliers busy.
                while const { $count * 4 <= TILE_ROWS * S::ATTENTION_VECTORS } && $first + 4 <= $vectors.end {
                    $this.$function::<S, $count, 4> $arguments;
                    $first += 4;
                }
                while $first + 2 <= $vectors.end {
                    $this.$function::<S, $count, 2> $arguments;
                    $first += 2;
                }
                if $first < $vectors.end {
                    $this.$function::<S, $count, 1> $arguments;
                }
            }),)*
            rows => unreachable!("no tile has {rows} rows"),
        }
    };
}

impl<'a, T: KvElement> KeyTile<'a, T> {
    pub(super) fn new(layout: KvLayout, pages: impl Iterator<Item = &'a [T]>) -> Self {
        let mut tile = Self { layout, pages: Default::default() };
        tile.pages.iter_mut().zip(pages).for_each(|(slot, page)| *slot = page);
        tile
    }

    /// Writes each query's dot products with `keys`, which start a block, and garbage up to the next whole vector.
    pub(super) fn score<S: Simd>(
        &self,
        s: S,
        queries: &[f32],
        keys: Range<usize>,
        scores: &mut [f32],
        ahead: &mut Prefetcher<T>,
    ) {
        let vectors = keys.start / S::LANES..keys.end.div_ceil(S::LANES);
        in_groups!(s, queries.len() / ROW, vectors, |first| self.score_group(s, queries, first, scores, ahead));
    }

    /// As [`KeyTile::score`] for latents, which are stored like values. It prefetches one of `shares` of what it reads.
    pub(super) fn score_latents<S: Simd>(
        &self,
        s: S,
        queries: &[f32],
        keys: Range<usize>,
        scores: &mut [f32],
        ahead: &mut Prefetcher<T>,
        shares: usize,
    ) {
        let fetched = self.layout.value_stride() / shares;
        in_groups!(s, queries.len() / ROW, keys, |first| self.latent_group(s, queries, first, scores, ahead, fetched));
    }

    /// Adds the values of `keys`, which start a block, each times a row's weight for it, to that row of `sums`.
    pub(super) fn add_values<S: Simd>(
        &self,
        s: S,
        weights: &[f32],
        keys: Range<usize>,
        sums: &mut [f32],
        ahead: &mut Prefetcher<T>,
    ) {
        let vectors = 0..self.layout.heads.value_dim.div_ceil(S::LANES);
        // Many rows take long enough over a value to fetch it again for each column.
        let at_once = if sums.len() / ROW < TILE_ROWS { KEYS_AT_ONCE } else { KEY_TILE };
        for keys in keys.clone().step_by(at_once).map(|start| start..keys.end.min(start + at_once)) {
            in_groups!(s, sums.len() / ROW, vectors, |first| self
                .add_values_group(s, weights, &keys, first, sums, ahead));
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn score_group<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        queries: &[f32],
        first: usize,
        scores: &mut [f32],
        ahead: &mut Prefetcher<T>,
    ) {
        let (queries, keys_len) = (&queries[..ROWS * ROW], self.layout.keys_len());
        let mut columns = [std::ptr::null(); VECTORS];
        for vector in 0..VECTORS {
            let key = (first + vector) * S::LANES;
            columns[vector] = self.pages[key / BLOCK_TOKENS][..keys_len][key % BLOCK_TOKENS..].as_ptr();
        }
        ahead.keep_up();
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        let size = self.layout.heads.head_dim;
        for start in (0..size).step_by(prefetch_interval(ROWS)) {
            ahead.fetch(prefetch_interval(ROWS) * VECTORS * S::LANES);
            for index in start..size.min(start + prefetch_interval(ROWS)) {
                let mut at = columns;
                for column in &mut at {
                    *column = column.wrapping_add(index * BLOCK_TOKENS);
                }
                // SAFETY: each column has `head_dim` runs of `BLOCK_TOKENS`, a multiple of the lanes, and `queries`
                // has `ROWS` rows, each as long as the widest head.
                unsafe { accumulate(s, &mut sums, queries.as_ptr().add(index), at) };
            }
        }
        store(s, &sums, &mut scores[first * S::LANES..]);
    }

    /// The lanes run along a latent, so each sum ends with an addition across them. That is little beside so long a
    /// dot product, and far less than transposing the latents would take.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn latent_group<S: Simd, const ROWS: usize, const KEYS: usize>(
        &self,
        s: S,
        queries: &[f32],
        first: usize,
        scores: &mut [f32],
        ahead: &mut Prefetcher<T>,
        fetched: usize,
    ) {
        let (queries, stride) = (&queries[..ROWS * ROW], self.layout.value_stride());
        let mut latents = [std::ptr::null(); KEYS];
        for index in 0..KEYS {
            let key = first + index;
            latents[index] = self.pages[key / BLOCK_TOKENS][key % BLOCK_TOKENS * stride..][..stride].as_ptr();
        }
        ahead.keep_up();
        ahead.fetch(KEYS * fetched);
        let mut sums = [[s.splat(0.0); KEYS]; ROWS];
        for at in (0..self.layout.heads.head_dim).step_by(S::LANES) {
            let mut loaded = [s.splat(0.0); KEYS];
            for key in 0..KEYS {
                // SAFETY: `stride` is `head_dim` rounded up to whole vectors.
                loaded[key] = unsafe { T::load(s, latents[key].add(at)) };
            }
            for row in 0..ROWS {
                // SAFETY: `queries` has `ROWS` rows, each as long as the widest head.
                let query = s.in_order(unsafe { s.load(queries.as_ptr().add(row * ROW + at)) });
                for key in 0..KEYS {
                    sums[row][key] = s.fma(query, loaded[key], sums[row][key]);
                }
            }
        }
        let scores = &mut scores[first..][..(ROWS - 1) * ROW + KEYS];
        for row in 0..ROWS {
            for key in 0..KEYS {
                scores[row * ROW + key] = s.sum_lanes(sums[row][key]);
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn add_values_group<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        weights: &[f32],
        keys: &Range<usize>,
        first: usize,
        stored: &mut [f32],
        ahead: &mut Prefetcher<T>,
    ) {
        let (weights, stride) = (&weights[..ROWS * ROW], self.layout.value_stride());
        assert!(keys.end <= KEY_TILE && (first + VECTORS) * S::LANES <= stride);
        ahead.keep_up();
        let stored = &mut stored[first * S::LANES..];
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector] = s.read(&stored[row * ROW + vector * S::LANES..]);
            }
        }
        for start in keys.clone().step_by(BLOCK_TOKENS) {
            if prefetch_interval(ROWS) >= BLOCK_TOKENS {
                ahead.fetch(BLOCK_TOKENS * VECTORS * S::LANES);
            }
            let values = self.pages[start / BLOCK_TOKENS][self.layout.keys_len()..self.layout.page_len()].as_ptr();
            for offset in 0..BLOCK_TOKENS.min(keys.end - start) {
                if prefetch_interval(ROWS) < BLOCK_TOKENS && offset % prefetch_interval(ROWS) == 0 {
                    ahead.fetch(prefetch_interval(ROWS) * VECTORS * S::LANES);
                }
                let mut at = [values; VECTORS];
                for vector in 0..VECTORS {
                    at[vector] = values.wrapping_add(offset * stride + (first + vector) * S::LANES);
                }
                // SAFETY: a page has `BLOCK_TOKENS` values of `stride`, which holds these vectors, and each of the
                // `ROWS` rows of `weights` holds a key tile (both asserted above).
                unsafe { accumulate(s, &mut sums, weights.as_ptr().add(start + offset), at) };
            }
        }
        store(s, &sums, stored);
    }
}

/// Adds to each row's sums its factor times each vector.
///
/// # Safety
/// `factors` has `ROWS` values, [`ROW`] apart, and each of `vectors` is readable for `LANES` values.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
unsafe fn accumulate<S: Simd, T: KvElement, const ROWS: usize, const VECTORS: usize>(
    s: S,
    sums: &mut [[S::V; VECTORS]; ROWS],
    factors: *const f32,
    vectors: [*const T; VECTORS],
) {
    // SAFETY: the caller's promise.
    unsafe {
        // The smaller set of operands stays in registers, while the others are loaded one at a time.
        if ROWS < VECTORS {
            let mut splats = [s.splat(0.0); ROWS];
            for row in 0..ROWS {
                splats[row] = s.splat(*factors.add(row * ROW));
            }
            for vector in 0..VECTORS {
                let loaded = T::load(s, vectors[vector]);
                for row in 0..ROWS {
                    sums[row][vector] = s.in_order(s.fma(splats[row], loaded, sums[row][vector]));
                }
            }
        } else {
            let mut loaded = [s.splat(0.0); VECTORS];
            for vector in 0..VECTORS {
                loaded[vector] = T::load(s, vectors[vector]);
            }
            for row in 0..ROWS {
                let factor = s.splat(*factors.add(row * ROW));
                for vector in 0..VECTORS {
                    sums[row][vector] = s.fma(factor, loaded[vector], sums[row][vector]);
                }
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(s: S, sums: &[[S::V; VECTORS]; ROWS], to: &mut [f32]) {
    let to = &mut to[..(ROWS - 1) * ROW + VECTORS * S::LANES];
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            s.write(&mut to[row * ROW + vector * S::LANES..], sums[row][vector]);
        }
    }
}
