//! The innermost loop of the matmul: a few rows times a few panels, summed in registers.

use crate::cpu::matrix::Weight;
use crate::cpu::simd::{Simd, prefetch_far, prefetch_near, vectorized};

/// Panels in a tile of one or two rows, which needs more of them to keep the multipliers and the memory busy.
const WIDE: usize = 4;

/// Panels in a tile, for a product of `rows` rows. Each is read as a stream of its own.
pub(super) fn streams_for<S: Simd>(rows: usize) -> usize {
    if rows <= 2 { WIDE } else { S::TILE_VECTORS }
}

#[derive(Clone, Copy)]
pub(super) struct Tile<W> {
    pub(super) rows: usize,
    pub(super) streams: usize,
    /// Pairs of inputs, at most half a slice.
    pub(super) pairs: usize,
    /// `rows` rows, a slice apart.
    pub(super) activations: *const f32,
    pub(super) weights: *const W,
    /// Values between the streams' weights.
    pub(super) weights_stride: usize,
    /// `rows` rows of `streams` vectors.
    pub(super) sums: *mut f32,
    /// Whether the sums hold those of earlier slices.
    pub(super) resume: bool,
    pub(super) ahead: Prefetch,
}

/// Weights to ask memory for while the tile computes: for each pair, a line of each stream.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    pub(super) start: *const u8,
    pub(super) stream_bytes: usize,
    pub(super) step_bytes: usize,
}

impl<W: Weight> Tile<W> {
    pub(super) fn with_weights<T>(self, weights: *const T, weights_stride: usize) -> Tile<T> {
        let Self { rows, streams, pairs, activations, sums, resume, ahead, .. } = self;
        Tile { rows, streams, pairs, activations, weights, weights_stride, sums, resume, ahead }
    }

    /// # Safety
    /// The pointers are valid for what their fields describe, and nothing else uses the sums meanwhile.
    pub(super) unsafe fn multiply<S: Simd>(&self, s: S) {
        // SAFETY: the constant equals the field that the caller vouches for.
        unsafe {
            match self.streams {
                1 => self.multiply_streams::<S, 1>(s),
                2 => self.multiply_streams::<S, 2>(s),
                3 => self.multiply_streams::<S, 3>(s),
                WIDE => self.multiply_streams::<S, WIDE>(s),
                streams => unreachable!("no tile has {streams} streams"),
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_streams<S: Simd, const PANELS: usize>(&self, s: S) {
        macro_rules! for_rows {
            ($($rows:literal)*) => {
                match self.rows {
                    $($rows if const { $rows <= 2 || $rows <= S::TILE_ROWS && PANELS <= S::TILE_VECTORS } => vectorized!(s, self.sum::<S, $rows, PANELS>(s)),)*
                    rows => unreachable!("no tile has {rows} rows"),
                }
            };
        }
        // SAFETY: the constant equals the field that `multiply`'s caller vouches for.
        unsafe { for_rows!(1 2 3 4 5 6 7 8) }
    }

    /// Every sum is one chain of multiply-adds in the order of the inputs, whatever the tile's shape. That is what
    /// makes a row's result independent of its batch.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn sum<S: Simd, const ROWS: usize, const PANELS: usize>(&self, s: S) {
        let Self { pairs, activations, weights, weights_stride, sums: stored, ahead, .. } = *self;
        let mut sums = [[s.splat(0.0); PANELS]; ROWS];
        // SAFETY: every offset stays within the rows, streams and pairs that `multiply`'s caller vouches for.
        unsafe {
            if self.resume {
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        sums[row][panel] = s.load(stored.add((row * PANELS + panel) * S::LANES));
                    }
                }
            }
            for pair in 0..pairs {
                for panel in 0..PANELS {
                    prefetch_far(ahead.start.wrapping_add(panel * ahead.stream_bytes + pair * ahead.step_bytes));
                }
                if ROWS == S::TILE_ROWS {
                    prefetch_near(activations.wrapping_add(ROWS * S::SLICE + pair * 2 * ROWS).cast());
                }
                for which in 0..2 {
                    let mut vectors = [s.splat(0.0); PANELS];
                    for panel in 0..PANELS {
                        vectors[panel] = W::load(s, weights.add(panel * weights_stride + pair * 2 * S::LANES), which);
                    }
                    for row in 0..ROWS {
                        let activation = s.splat(*activations.add(row * S::SLICE + 2 * pair + which));
                        for panel in 0..PANELS {
                            sums[row][panel] = s.fma(activation, vectors[panel], sums[row][panel]);
                        }
                    }
                }
            }
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    s.store(stored.add((row * PANELS + panel) * S::LANES), sums[row][panel]);
                }
            }
        }
    }
}
