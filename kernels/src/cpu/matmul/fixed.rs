//! The int16 microkernel for fixed-point panels. The activations are quantized to 16 bits too, each row by itself.

#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use super::tile::{Microkernel, Sums, Tile};
use crate::cpu::matrix::compact;
use crate::cpu::matrix::fixed::{SLICE, quantize_activations, vectors};
use crate::cpu::memory::Scratch;
use crate::cpu::simd::{MAX_LANES, PairDots, Simd, prefetch_near};

/// A slice's products add up exactly, and the slices' sums in their order. With `COMPACT`, weights have 12 bits.
#[derive(Clone, Copy)]
pub(crate) struct Fixed<D, const COMPACT: bool>(pub(crate) D);

impl<D: PairDots, const COMPACT: bool> Microkernel for Fixed<D, COMPACT> {
    type S = D::S;
    type Wide = Fixed<D, false>;
    const SLICE: usize = SLICE;
    /// The pairs, then a cache line for the scale.
    const ROW_WORDS: usize = SLICE + MAX_LANES;
    const PACKING: usize = 2;
    const TILES_WORTH_WIDENING: usize = if COMPACT { 2 } else { usize::MAX };
    const WIDENS_AS_IT_SUMS: bool = COMPACT;

    #[inline(always)]
    fn simd(self) -> D::S {
        self.0.simd()
    }

    fn wide(self) -> Self::Wide {
        Fixed(self.0)
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.enter(work)
    }

    #[inline(always)]
    fn words(steps: usize) -> usize {
        D::S::LANES * if COMPACT { compact::vectors(steps) } else { vectors(steps) }
    }

    #[inline(always)]
    fn prefetches(_: usize) -> usize {
        1
    }

    #[inline(always)]
    fn pack<'a>(self, row: &[f32], _: &mut Scratch, place: impl Fn(usize) -> &'a mut [f32]) {
        for (slice, values) in row.chunks(2 * SLICE).enumerate() {
            let to = place(slice);
            to[SLICE] = quantize_activations(self.simd(), values, &mut to[..SLICE]);
        }
    }

    #[inline(always)]
    unsafe fn sum<const ROWS: usize, const PANELS: usize>(self, tile: &Tile, sums: &mut Sums<D::S, ROWS, PANELS>) {
        let (d, s, lanes) = (self.0, self.simd(), D::S::LANES);
        let Tile { steps, activations, weights, weights_stride, widened, mut ahead, .. } = *tile;
        let widens = COMPACT && ROWS >= 3;
        // A lone tile stores to the same few lines again and again, which is quicker than a branch.
        let widened_step = if tile.widens { 4 } else { 0 };
        // The registers are needed for the integer sums. Without `black_box`, the compiler would spill some of those.
        let (sums, mut int_sums) = (std::hint::black_box(sums), [[s.splat(0.0); PANELS]; ROWS]);
        // SAFETY: every offset stays within the rows, streams and steps that the caller vouches for.
        unsafe {
            for panel in 0..if widens { PANELS } else { 0 } {
                s.store(widened.add(panel * vectors(SLICE) * lanes), s.load(weights.add(panel * weights_stride)));
            }
            // The pairs come in whole vectors, so none is left over.
            let (unrolled, held) = if COMPACT { (4, 3) } else { (2, 2) };
            for turn in 0..steps / unrolled {
                for pair in 0..unrolled {
                    // Two narrow vectors are one cache line.
                    if lanes == MAX_LANES || pair % 2 == 0 { ahead.next::<PANELS>() } else { ahead.next::<0>() }
                }
                if ROWS + 1 >= D::S::TILE_ROWS {
                    let share = (2 * ROWS * Self::ROW_WORDS).div_ceil(SLICE);
                    for two in 0..unrolled / 2 {
                        let next = ROWS * Self::ROW_WORDS + (turn * unrolled / 2 + two) * share;
                        prefetch_near(activations.wrapping_add(next).cast());
                    }
                }
                // The largest tiles are too long for the compiler to unroll by itself.
                macro_rules! for_pairs {
                    ($($which:literal)*) => {$(
                        let mut stored = [s.splat(0.0); PANELS];
                        for panel in 0..PANELS {
                            let first = weights.add(panel * weights_stride + (1 + turn * held) * lanes);
                            stored[panel] = match COMPACT {
                                true => compact::load_pair(d, first, $which),
                                false => s.load(first.add($which * lanes)),
                            };
                            if widens {
                                let vector = panel * vectors(SLICE) + 1 + turn * widened_step + $which;
                                s.store(widened.add(vector * lanes), stored[panel]);
                            }
                        }
                        for row in 0..ROWS {
                            let activation = s.splat(*activations.add(row * Self::ROW_WORDS + turn * unrolled + $which));
                            for panel in 0..PANELS {
                                int_sums[row][panel] = d.dot_pairs(int_sums[row][panel], stored[panel], activation);
                            }
                        }
                    )*};
                }
                for_pairs!(0 1);
                if COMPACT {
                    for_pairs!(2 3);
                }
            }
            for row in 0..ROWS {
                let scale = s.splat(*activations.add(row * Self::ROW_WORDS + SLICE));
                for panel in 0..PANELS {
                    let total = s.mul(s.to_floats(int_sums[row][panel]), s.load(weights.add(panel * weights_stride)));
                    sums[row][panel] = s.fma(total, scale, sums[row][panel]);
                }
            }
        }
    }
}
