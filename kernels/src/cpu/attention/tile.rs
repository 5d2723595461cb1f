//! Attention's two matmuls, queries times keys (QKᵀ) and weights times values (PV), summed in registers.

use std::ops::Range;

use super::multiplier::{Floats, Multiplier, Vector, with_multiplier};
use super::prefetch::Prefetcher;
use crate::cpu::kv_cache::KvLayout;
use crate::cpu::kv_cache::element::with_element;
use crate::cpu::kv_cache::fixed::MOST_WEIGHTS;
use crate::cpu::simd::{Bytes, MAX_LANES, Simd};
use crate::{BLOCK_TOKENS, MAX_HEAD_SIZE, MAX_LATENT_SIZE};

pub(super) const KEY_TILE: usize = 256;
/// The distance between rows of queries, scores and sums. The extra line keeps them out of each other's cache sets.
pub(super) const ROW: usize = MAX_LATENT_SIZE + MAX_LANES;
const _: () = assert!(KEY_TILE <= MOST_WEIGHTS && KEY_TILE <= ROW && MAX_HEAD_SIZE <= ROW);
/// Queries in a tile.
pub(super) const TILE_ROWS: usize = 6;

/// This many keys' values are added to every column before the next ones are read, while they are in the L1 cache.
const KEYS_AT_ONCE: usize = 4 * BLOCK_TOKENS;

/// The cached keys and values of one head, from the start of a key tile on.
pub(super) struct KeyTile<'a> {
    layout: &'a KvLayout,
    pages: [&'a [u8]; KEY_TILE / BLOCK_TOKENS],
}

/// Calls `$function::<M, ROWS, VECTORS>` for each group of the range `$vectors`, the widest that fit first.
macro_rules! in_groups {
    ($m:ident, $rows:expr, $vectors:ident, |$first:ident| $this:ident.$function:ident $arguments:tt) => {
        in_groups!(@rows $m, $rows, $vectors, $first, $this.$function $arguments, 1 2 3 4 5 6)
    };
    (@rows $m:ident, $rows:expr, $vectors:ident, $first:ident, $this:ident.$function:ident $arguments:tt, $($count:literal)*) => {
        match $rows {
            $($count => $m.enter(#[inline(always)] || {
                let mut $first = $vectors.start;
                // Few rows need more vectors to keep the multipliers busy.
                while const { $count * 4 <= TILE_ROWS * M::S::ATTENTION_VECTORS } && $first + 4 <= $vectors.end {
                    $this.$function::<M, $count, 4> $arguments;
                    $first += 4;
                }
                while $first + 2 <= $vectors.end {
                    $this.$function::<M, $count, 2> $arguments;
                    $first += 2;
                }
                if $first < $vectors.end {
                    $this.$function::<M, $count, 1> $arguments;
                }
            }),)*
            rows => unreachable!("no tile has {rows} rows"),
        }
    };
}

impl<'a> KeyTile<'a> {
    pub(super) fn new(layout: &'a KvLayout, pages: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut tile = Self { layout, pages: Default::default() };
        tile.pages.iter_mut().zip(pages).for_each(|(slot, page)| *slot = page);
        tile
    }

    /// Writes each query's dot products with `keys`, which start a block, and garbage up to the next whole vector.
    pub(super) fn score<S: Bytes>(
        &self,
        s: S,
        queries: &[f32],
        keys: Range<usize>,
        scores: &mut [f32],
        ahead: &mut Prefetcher,
    ) {
        match self.layout.heads.latent {
            true => with_element!(self.layout.format, |element| {
                self.score_latents(Floats(s, element), queries, keys, scores, ahead)
            }),
            false => with_multiplier!(s, self.layout, |m| self.score_keys(m, queries, keys, scores, ahead)),
        }
    }

    fn score_keys<M: Multiplier>(
        &self,
        m: M,
        queries: &[f32],
        keys: Range<usize>,
        scores: &mut [f32],
        ahead: &mut Prefetcher,
    ) {
        let vectors = keys.start / M::S::LANES..keys.end.div_ceil(M::S::LANES);
        in_groups!(m, queries.len() / ROW, vectors, |first| self.score_group(m, queries, first, scores, ahead));
    }

    fn score_latents<M: Multiplier>(
        &self,
        m: M,
        queries: &[f32],
        keys: Range<usize>,
        scores: &mut [f32],
        ahead: &mut Prefetcher,
    ) {
        in_groups!(m, queries.len() / ROW, keys, |first| self.latent_group(m, queries, first, scores, ahead));
    }

    /// Writes the scales of the `keys` and of their values, as far as whole blocks go. Those of other
    /// values become zeros, since they may be NaN.
    #[inline(always)]
    pub(super) fn read_scales<S: Simd>(
        &self,
        s: S,
        keys: Range<usize>,
        to: &mut [[f32; KEY_TILE]; 2],
        ahead: &mut Prefetcher,
    ) {
        let factor = s.splat(self.layout.format.scale_factor());
        for block in keys.start / BLOCK_TOKENS..keys.end.div_ceil(BLOCK_TOKENS) {
            if block % 2 == 0 {
                ahead.fetch_early();
            }
            for (from, to) in self.layout.scales(self.pages[block]).iter().zip(&mut *to) {
                for (from, to) in from.chunks_exact(S::LANES).zip(to[block * BLOCK_TOKENS..].chunks_exact_mut(S::LANES))
                {
                    // SAFETY: the chunk has a vector's values.
                    s.write(to, s.mul(unsafe { s.load_bf16(from.as_ptr()) }, factor));
                }
            }
        }
        for unseen in
            [keys.start / BLOCK_TOKENS * BLOCK_TOKENS..keys.start, keys.end..keys.end.next_multiple_of(BLOCK_TOKENS)]
        {
            if !unseen.is_empty() {
                to[1][unseen].fill(0.0);
            }
        }
    }

    /// Adds the values of `keys`, which start a block, each times a row's weight for it, to that row of `sums`.
    pub(super) fn add_values<S: Bytes>(
        &self,
        s: S,
        weights: &[f32],
        keys: Range<usize>,
        sums: &mut [f32],
        ahead: &mut Prefetcher,
    ) {
        with_multiplier!(s, self.layout, |m| self.add_values_by(m, weights, keys, sums, ahead));
    }

    fn add_values_by<M: Multiplier>(
        &self,
        m: M,
        weights: &[f32],
        keys: Range<usize>,
        sums: &mut [f32],
        ahead: &mut Prefetcher,
    ) {
        let vectors = 0..self.layout.heads.value_dim.div_ceil(M::S::LANES);
        // Many rows take long enough over a value to fetch it again for each column.
        let at_once = if ahead.is_hurried() { KEYS_AT_ONCE } else { KEY_TILE };
        for keys in keys.clone().step_by(at_once).map(|start| start..keys.end.min(start + at_once)) {
            in_groups!(m, sums.len() / ROW, vectors, |first| self
                .add_values_group(m, weights, &keys, first, sums, ahead));
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn score_group<M: Multiplier, const ROWS: usize, const VECTORS: usize>(
        &self,
        m: M,
        queries: &[f32],
        first: usize,
        scores: &mut [f32],
        ahead: &mut Prefetcher,
    ) {
        let s = m.simd();
        let (queries, keys_end) = (&queries[..ROWS * ROW], self.layout.values_start());
        let mut columns = [std::ptr::null(); VECTORS];
        for vector in 0..VECTORS {
            let key = (first + vector) * M::S::LANES;
            columns[vector] = self.pages[key / BLOCK_TOKENS][..keys_end][key % BLOCK_TOKENS * M::LANE_BYTES..].as_ptr();
        }
        ahead.keep_up();
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for index in 0..self.layout.heads.head_dim.div_ceil(M::DEPTH) {
            ahead.fetch(VECTORS * M::S::LANES * M::LANE_BYTES);
            let mut at = columns;
            for column in &mut at {
                *column = column.wrapping_add(index * BLOCK_TOKENS * M::LANE_BYTES);
            }
            // SAFETY: each column has so many runs of `BLOCK_TOKENS` lanes, which are whole vectors, and `queries` has
            // `ROWS` rows, each as long as the widest head.
            unsafe { accumulate(m, &mut sums, queries.as_ptr().add(index), at) };
        }
        store(s, &sums, &mut scores[first * M::S::LANES..]);
    }

    /// The lanes run along a latent, so each sum ends with an addition across them. That is little beside so long a
    /// dot product, and far less than transposing the latents would take.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn latent_group<M: Multiplier, const ROWS: usize, const KEYS: usize>(
        &self,
        m: M,
        queries: &[f32],
        first: usize,
        scores: &mut [f32],
        ahead: &mut Prefetcher,
    ) {
        let s = m.simd();
        let (queries, stride) = (&queries[..ROWS * ROW], self.layout.value_stride());
        let mut latents = [std::ptr::null(); KEYS];
        for index in 0..KEYS {
            let key = first + index;
            latents[index] = self.pages[key / BLOCK_TOKENS][key % BLOCK_TOKENS * stride..][..stride].as_ptr();
        }
        ahead.keep_up();
        let mut sums = [[s.splat(0.0); KEYS]; ROWS];
        let has_scales = M::LANE_BYTES == 1;
        let (size, own) = (self.layout.heads.head_dim, self.layout.heads.key_scale_start());
        for at in (0..if has_scales { own } else { size }).step_by(M::S::LANES) {
            ahead.fetch(KEYS * M::S::LANES * M::LANE_BYTES);
            // SAFETY: `stride` holds `head_dim` rounded up to whole vectors, and `queries` has `ROWS` rows, each as long
            // as the widest head.
            unsafe { add_products(m, &mut sums, queries.as_ptr(), latents, at) };
        }
        if has_scales {
            // The sums so far have the value's scale, and all will be multiplied by the key's.
            for index in 0..KEYS {
                let key = first + index;
                let scales = self.layout.scales(self.pages[key / BLOCK_TOKENS]);
                let widen = |which: usize| f32::from_bits(u32::from(scales[which][key % BLOCK_TOKENS].to_bits()) << 16);
                let ratio = s.splat(widen(1) / widen(0));
                for row in 0..ROWS {
                    sums[row][index] = s.mul(sums[row][index], ratio);
                }
            }
            for at in (own..size).step_by(M::S::LANES) {
                // SAFETY: as above, since `own` is whole vectors if it is below `size`.
                unsafe { add_products(m, &mut sums, queries.as_ptr(), latents, at) };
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
    fn add_values_group<M: Multiplier, const ROWS: usize, const VECTORS: usize>(
        &self,
        m: M,
        weights: &[f32],
        keys: &Range<usize>,
        first: usize,
        stored: &mut [f32],
        ahead: &mut Prefetcher,
    ) {
        let s = m.simd();
        let (weights, stride) = (&weights[..ROWS * ROW], self.layout.value_stride() * M::DEPTH);
        assert!(keys.end <= KEY_TILE && (first + VECTORS) * M::S::LANES * M::LANE_BYTES <= stride);
        ahead.keep_up();
        let stored = &mut stored[first * M::S::LANES..];
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector] = s.read(&stored[row * ROW + vector * M::S::LANES..]);
            }
        }
        for start in keys.clone().step_by(BLOCK_TOKENS) {
            let values =
                self.pages[start / BLOCK_TOKENS][self.layout.values_start()..self.layout.scales_start()].as_ptr();
            for offset in 0..BLOCK_TOKENS.min(keys.end - start).div_ceil(M::DEPTH) {
                ahead.fetch(VECTORS * M::S::LANES * M::LANE_BYTES);
                let mut at = [values; VECTORS];
                for vector in 0..VECTORS {
                    at[vector] = values.wrapping_add(offset * stride + (first + vector) * M::S::LANES * M::LANE_BYTES);
                }
                // SAFETY: a page has a `stride` for every `DEPTH` values, which holds these vectors, and each of the
                // `ROWS` rows of `weights` holds a key tile (both asserted above).
                unsafe { accumulate(m, &mut sums, weights.as_ptr().add(start / M::DEPTH + offset), at) };
            }
        }
        store(s, &sums, stored);
    }
}

/// Adds to each row's sums the products of its vector from `at` on with that of each latent.
///
/// # Safety
/// `queries` has `ROWS` rows, [`ROW`] apart. They and the `latents` are readable for `LANES` values from `at` on.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
unsafe fn add_products<M: Multiplier, const ROWS: usize, const KEYS: usize>(
    m: M,
    sums: &mut [[Vector<M>; KEYS]; ROWS],
    queries: *const f32,
    latents: [*const u8; KEYS],
    at: usize,
) {
    let s = m.simd();
    let mut loaded = [s.splat(0.0); KEYS];
    for key in 0..KEYS {
        // SAFETY: the caller's promise.
        loaded[key] = unsafe { m.load(latents[key].add(at * M::LANE_BYTES)) };
    }
    for row in 0..ROWS {
        // SAFETY: the caller's promise.
        let query = s.in_order(unsafe { s.load(queries.add(row * ROW + at)) });
        for key in 0..KEYS {
            sums[row][key] = m.multiply_add(query, loaded[key], sums[row][key]);
        }
    }
}

/// Adds to each row's sums its factor times each vector.
///
/// # Safety
/// `factors` has `ROWS` values, [`ROW`] apart, and each of `vectors` is readable for `LANES` values.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
unsafe fn accumulate<M: Multiplier, const ROWS: usize, const VECTORS: usize>(
    m: M,
    sums: &mut [[Vector<M>; VECTORS]; ROWS],
    factors: *const f32,
    vectors: [*const u8; VECTORS],
) {
    let s = m.simd();
    // SAFETY: the caller's promise.
    unsafe {
        // The smaller set of operands stays in registers, while the others are loaded one at a time.
        if ROWS < VECTORS {
            let mut splats = [s.splat(0.0); ROWS];
            for row in 0..ROWS {
                splats[row] = s.splat(*factors.add(row * ROW));
            }
            for vector in 0..VECTORS {
                let loaded = m.load(vectors[vector]);
                for row in 0..ROWS {
                    sums[row][vector] = s.in_order(m.multiply_add(splats[row], loaded, sums[row][vector]));
                }
            }
        } else {
            let mut loaded = [s.splat(0.0); VECTORS];
            for vector in 0..VECTORS {
                loaded[vector] = m.load(vectors[vector]);
            }
            for row in 0..ROWS {
                let factor = s.splat(*factors.add(row * ROW));
                for vector in 0..VECTORS {
                    sums[row][vector] = m.multiply_add(factor, loaded[vector], sums[row][vector]);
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
