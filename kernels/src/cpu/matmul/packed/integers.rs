//! Multiplies integer codes, and a table's, by int8 activations. The products of a step, or of a grain, add up exactly.

#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use super::super::kernel::FOREIGN;
use super::activations::{FIRST_OUTLIER, GROUP_SUMS, OUTLIER_WORDS, OUTLIERS, SCALES, STARTS, WORDS};
use super::strip::{Prefetch, Strip, group_stride, has_few_registers, tile_heights, tile_width};
use crate::cpu::matrix::packed::codes::{Coding, QUADS, STEP, load_quad};
use crate::cpu::matrix::packed::layout::{GRAIN, GRAINS, SLICE};
use crate::cpu::matrix::packed::{Plane, Rounding, STREAMS};
use crate::cpu::simd::{Bytes, Dots, MAX_LANES, Simd, Vector, prefetch_near};

/// The most rows of the first tile, which unpacks the codes. With this many, it keeps the bytes for the tiles after it.
pub(super) const FIRST_ROWS: usize = 2;

/// The rows of any later tile. With 32 registers, its integer sums and its float sums all have one.
pub(super) const fn tile_rows<S: Simd>() -> usize {
    if has_few_registers::<S>() { 4 } else { 3 }
}

/// Unpacks codes to the bytes that a dot product takes.
trait Quads: Copy {
    const BITS: usize;

    /// # Safety
    /// `step` is readable for `BITS` vectors, and `quad` is below [`QUADS`].
    unsafe fn load<S: Bytes>(self, s: S, step: *const f32, quad: usize) -> S::V;
}

#[derive(Clone, Copy)]
struct Plain<const BITS: usize>;

impl<const BITS: usize> Quads for Plain<BITS> {
    const BITS: usize = BITS;

    #[inline(always)]
    unsafe fn load<S: Bytes>(self, s: S, step: *const f32, quad: usize) -> S::V {
        // SAFETY: the caller's promise.
        unsafe { load_quad::<S, BITS>(s, step, quad) }
    }
}

impl Quads for [u8; 16] {
    const BITS: usize = 4;

    #[inline(always)]
    unsafe fn load<S: Bytes>(self, s: S, step: *const f32, quad: usize) -> S::V {
        // SAFETY: the caller's promise.
        s.shuffle_bytes(&self, unsafe { load_quad::<S, 4>(s, step, quad) })
    }
}

/// Some rows times a slice of each stream.
#[derive(Clone, Copy)]
struct Tile {
    steps: usize,
    by_grain: bool,
    by_slice: bool,
    /// The number of groups whose offsets are added.
    offsets: usize,
    group_of: [u8; GRAINS],
    codes: *const f32,
    /// Words between the streams' codes.
    stride: usize,
    /// Room for a slice of each stream as bytes.
    unpacked: *mut f32,
    scales: *const f32,
    activations: *const f32,
    sums: *mut f32,
    sums_strides: [usize; 2],
    ahead: Prefetch,
}

/// Adds the strip's products to its sums.
pub(super) fn add<D: Dots<S: Bytes>>(d: D, rounding: Rounding, planes: &[Plane], mut strip: Strip) {
    if const { !D::S::MULTIPLIES_BYTES } {
        unreachable!("{FOREIGN}");
    }
    let (coding, rows, steps) = (strip.layout.coding, strip.rows, strip.slice.steps);
    let first_rows = if coding.bits() < 8 { rows.min(FIRST_ROWS) } else { 0 };
    let heights = tile_heights(rows - first_rows, tile_rows::<D::S>());
    let mut ahead = strip.prefetch(planes.len(), first_rows.min(1) + heights.len());
    for (index, plane) in planes.iter().enumerate() {
        strip.expand_scales(d.simd(), plane.factor, &mut ahead);
        let mut tile = Tile {
            steps,
            by_grain: rounding.by_grain,
            by_slice: rounding.by_slice,
            offsets: if index == 0 && strip.layout.has_offsets() { strip.slice.groups } else { 0 },
            group_of: strip.layout.grouping.group_of,
            codes: strip.panels[strip.slice.codes..].as_ptr(),
            stride: strip.stride,
            unpacked: strip.unpacked[..STREAMS * unpacked_stride::<D::S>()].as_mut_ptr(),
            scales: strip.scales.as_ptr(),
            activations: strip.activations.as_ptr(),
            sums: strip.sums.as_mut_ptr(),
            sums_strides: strip.sums_strides,
            ahead,
        };
        // SAFETY: the strip's slices were cut to hold its rows and streams, and the codes are read as they were packed.
        // Wherever tiles follow the first, it had `FIRST_ROWS` rows and so unpacked every step.
        unsafe {
            match coding {
                Coding::Unsigned(2) => tile.add_few::<D, _, false>(d, Plain::<2>, first_rows),
                Coding::Unsigned(3) => tile.add_few::<D, _, false>(d, Plain::<3>, first_rows),
                Coding::Unsigned(4) => tile.add_few::<D, _, false>(d, Plain::<4>, first_rows),
                Coding::Unsigned(5) => tile.add_few::<D, _, false>(d, Plain::<5>, first_rows),
                Coding::Unsigned(6) => tile.add_few::<D, _, false>(d, Plain::<6>, first_rows),
                Coding::Table(_) if const { D::SUMS_HALVES } && rounding.full => {
                    tile.add_few::<D, _, true>(d, plane.bytes, first_rows)
                }
                Coding::Table(_) => tile.add_few::<D, _, false>(d, plane.bytes, first_rows),
                _ => {}
            }
            if first_rows > 0 {
                (tile.codes, tile.stride) = (tile.unpacked, unpacked_stride::<D::S>());
            }
            for rows in heights.clone() {
                if const { D::SUMS_HALVES } && rounding.full {
                    tile.add_bytes::<D, true>(d, rows)
                } else {
                    tile.add_bytes::<D, false>(d, rows)
                }
            }
        }
        ahead = tile.ahead;
    }
}

/// Words between the streams' unpacked bytes.
const fn unpacked_stride<S: Simd>() -> usize {
    SLICE / 4 * S::LANES
}

impl Tile {
    /// # Safety
    /// As [`Tile::add`], for so many `rows`.
    unsafe fn add_few<D: Dots<S: Bytes>, Q: Quads, const SIGNED: bool>(&mut self, d: D, quads: Q, rows: usize) {
        // SAFETY: the constant equals the number that the caller vouches for.
        unsafe {
            match rows {
                1 => self.add::<D, Q, 1, SIGNED>(d, quads),
                FIRST_ROWS => self.add::<D, Q, FIRST_ROWS, SIGNED>(d, quads),
                rows => unreachable!("no tile has {rows} rows"),
            }
        }
    }

    /// # Safety
    /// As [`Tile::add`], for so many `rows`.
    unsafe fn add_bytes<D: Dots<S: Bytes>, const SIGNED: bool>(&mut self, d: D, rows: usize) {
        // SAFETY: the constant equals the number that the caller vouches for.
        unsafe {
            match rows {
                3 => self.add::<D, _, 3, SIGNED>(d, Plain::<8>),
                4 if const { tile_rows::<D::S>() == 4 } => self.add::<D, _, 4, SIGNED>(d, Plain::<8>),
                rows => self.add_few::<D, _, SIGNED>(d, Plain::<8>, rows),
            }
        }
    }

    /// Adds the products of `ROWS` rows to their sums, and moves on to the rows after them. `SIGNED` is for bytes of the
    /// full range, on an instruction set that would sum them in 16 bits.
    ///
    /// # Safety
    /// The pointers are valid for what their fields describe, and nothing else uses the sums meanwhile.
    unsafe fn add<D: Dots<S: Bytes>, Q: Quads, const ROWS: usize, const SIGNED: bool>(&mut self, d: D, quads: Q) {
        d.enter(
            #[inline(always)]
            || {
                let mut first = 0;
                while first < STREAMS {
                    // SAFETY: the caller's promise.
                    unsafe { self.add_streams::<D, Q, ROWS, SIGNED>(d, quads, first) };
                    first += tile_width::<D::S>(ROWS);
                }
            },
        );
        self.activations = self.activations.wrapping_add(ROWS * WORDS);
        self.sums = self.sums.wrapping_add(ROWS * self.sums_strides[0]);
    }

    /// # Safety
    /// As [`Tile::add`]. It takes a tile's width of streams from `first` on.
    #[inline(always)]
    unsafe fn add_streams<D: Dots<S: Bytes>, Q: Quads, const ROWS: usize, const SIGNED: bool>(
        &mut self,
        d: D,
        quads: Q,
        first: usize,
    ) {
        let (s, lanes, width) = (d.simd(), D::S::LANES, tile_width::<D::S>(ROWS));
        let Self { steps, by_grain, by_slice, stride, unpacked, activations, mut ahead, .. } = *self;
        let (codes, scales) = (self.codes.wrapping_add(first * stride), self.scales.wrapping_add(2 * first * lanes));
        let (zero, group_of) = (s.splat(0.0), &self.group_of);
        let scales_of =
            |grain: usize| scales.wrapping_add(usize::from(group_of[grain % GRAINS]) * group_stride::<D::S>());
        let mut sums = [[zero; STREAMS]; ROWS];
        if ROWS > 1 {
            for row in 0..ROWS {
                for stream in first..first + width {
                    prefetch_near(
                        self.sums.wrapping_add(row * self.sums_strides[0] + stream * self.sums_strides[1]).cast(),
                    );
                }
            }
        }
        // SAFETY: every offset stays within the rows, streams and steps that the caller vouches for. An outlier's column
        // is one of those steps'.
        unsafe {
            // Sixteen registers hold only the integer sums. Without `black_box`, the compiler would spill some of those.
            let sums =
                if has_few_registers::<D::S>() && ROWS > 1 { std::hint::black_box(&mut sums) } else { &mut sums };
            for step in 0..steps {
                let (codes, mut integers) = (codes.add(step * Q::BITS * lanes), [[zero; STREAMS]; ROWS]);
                let (mut grain, mut run) = (2 * step, if by_grain { 2 * step } else { step });
                macro_rules! start {
                    () => {
                        for row in 0..ROWS {
                            integers[row] = [s.splat(*activations.add(row * WORDS + STARTS + run)); STREAMS];
                        }
                    };
                }
                macro_rules! finish {
                    () => {
                        let mut own = [zero; STREAMS];
                        for stream in 0..width {
                            own[stream] = s.load(scales_of(grain).add(2 * stream * lanes));
                        }
                        if by_slice {
                            for row in 0..ROWS {
                                for stream in 0..width {
                                    sums[row][stream] = s.fma_in_place(
                                        total::<D, SIGNED>(d, integers[row][stream]),
                                        own[stream],
                                        sums[row][stream],
                                    );
                                }
                            }
                        } else {
                            for row in 0..ROWS {
                                let scale = s.splat(*activations.add(row * WORDS + SCALES + run));
                                for stream in 0..width {
                                    let total = s.mul(total::<D, SIGNED>(d, integers[row][stream]), own[stream]);
                                    sums[row][stream] = s.fma_in_place(total, scale, sums[row][stream]);
                                }
                            }
                        }
                    };
                }
                // The loop is too long for the compiler to unroll by itself.
                macro_rules! for_quads {
                    ($($quad:literal)*) => {
                        if first == 0 {
                            ahead.turn();
                        }
                        $(
                            let mut bytes = [zero; STREAMS];
                            for stream in 0..width {
                                bytes[stream] = quads.load(s, codes.add(stream * stride), $quad);
                                if ROWS == FIRST_ROWS && Q::BITS < 8 {
                                    let at = stream * unpacked_stride::<D::S>() + (step * QUADS + $quad) * lanes;
                                    s.store(unpacked.add(at), bytes[stream]);
                                }
                            }
                            for row in 0..ROWS {
                                let four = s.splat(*activations.add(row * WORDS + step * QUADS + $quad));
                                for stream in 0..width {
                                    let sum = &mut integers[row][stream];
                                    *sum = dot::<D, SIGNED>(d, *sum, bytes[stream], four);
                                }
                            }
                        )*
                    };
                }
                if ROWS > 1 {
                    // These are the next tile's activations.
                    for line in 0..ROWS {
                        prefetch_near(activations.wrapping_add(ROWS * WORDS + (step * ROWS + line) * MAX_LANES).cast());
                    }
                }
                start!();
                for_quads!(0 1 2 3);
                if by_grain {
                    finish!();
                    (grain, run) = (grain + 1, run + 1);
                    start!();
                }
                for_quads!(4 5 6 7);
                finish!();
            }
            let mut sums = *sums;
            if by_slice {
                for row in 0..ROWS {
                    for stream in 0..width {
                        sums[row][stream] = s.mul(sums[row][stream], s.splat(*activations.add(row * WORDS + SCALES)));
                    }
                }
            }
            for group in 0..self.offsets {
                for row in 0..ROWS {
                    let sum = s.splat(*activations.add(row * WORDS + GROUP_SUMS + group));
                    for stream in 0..width {
                        let offset = s.load(scales.add(group * group_stride::<D::S>() + (2 * stream + 1) * lanes));
                        sums[row][stream] = s.fma(sum, offset, sums[row][stream]);
                    }
                }
            }
            for row in 0..ROWS {
                let mut own = sums[row];
                for outlier in 0..OUTLIERS {
                    let outlier = activations.add(row * WORDS + FIRST_OUTLIER + outlier * OUTLIER_WORDS);
                    let column = outlier.cast::<u32>().read() as usize;
                    let (value, one, start) =
                        (s.splat(*outlier.add(1)), s.splat(*outlier.add(2)), s.splat(*outlier.add(3)));
                    let (codes, scales) = (codes.add(column / STEP * Q::BITS * lanes), scales_of(column / GRAIN));
                    for stream in 0..width {
                        let bytes = quads.load(s, codes.add(stream * stride), column % STEP / 4);
                        let level = total::<D, SIGNED>(d, dot::<D, SIGNED>(d, start, bytes, one));
                        own[stream] = s.fma(s.mul(level, s.load(scales.add(2 * stream * lanes))), value, own[stream]);
                    }
                }
                for stream in 0..width {
                    let to = self.sums.add(row * self.sums_strides[0] + (first + stream) * self.sums_strides[1]);
                    s.store(to, s.add(s.load(to), own[stream]));
                }
            }
        }
        self.ahead = ahead;
    }
}

#[inline(always)]
fn dot<D: Dots<S: Bytes>, const SIGNED: bool>(d: D, sums: Vector<D>, bytes: Vector<D>, four: Vector<D>) -> Vector<D> {
    if SIGNED { d.simd().dot_signed(sums, bytes, four) } else { d.dot(sums, bytes, four) }
}

#[inline(always)]
fn total<D: Dots, const SIGNED: bool>(d: D, sums: Vector<D>) -> Vector<D> {
    if SIGNED { d.simd().to_floats(sums) } else { d.total(sums) }
}
