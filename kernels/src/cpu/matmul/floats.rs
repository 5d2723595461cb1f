//! The microkernel for panels of float32, bfloat16 or float16 weights.

#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::marker::PhantomData;

use super::tile::{Microkernel, Sums, Tile};
use crate::cpu::matrix::floats::Weight;
use crate::cpu::memory::{CACHE_LINE, Scratch};
use crate::cpu::simd::{Simd, prefetch_near};

/// Every sum is one chain of float32 multiply-adds, in the order of the inputs.
#[derive(Clone, Copy)]
pub(crate) struct Floats<S, W>(S, PhantomData<W>);

impl<S, W> Floats<S, W> {
    pub(crate) fn new(s: S) -> Self {
        Self(s, PhantomData)
    }
}

impl<S: Simd, W: Weight> Microkernel for Floats<S, W> {
    type S = S;
    type Wide = Floats<S, f32>;
    const SLICE: usize = S::SLICE / 2;
    const ROW_WORDS: usize = S::SLICE;
    const PACKING: usize = 1;
    const FEWEST_STREAMS: usize = 2;
    const TILES_WORTH_WIDENING: usize = if size_of::<W>() < size_of::<f32>() { 8 } else { usize::MAX };

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    fn wide(self) -> Self::Wide {
        Floats::new(self.0)
    }

    #[inline(always)]
    fn words(steps: usize) -> usize {
        steps * S::LANES * size_of::<W>() / 2
    }

    /// This is a constant, so that a tile's loop has no inner loop.
    #[inline(always)]
    fn prefetches(_: usize) -> usize {
        (2 * S::LANES * size_of::<W>()).div_ceil(CACHE_LINE)
    }

    #[inline(always)]
    fn pack<'a>(self, row: &[f32], _: &mut Scratch, place: impl Fn(usize) -> &'a mut [f32]) {
        for (slice, from) in row.chunks(S::SLICE).enumerate() {
            let to = place(slice);
            self.0.copy(from, &mut to[..from.len()]);
            to[from.len()..from.len().next_multiple_of(2)].fill(0.0);
        }
    }

    #[inline(always)]
    fn widen(self, from: &[f32], _: usize, to: &mut [f32]) {
        for (pair, to) in from.chunks_exact(Self::words(1)).zip(to.chunks_exact_mut(2 * S::LANES)) {
            for which in 0..2 {
                // SAFETY: `pair` holds `2 * LANES` weights.
                self.0.write(&mut to[which * S::LANES..], unsafe { W::load(self.0, pair.as_ptr().cast(), which) });
            }
        }
    }

    #[inline(always)]
    unsafe fn sum<const ROWS: usize, const PANELS: usize>(self, tile: &Tile, sums: &mut Sums<S, ROWS, PANELS>) {
        let (s, Tile { steps, activations, weights, weights_stride, mut ahead, .. }) = (self.0, *tile);
        for pair in 0..steps {
            for _ in 0..Self::prefetches(0) {
                ahead.next::<PANELS>();
            }
            if ROWS == S::TILE_ROWS {
                prefetch_near(activations.wrapping_add(ROWS * S::SLICE + pair * 2 * ROWS).cast());
            }
            for which in 0..2 {
                let mut vectors = [s.splat(0.0); PANELS];
                for panel in 0..PANELS {
                    // SAFETY: the caller vouches for this step of this stream.
                    vectors[panel] =
                        unsafe { W::load(s, weights.add(panel * weights_stride + Self::words(pair)).cast(), which) };
                }
                for row in 0..ROWS {
                    // SAFETY: the caller vouches for this step of this row.
                    let activation = s.splat(unsafe { *activations.add(row * S::SLICE + 2 * pair + which) });
                    for panel in 0..PANELS {
                        sums[row][panel] = s.fma(activation, vectors[panel], sums[row][panel]);
                    }
                }
            }
        }
    }
}
