//! Attention's two products, queries times keys and weights times values, summed in registers.

use super::{KEY_TILE, ROW};
use crate::BLOCK_TOKENS;
use crate::cpu::cache::{Cached, Layout};
use crate::cpu::simd::{Simd, prefetch_far, vectorized};

/// Queries in a tile.
pub(super) const TILE_ROWS: usize = 6;

/// The cached keys and values of one head, from the start of a key tile on.
pub(super) struct KeyTile<'a, T> {
    layout: Layout,
    pages: [&'a [T]; KEY_TILE / BLOCK_TOKENS],
}

/// Calls `$function::<_, ROWS, VECTORS>` for each group of `$vectors` vectors, the widest that fit first.
macro_rules! in_groups {
    ($s:ident, $rows:expr, $vectors:expr, |$first:ident| $this:ident.$function:ident $arguments:tt) => {{
        let mut $first = 0;
        while $first < $vectors {
            let left = $vectors - $first;
            $first += if const { S::ATTENTION_VECTORS >= 4 } && left >= 4 {
                in_groups!(@rows $s, $rows, 4, $this.$function $arguments, 1 2 3 4 5 6)
            } else if left >= 2 {
                in_groups!(@rows $s, $rows, 2, $this.$function $arguments, 1 2 3 4 5 6)
            } else {
                in_groups!(@rows $s, $rows, 1, $this.$function $arguments, 1 2 3 4 5 6)
            };
        }
    }};
    (@rows $s:ident, $rows:expr, $vectors:literal, $this:ident.$function:ident $arguments:tt, $($count:literal)*) => {{
        match $rows {
            $($count => vectorized!($s, $this.$function::<S, $count, $vectors> $arguments),)*
            rows => unreachable!("no tile has {rows} rows"),
        }
        $vectors
    }};
}

impl<'a, T: Cached> KeyTile<'a, T> {
    pub(super) fn new(layout: Layout, pages: impl Iterator<Item = &'a [T]>) -> Self {
        let mut tile = Self { layout, pages: Default::default() };
        tile.pages.iter_mut().zip(pages).for_each(|(slot, page)| *slot = page);
        tile
    }

    /// Writes each query's products with the first `keys` keys, and leftovers up to the next whole vector.
    pub(super) fn score<S: Simd>(&self, s: S, queries: &[f32], keys: usize, scores: &mut [f32], fetch: bool) {
        in_groups!(s, queries.len() / ROW, keys.div_ceil(S::LANES), |first| self
            .score_group(s, queries, first, scores, fetch));
    }

    /// Adds the values from block `from` up to key `keys`, each times a row's weight for it, to that row of `sums`.
    pub(super) fn mix<S: Simd>(&self, s: S, weights: &[f32], from: usize, keys: usize, sums: &mut [f32]) {
        let vectors = self.layout.0.head_size.div_ceil(S::LANES);
        in_groups!(s, sums.len() / ROW, vectors, |first| self.mix_group(s, weights, from, keys, first, sums));
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn score_group<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        queries: &[f32],
        first: usize,
        scores: &mut [f32],
        fetch: bool,
    ) {
        let (queries, keys_len) = (&queries[..ROWS * ROW], self.layout.keys_len());
        let mut columns = [std::ptr::null(); VECTORS];
        for vector in 0..VECTORS {
            let key = (first + vector) * S::LANES;
            columns[vector] = self.pages[key / BLOCK_TOKENS][..keys_len][key % BLOCK_TOKENS..].as_ptr();
        }
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for index in 0..self.layout.0.head_size {
            let mut at = columns;
            for column in &mut at {
                *column = column.wrapping_add(index * BLOCK_TOKENS);
                if fetch {
                    // A page's values are as large as its keys, and are wanted next.
                    prefetch_far(column.wrapping_add(keys_len).cast());
                }
            }
            // SAFETY: each column has `head_size` runs of `BLOCK_TOKENS`, a multiple of the lanes, and `queries` has
            // `ROWS` rows, each as long as the widest head.
            unsafe { accumulate(s, &mut sums, queries.as_ptr().add(index), at) };
        }
        store(s, &sums, &mut scores[first * S::LANES..]);
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn mix_group<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        s: S,
        weights: &[f32],
        from: usize,
        keys: usize,
        first: usize,
        stored: &mut [f32],
    ) {
        let (weights, stride) = (&weights[..ROWS * ROW], self.layout.value_stride());
        assert!(keys <= KEY_TILE && (first + VECTORS) * S::LANES <= stride);
        let stored = &mut stored[first * S::LANES..];
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector] = s.read(&stored[row * ROW + vector * S::LANES..]);
            }
        }
        for start in (from * BLOCK_TOKENS..keys).step_by(BLOCK_TOKENS) {
            let values = self.pages[start / BLOCK_TOKENS][self.layout.keys_len()..self.layout.page_len()].as_ptr();
            for offset in 0..BLOCK_TOKENS.min(keys - start) {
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
unsafe fn accumulate<S: Simd, T: Cached, const ROWS: usize, const VECTORS: usize>(
    s: S,
    sums: &mut [[S::V; VECTORS]; ROWS],
    factors: *const f32,
    vectors: [*const T; VECTORS],
) {
    let mut loaded = [s.splat(0.0); VECTORS];
    for vector in 0..VECTORS {
        // SAFETY: the caller's promise.
        loaded[vector] = unsafe { T::load(s, vectors[vector]) };
    }
    for row in 0..ROWS {
        // SAFETY: the caller's promise.
        let factor = s.splat(unsafe { *factors.add(row * ROW) });
        for vector in 0..VECTORS {
            sums[row][vector] = s.fma(factor, loaded[vector], sums[row][vector]);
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
