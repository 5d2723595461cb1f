//! Multiplies integer codes, and a table's, by int8 activations. A step's products add up exactly.

#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use super::super::tile::Prefetch;
use super::activations::{FIRST_OUTLIER, GROUP_SUMS, OUTLIER_WORDS, OUTLIERS, SCALES, WORDS};
use super::strip::{Strip, group_stride, prefetch_turn, tile_width};
use crate::cpu::matrix::packed::codes::{Coding, QUADS, STEP, load_quad};
use crate::cpu::matrix::packed::layout::{GRAIN, GRAINS, SLICE};
use crate::cpu::matrix::packed::{Plane, Rounding, STREAMS};
use crate::cpu::simd::{Bytes, Dots, Simd, Vector, prefetch_near, vectorized};

pub(super) const TILE_ROWS: usize = 4;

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
    /// The number of groups whose offsets are added.
    offsets: usize,
    group_of: [u8; GRAINS],
    codes: *const f32,
    /// Words between the streams' codes.
    stride: usize,
    scales: *const f32,
    activations: *const f32,
    sums: *mut f32,
    sums_strides: [usize; 2],
    ahead: Prefetch,
}

/// Adds the strip's products to its sums.
pub(super) fn add<D: Dots<S: Bytes>>(d: D, rounding: Rounding, planes: &[Plane], mut strip: Strip) {
    let (coding, rows, steps) = (strip.layout.coding, strip.rows, strip.slice.steps);
    let (tiles, unpacks) = (rows.div_ceil(TILE_ROWS), rows > 1 && coding.bits() < 8);
    let mut ahead = strip.prefetch(planes.len() * (tiles + usize::from(unpacks)) * steps * STEP / GRAIN);
    for (index, plane) in planes.iter().enumerate() {
        strip.expand_scales(d.simd(), plane.factor);
        let mut tile = Tile {
            steps,
            by_grain: rounding.by_grain,
            offsets: if index == 0 && strip.layout.has_offsets() { strip.slice.groups } else { 0 },
            group_of: strip.layout.grouping.group_of,
            codes: strip.panels[strip.slice.codes..].as_ptr(),
            stride: strip.stride,
            scales: strip.scales.as_ptr(),
            activations: strip.activations.as_ptr(),
            sums: strip.sums.as_mut_ptr(),
            sums_strides: strip.sums_strides,
            ahead,
        };
        macro_rules! narrow {
            ($quads:expr) => {
                if unpacks {
                    tile.unpack(d.simd(), $quads, strip.unpacked)
                } else {
                    tile.add::<D, _, 1, false>(d, $quads)
                }
            };
        }
        // SAFETY: the strip's slices were cut to hold its rows and streams, and the codes are read as they were packed.
        unsafe {
            match coding {
                Coding::Unsigned(2) => narrow!(Plain::<2>),
                Coding::Unsigned(3) => narrow!(Plain::<3>),
                Coding::Unsigned(4) => narrow!(Plain::<4>),
                Coding::Unsigned(5) => narrow!(Plain::<5>),
                Coding::Unsigned(6) => narrow!(Plain::<6>),
                Coding::Table(_) if const { D::SUMS_HALVES } && rounding.full && !unpacks => {
                    tile.add::<D, _, 1, true>(d, plane.bytes)
                }
                Coding::Table(_) => narrow!(plane.bytes),
                _ => {}
            }
            if unpacks || coding.bits() == 8 {
                for index in 0..tiles {
                    let rows = (rows + index) / tiles;
                    if const { D::SUMS_HALVES } && rounding.full {
                        tile.add_bytes::<D, true>(d, rows)
                    } else {
                        tile.add_bytes::<D, false>(d, rows)
                    }
                }
            }
        }
        ahead = tile.ahead;
    }
}

impl Tile {
    /// Unpacks its codes to bytes in `to`, and takes those as its codes.
    ///
    /// # Safety
    /// The codes are readable for its steps of each stream.
    unsafe fn unpack<S: Bytes, Q: Quads>(&mut self, s: S, quads: Q, to: &mut [f32]) {
        let (stride, to) = (SLICE / 4 * S::LANES, to[..STREAMS * SLICE / 4 * S::LANES].as_mut_ptr());
        vectorized!(s, {
            let Self { steps, codes, stride: codes_stride, mut ahead, .. } = *self;
            for step in 0..steps {
                for stream in 0..STREAMS {
                    if stream % 2 == 0 {
                        prefetch_turn(&mut ahead);
                    }
                    // SAFETY: the caller vouches for the codes, and `to` was cut to hold a slice of each stream.
                    unsafe {
                        let (from, mut bytes) =
                            (codes.add(stream * codes_stride + step * Q::BITS * S::LANES), [s.splat(0.0); QUADS]);
                        for quad in 0..QUADS {
                            bytes[quad] = quads.load(s, from, quad);
                        }
                        for quad in 0..QUADS {
                            s.store(to.add(stream * stride + (step * QUADS + quad) * S::LANES), bytes[quad]);
                        }
                    }
                }
            }
            self.ahead = ahead;
        });
        (self.codes, self.stride) = (to, stride);
    }

    /// # Safety
    /// As [`Tile::add`], for so many `rows`.
    unsafe fn add_bytes<D: Dots<S: Bytes>, const SIGNED: bool>(&mut self, d: D, rows: usize) {
        // SAFETY: the constant equals the number that the caller vouches for.
        unsafe {
            match rows {
                1 => self.add::<D, _, 1, SIGNED>(d, Plain::<8>),
                2 => self.add::<D, _, 2, SIGNED>(d, Plain::<8>),
                3 => self.add::<D, _, 3, SIGNED>(d, Plain::<8>),
                TILE_ROWS => self.add::<D, _, TILE_ROWS, SIGNED>(d, Plain::<8>),
                rows => unreachable!("no tile has {rows} rows"),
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
        let Self { steps, by_grain, stride, activations, mut ahead, .. } = *self;
        let (codes, scales) = (self.codes.wrapping_add(first * stride), self.scales.wrapping_add(2 * first * lanes));
        let (zero, group_of) = (s.splat(0.0), &self.group_of);
        let scales_of =
            |grain: usize| scales.wrapping_add(usize::from(group_of[grain % GRAINS]) * group_stride::<D::S>());
        let mut sums = [[zero; STREAMS]; ROWS];
        if first > 0 {
            ahead.count = 0;
        }
        // SAFETY: every offset stays within the rows, streams and steps that the caller vouches for. An outlier's column
        // is one of those steps'.
        unsafe {
            for group in 0..self.offsets {
                for row in 0..ROWS {
                    let sum = s.splat(*activations.add(row * WORDS + GROUP_SUMS + group));
                    for stream in 0..width {
                        let offset = s.load(scales.add(group * group_stride::<D::S>() + (2 * stream + 1) * lanes));
                        sums[row][stream] = s.fma(sum, offset, sums[row][stream]);
                    }
                }
            }
            // The registers are needed for the integer sums. Without `black_box`, the compiler would spill some of those.
            let sums = if ROWS > 2 || width * ROWS > 4 { std::hint::black_box(&mut sums) } else { &mut sums };
            for step in 0..steps {
                let (codes, mut integers) = (codes.add(step * Q::BITS * lanes), [[zero; STREAMS]; ROWS]);
                macro_rules! start {
                    ($grain:expr) => {
                        for row in 0..ROWS {
                            integers[row] = [s.splat(*activations.add(row * WORDS + SCALES + 2 * $grain + 1)); STREAMS];
                        }
                    };
                }
                macro_rules! finish {
                    ($grain:expr) => {
                        let mut own = [zero; STREAMS];
                        for stream in 0..width {
                            own[stream] = s.load(scales_of($grain).add(2 * stream * lanes));
                        }
                        for row in 0..ROWS {
                            let scale = s.splat(*activations.add(row * WORDS + SCALES + 2 * $grain));
                            for stream in 0..width {
                                let total = s.mul(total::<D, SIGNED>(d, integers[row][stream]), own[stream]);
                                sums[row][stream] = s.fma(total, scale, sums[row][stream]);
                            }
                        }
                    };
                }
                // The loop is too long for the compiler to unroll by itself.
                macro_rules! for_quads {
                    ($($quad:literal)*) => {
                        prefetch_turn(&mut ahead);
                        $(
                            let mut bytes = [zero; STREAMS];
                            for stream in 0..width {
                                bytes[stream] = quads.load(s, codes.add(stream * stride), $quad);
                            }
                            for row in 0..ROWS {
                                let four = s.splat(*activations.add(row * WORDS + step * QUADS + $quad));
                                for stream in 0..width {
                                    integers[row][stream] = dot::<D, SIGNED>(d, integers[row][stream], bytes[stream], four);
                                }
                            }
                        )*
                    };
                }
                if ROWS == TILE_ROWS {
                    // The next tile's activations, and this one's sums.
                    for line in 0..ROWS {
                        prefetch_near(activations.wrapping_add(ROWS * WORDS + (step * ROWS + line) * 16).cast());
                    }
                    for stream in 2 * (step % 2)..2 * (step % 2) + 2 {
                        prefetch_near(
                            self.sums
                                .wrapping_add(step / 2 * self.sums_strides[0] + stream * self.sums_strides[1])
                                .cast(),
                        );
                    }
                }
                let mut grain = 2 * step;
                start!(grain);
                for_quads!(0 1 2 3);
                if by_grain {
                    finish!(grain);
                    grain += 1;
                    start!(grain);
                }
                for_quads!(4 5 6 7);
                finish!(grain);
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
        self.ahead.start = ahead.start;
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
