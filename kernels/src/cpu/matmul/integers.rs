//! The microkernel for int8 and int4 panels (W8A8 and W4A8). The activations are quantized to int8, each row by itself.

#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use half::bf16;

use super::tile::{Microkernel, Sums, Tile};
use crate::Bits;
use crate::cpu::matrix::integers::{group_vectors, offset, scale_vectors, vectors};
use crate::cpu::memory::{CACHE_LINE, Scratch};
use crate::cpu::quantize::{self, Activations, GROUP, GROUPS_LEN, PARTS, QUADS};
use crate::cpu::simd::{Dots, Simd, Vector, prefetch_near};

/// A slice of a packed row is these vectors in order: scales, initial sums and quads. Each lane holds one group.
const SCALES: usize = 0;
const STARTS: usize = 1;
const FIRST_QUAD: usize = STARTS + PARTS;

/// A group's products add up exactly, and the groups' sums in their order. With `NIBBLES`, weights have four bits.
#[derive(Clone, Copy)]
pub(crate) struct Integers<'m, D, const NIBBLES: bool> {
    d: D,
    factors: &'m [f32],
    /// How many parts of a group one integer sum covers. Widened weights keep the number that they had.
    parts_a_sum: usize,
}

impl<'m, D: Dots, const NIBBLES: bool> Integers<'m, D, NIBBLES> {
    const BITS: Bits = if NIBBLES { Bits::Four } else { Bits::Eight };

    pub(crate) fn new(d: D, factors: &'m [f32]) -> Self {
        Self { d, factors, parts_a_sum: if quantize::sums_parts::<D>(Self::BITS) { 1 } else { PARTS } }
    }

    /// Calls `take` with the number of each of a row's slices, and its groups.
    #[inline(always)]
    pub(super) fn quantize(self, row: &[f32], scratch: &mut Scratch, take: impl Fn(usize, Activations<D::S>)) {
        let (s, lanes) = (self.d.simd(), D::S::LANES);
        let (groups, spare) = scratch.take(GROUPS_LEN + quantize::smoothed_len(row.len())).split_at_mut(GROUPS_LEN);
        let (groups, smoothed) = (quantize::groups_in::<D::S>(groups), quantize::smooth(row, self.factors, spare));
        for slice in 0..row.len().div_ceil(GROUP * lanes) {
            quantize::gather(s, smoothed, slice * lanes, groups);
            take(slice, quantize::activations(self.d, Self::BITS, offset::<D>(Self::BITS), groups));
        }
    }

    /// # Safety
    /// `group` is readable up to the vector that has this quad.
    #[inline(always)]
    unsafe fn quad(self, group: *const f32, quad: usize) -> Vector<D> {
        let s = self.d.simd();
        // SAFETY: the caller's promise.
        let stored = unsafe { s.load(group.add(if NIBBLES { quad / 2 } else { quad } * D::S::LANES)) };
        if NIBBLES { s.and(s.shift_right(stored, 4 * (quad as u32 % 2)), s.bits(0x0f0f_0f0f)) } else { stored }
    }
}

impl<'m, D: Dots, const NIBBLES: bool> Microkernel for Integers<'m, D, NIBBLES> {
    type S = D::S;
    type Wide = Integers<'m, D, false>;
    const SLICE: usize = D::S::LANES;
    const ROW_WORDS: usize = (FIRST_QUAD + QUADS) * D::S::LANES;
    const PACKING: usize = 4;
    const TILES_WORTH_WIDENING: usize = if NIBBLES { 3 } else { usize::MAX };

    #[inline(always)]
    fn simd(self) -> D::S {
        self.d.simd()
    }

    fn wide(self) -> Self::Wide {
        Integers { d: self.d, factors: self.factors, parts_a_sum: self.parts_a_sum }
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        self.d.enter(work)
    }

    #[inline(always)]
    fn words(steps: usize) -> usize {
        vectors(Self::BITS, steps) * D::S::LANES
    }

    fn prefetches(lines: usize) -> usize {
        lines.next_multiple_of(PARTS)
    }

    #[inline(always)]
    fn pack<'a>(self, row: &[f32], scratch: &mut Scratch, place: impl Fn(usize) -> &'a mut [f32]) {
        let (s, lanes) = (self.d.simd(), D::S::LANES);
        self.quantize(
            row,
            scratch,
            #[inline(always)]
            |slice, Activations { quads, scale, starts }| {
                let to = &mut place(slice)[..Self::ROW_WORDS];
                s.write(&mut to[SCALES * lanes..], scale);
                for part in 0..PARTS {
                    s.write(&mut to[(STARTS + part) * lanes..], starts[part]);
                }
                for quad in 0..QUADS {
                    s.write(&mut to[(FIRST_QUAD + quad) * lanes..], quads[quad]);
                }
            },
        );
    }

    #[inline(always)]
    fn widen(self, from: &[f32], steps: usize, to: &mut [f32]) {
        let (s, lanes) = (self.d.simd(), D::S::LANES);
        let (scales, from) = from.split_at(scale_vectors(steps) * lanes);
        let (wide_scales, to) = to.split_at_mut(scales.len());
        wide_scales.copy_from_slice(scales);
        for (from, to) in from.chunks_exact(group_vectors(Self::BITS) * lanes).zip(to.chunks_exact_mut(QUADS * lanes)) {
            for quad in 0..QUADS {
                // SAFETY: `from` was cut to hold a group.
                s.write(&mut to[quad * lanes..], unsafe { self.quad(from.as_ptr(), quad) });
            }
        }
    }

    #[inline(always)]
    unsafe fn sum<const ROWS: usize, const PANELS: usize>(self, tile: &Tile, sums: &mut Sums<D::S, ROWS, PANELS>) {
        let (d, s, lanes) = (self.d, self.d.simd(), D::S::LANES);
        let Tile { steps, mut activations, weights, weights_stride, mut ahead, .. } = *tile;
        let (mut scales, mut weights) = (weights.cast::<bf16>(), weights.wrapping_add(scale_vectors(steps) * lanes));
        let mut next_rows = activations.wrapping_add(ROWS * Self::ROW_WORDS).cast::<u8>();
        let (end, parts) =
            (activations.wrapping_add(steps), if D::SUMS_HALVES && !NIBBLES { self.parts_a_sum } else { PARTS });
        // The registers are needed for the integer sums. Without `black_box`, the compiler would spill some of those.
        let sums = std::hint::black_box(sums);
        // SAFETY: every offset stays within the rows, streams and steps that the caller vouches for.
        unsafe {
            let mut part = 0;
            while activations != end {
                let mut int_sums = [[s.splat(0.0); PANELS]; ROWS];
                for row in 0..ROWS {
                    int_sums[row] =
                        [s.splat(*activations.add(row * Self::ROW_WORDS + (STARTS + part) * lanes)); PANELS];
                }
                let mut quads = activations.add((FIRST_QUAD + part * QUADS / PARTS) * lanes);
                for _ in 0..parts {
                    for _ in 0..ahead.count / PARTS {
                        ahead.next::<PANELS>();
                    }
                    if ROWS + 1 >= D::S::TILE_ROWS {
                        let bytes = ROWS * Self::ROW_WORDS * size_of::<f32>() / (Self::SLICE * PARTS);
                        for line in 0..bytes.div_ceil(CACHE_LINE) {
                            prefetch_near(next_rows.wrapping_add(line * CACHE_LINE));
                        }
                        next_rows = next_rows.wrapping_add(bytes);
                    }
                    // The loop is too long for the compiler to unroll by itself.
                    macro_rules! for_quads {
                        ($($quad:literal)*) => {$(
                            let mut stored = [s.splat(0.0); PANELS];
                            for panel in 0..PANELS {
                                stored[panel] = self.quad(weights.add(panel * weights_stride), $quad);
                            }
                            for row in 0..ROWS {
                                let four = s.splat(*quads.add(row * Self::ROW_WORDS + $quad * lanes));
                                for panel in 0..PANELS {
                                    int_sums[row][panel] = d.dot(int_sums[row][panel], stored[panel], four);
                                }
                            }
                        )*};
                    }
                    for_quads!(0 1 2 3 4 5 6 7);
                    quads = quads.wrapping_add(QUADS / PARTS * lanes);
                    weights = weights.add(group_vectors(Self::BITS) / PARTS * lanes);
                }
                let mut own_scales = [s.splat(0.0); PANELS];
                for panel in 0..PANELS {
                    own_scales[panel] = s.load_bf16(scales.add(2 * panel * weights_stride));
                }
                for row in 0..ROWS {
                    let scale = s.splat(*activations.add(row * Self::ROW_WORDS + SCALES * lanes));
                    for panel in 0..PANELS {
                        let total = s.mul(d.total(int_sums[row][panel]), own_scales[panel]);
                        sums[row][panel] = s.fma(total, scale, sums[row][panel]);
                    }
                }
                part += parts;
                if part == PARTS {
                    (part, activations, scales) = (0, activations.add(1), scales.add(lanes));
                }
            }
        }
    }
}
