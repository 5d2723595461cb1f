//! The float32 microkernel for [Winograd](crate::cpu::matrix::winograd) panels.

#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use super::tile::{Microkernel, Sums, Tile};
use crate::cpu::matrix::winograd::{BLOCK, HEADER, SLICE, STEP, normalize, vectors};
use crate::cpu::memory::Scratch;
use crate::cpu::simd::{MAX_LANES, Simd, prefetch_near};

/// Each slice's sum is one chain in the order of its steps, and the slices' sums add up in their order.
#[derive(Clone, Copy)]
pub(crate) struct Winograd<S>(pub(crate) S);

impl<S: Simd> Microkernel for Winograd<S> {
    type S = S;
    type Wide = Self;
    const SLICE: usize = SLICE;
    /// The values, then a cache line for the header.
    const ROW_WORDS: usize = STEP * SLICE + MAX_LANES;
    const PACKING: usize = 2;
    const FEWEST_STREAMS: usize = 2;
    const TILES_WORTH_WIDENING: usize = usize::MAX;
    /// Two weights of each panel stay in registers, and the factors need some too.
    const TILE_ROWS: usize = 6;
    const STARTS_AFRESH: bool = true;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    fn wide(self) -> Self {
        self
    }

    #[inline(always)]
    fn words(steps: usize) -> usize {
        vectors(steps) * MAX_LANES
    }

    #[inline(always)]
    fn prefetches(lines: usize) -> usize {
        lines
    }

    #[inline(always)]
    fn pack<'a>(self, row: &[f32], _: &mut Scratch, place: impl Fn(usize) -> &'a mut [f32]) {
        for (slice, values) in row.chunks(STEP * SLICE).enumerate() {
            let (normalized, header) = place(slice).split_at_mut(STEP * SLICE);
            header[..HEADER].copy_from_slice(&normalize(self.0, values, normalized));
        }
    }

    #[inline(always)]
    unsafe fn sum<const ROWS: usize, const PANELS: usize>(self, tile: &Tile, sums: &mut Sums<S, ROWS, PANELS>) {
        let (s, Tile { steps, activations, weights, weights_stride, mut ahead, .. }) = (self.0, *tile);
        // SAFETY: every offset stays within the rows, streams and steps that the caller vouches for.
        unsafe {
            let of_row = |row: usize, which: usize| *activations.add(row * Self::ROW_WORDS + STEP * SLICE + which);
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    sums[row][panel] =
                        s.add(s.splat(of_row(row, 1)), s.load(weights.add(panel * weights_stride + MAX_LANES)));
                }
            }
            let (mut stored, mut next) =
                (weights.add(HEADER * MAX_LANES), activations.wrapping_add(ROWS * Self::ROW_WORDS));
            for block in 0..steps / MAX_LANES {
                for step in 0..MAX_LANES {
                    // A matmul of many rows needs only one prefetch here, so the loop is skipped.
                    ahead.next::<PANELS>();
                    if ahead.count > 1 {
                        (1..ahead.count).for_each(|_| ahead.next::<PANELS>());
                    }
                    for line in 0..3 {
                        prefetch_near(next.wrapping_add(line * MAX_LANES).cast());
                    }
                    next = next.wrapping_add((ROWS * Self::ROW_WORDS).div_ceil(SLICE));
                    let inputs = activations.add(block * BLOCK + step);
                    self.add_pair::<ROWS, PANELS, 0, MAX_LANES>(inputs, stored, weights_stride, sums);
                    self.add_pair::<ROWS, PANELS, { 2 * MAX_LANES }, { 3 * MAX_LANES }>(
                        inputs,
                        stored,
                        weights_stride,
                        sums,
                    );
                    self.add_pair::<ROWS, PANELS, { 4 * MAX_LANES }, { 5 * MAX_LANES }>(
                        inputs,
                        stored,
                        weights_stride,
                        sums,
                    );
                    stored = stored.add(STEP * MAX_LANES);
                }
            }
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    let scale = s.mul(s.splat(of_row(row, 0)), s.load(weights.add(panel * weights_stride)));
                    sums[row][panel] = s.mul(sums[row][panel], scale);
                }
            }
        }
    }
}

impl<S: Simd> Winograd<S> {
    /// Adds the pair that lies `FIRST` and `SECOND` words into a step.
    ///
    /// # Safety
    /// `inputs` and `stored` are where a step starts, in the first of `ROWS` rows and of `PANELS` streams.
    #[inline(always)]
    unsafe fn add_pair<const ROWS: usize, const PANELS: usize, const FIRST: usize, const SECOND: usize>(
        self,
        inputs: *const f32,
        stored: *const f32,
        stride: usize,
        sums: &mut Sums<S, ROWS, PANELS>,
    ) {
        let (s, is_plain) = (self.0, FIRST == 2 * MAX_LANES);
        let mut weights = [[s.splat(0.0); 2]; PANELS];
        // SAFETY: the caller's promise.
        unsafe {
            for panel in 0..PANELS {
                weights[panel] =
                    [s.load(stored.add(panel * stride + FIRST)), s.load(stored.add(panel * stride + SECOND))];
            }
            for row in 0..ROWS {
                let inputs = inputs.add(row * Self::ROW_WORDS);
                let (a, b) = (s.load_splat::<FIRST>(inputs), s.load_splat::<SECOND>(inputs));
                for panel in 0..PANELS {
                    let ([v, w], sum) = (weights[panel], sums[row][panel]);
                    sums[row][panel] = match is_plain {
                        true => s.fma_in_place(b, w, s.fma_in_place(a, v, sum)),
                        false => s.fma_in_place(s.add(a, w), s.add(b, v), sum),
                    };
                }
            }
        }
    }
}
