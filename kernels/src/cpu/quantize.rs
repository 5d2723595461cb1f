//! Quantization of weights and activations for the CPU's int8 and int4 matmuls.
//!
//! A row is first *smoothed*, as in SmoothQuant: each input's weights are divided by a factor, and its activations
//! multiplied by it. That gives finer steps to the small weights that meet large activations.
//!
//! It is then cut into *groups* of 64 values with one scale each. Of `n` groups, group `g` has the values `g`, `g + n`,
//! `g + 2n` and so on, so neighbouring groups lie in neighbouring lanes and no step here crosses lanes.
//!
//! Each group gets a Hadamard rotation. Rotating both operands leaves their dot product unchanged, and spreads out an
//! outlier, which would otherwise take up the group's whole range.

#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use super::simd::{Dots, MAX_LANES, ROUNDER, Simd, Vector};
use crate::Bits;

pub(crate) const GROUP: usize = Bits::CPU_GROUP;
/// A *quad* is four of a group's integers, in the bytes of one lane.
pub(crate) const QUADS: usize = GROUP / 4;

/// A tile takes a group in this many *parts*, of eight quads each.
pub(crate) const PARTS: usize = QUADS / 8;

/// This floor keeps a group of zeros from dividing by zero, and scaled sums from being subnormal.
const LEAST_SCALE: f32 = 1e-17;

/// The largest L2 norms of half a part of weights and of activations, where each half is summed in 16 bits. Rounding
/// adds at most 2 to either, and by the Cauchy-Schwarz inequality no sum exceeds `188 · 174`, which is below 2¹⁵.
const WEIGHTS_LENGTH: f32 = 186.0;
const ACTIVATIONS_LENGTH: f32 = 172.0;

/// The candidate int4 levels for a group's largest magnitude. Clipping it leaves finer steps for the rest.
const FOUR_BIT_PEAKS: [f32; 6] = [7.3, 7.7, 8.0, 8.4, 8.8, 9.4];

pub(crate) const GROUPS_LEN: usize = GROUP * MAX_LANES;

type Groups<S> = [<S as Simd>::V; GROUP];
type Quads<S> = [<S as Simd>::V; QUADS];

/// Whether a sum must end with each part of a group. Four-bit weights are too small to overflow one.
pub(crate) fn sums_parts<D: Dots>(bits: Bits) -> bool {
    D::SUMS_HALVES && bits == Bits::Eight
}

/// The scratch length that [`smooth`] needs for a row of `inputs`.
pub(crate) fn smoothed_len(inputs: usize) -> usize {
    inputs.next_multiple_of(GROUP) + MAX_LANES
}

/// The row times its `factors`, and zeros after it.
#[inline(always)]
pub(crate) fn smooth<'a>(row: &[f32], factors: &[f32], to: &'a mut [f32]) -> &'a [f32] {
    let to = &mut to[..smoothed_len(row.len())];
    for (to, (value, factor)) in to.iter_mut().zip(row.iter().zip(factors)) {
        *to = value * factor;
    }
    to[row.len()..].fill(0.0);
    to
}

/// Loads and rotates the groups of a `smoothed` row from `first` on. Lanes past the last group hold garbage.
#[inline(always)]
pub(crate) fn gather<S: Simd>(s: S, smoothed: &[f32], first: usize, values: &mut Groups<S>) {
    let groups = smoothed.len() / GROUP;
    let from = &smoothed[first..][..(GROUP - 1) * groups + S::LANES];
    // SAFETY: `from` was cut to hold the last index's vector.
    hadamard(
        s,
        values,
        #[inline(always)]
        |index| unsafe { s.load(from.as_ptr().add(index * groups)) },
    );
}

/// Room for some groups, in [`GROUPS_LEN`] values that start on a cache line.
#[inline(always)]
pub(crate) fn groups_in<S: Simd>(scratch: &mut [f32]) -> &mut Groups<S> {
    // SAFETY: a vector is `LANES` floats, of any bits.
    let (_, groups, _) = unsafe { scratch.align_to_mut::<Groups<S>>() };
    &mut groups[0]
}

/// Undoes [`gather`], for values that have a weight's scale.
#[inline(always)]
pub(crate) fn scatter<S: Simd>(s: S, rotated: &mut [[f32; MAX_LANES]; GROUP], first: usize, row: &mut [f32]) {
    let (groups, mut values) = (row.len().div_ceil(GROUP), [s.splat(0.0); GROUP]);
    hadamard(
        s,
        &mut values,
        #[inline(always)]
        |index| s.read(&rotated[index]),
    );
    for index in 0..GROUP {
        s.write(&mut rotated[index], values[index]);
        let to = row.iter_mut().skip(index * groups + first).take(S::LANES.min(groups - first));
        to.zip(rotated[index]).for_each(|(to, value)| *to = value);
    }
}

/// The unnormalized Walsh-Hadamard transform. Applied twice, it multiplies by [`GROUP`], which the weights' scales make
/// up for.
#[inline(always)]
fn hadamard<S: Simd>(s: S, rotated: &mut Groups<S>, value: impl Fn(usize) -> S::V) {
    // Eight vectors fit any processor's registers, and two rounds of eight make a group.
    #[inline(always)]
    fn butterflies<S: Simd>(s: S, value: impl Fn(usize) -> S::V) -> [S::V; 8] {
        let mut eight = [value(0), value(1), value(2), value(3), value(4), value(5), value(6), value(7)];
        for bit in [1, 2, 4] {
            for low in 0..8 {
                if low & bit == 0 {
                    (eight[low], eight[low | bit]) =
                        (s.add(eight[low], eight[low | bit]), s.sub(eight[low], eight[low | bit]));
                }
            }
        }
        eight
    }
    for (round, to) in rotated.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        *to = butterflies(
            s,
            #[inline(always)]
            |index| value(8 * round + index),
        );
    }
    for round in 0..8 {
        let eight = butterflies(
            s,
            #[inline(always)]
            |index| rotated[8 * index + round],
        );
        for index in 0..8 {
            rotated[8 * index + round] = eight[index];
        }
    }
}

/// Activations as signed bytes.
pub(crate) struct Activations<S: Simd> {
    pub(crate) quads: Quads<S>,
    /// The scale is not finite if any value is not.
    pub(crate) scale: S::V,
    /// The initial value of each of a group's sums, which cancels the weights' zero point.
    pub(crate) starts: [S::V; PARTS],
}

/// Quantizes activations to int8, for weights of `bits` that are stored with the zero point `offset`.
#[inline(always)]
pub(crate) fn activations<D: Dots>(d: D, bits: Bits, offset: f32, values: &Groups<D::S>) -> Activations<D::S> {
    let s = d.simd();
    let mut step = s.mul(peak(s, values), s.splat(1.0 / 127.0));
    if sums_parts::<D>(bits) {
        // Two neighbours' products saturate, unless the activations add up to at most 128: a weight is at most 255.
        let mut pairs = [s.splat(0.0); 2];
        for [a, b, c, d] in values.as_chunks().0 {
            pairs = [s.max(pairs[0], s.abs(s.add(*a, *b))), s.max(pairs[1], s.abs(s.add(*c, *d)))];
        }
        let pairs = s.max(pairs[0], pairs[1]);
        step = s.max(s.mul(pairs, s.splat(1.0 / 127.0)), step);
        step = s.max(s.mul(longest_half(s, values), s.splat(1.0 / ACTIVATIONS_LENGTH)), step);
    }
    let scale = s.max(s.splat(LEAST_SCALE), step);
    let (quads, mut sums) = round(s, values, s.div(s.splat(1.0), scale), 0.0, None);
    if !sums_parts::<D>(bits) {
        sums[0] = [s.add(sums[0][0], sums[1][0]), s.add(sums[0][1], sums[1][1])];
    }
    let mut starts = [s.splat(0.0); PARTS];
    for (start, [first, second]) in starts.iter_mut().zip(sums) {
        let [first, second] = [s.mul(first, s.splat(-offset)), s.mul(second, s.splat(-offset))];
        *start = match D::SUMS_HALVES {
            true => s.or(s.and(s.to_integers(first), s.bits(0xffff)), s.shift_left(s.to_integers(second), 16)),
            false => s.to_integers(s.add(first, second)),
        };
    }
    Activations { quads, scale, starts }
}

/// Quantizes weights with the zero point `offset`. Also returns their scales, which bfloat16 holds exactly.
#[inline(always)]
pub(crate) fn weights<D: Dots>(d: D, bits: Bits, offset: f32, values: &Groups<D::S>) -> (Quads<D::S>, Vector<D>) {
    let s = d.simd();
    let (step, range) = match bits {
        Bits::Four => (four_bit_step(s, values), Some([-8.0, 7.0])),
        Bits::Eight => {
            let mut step = s.mul(peak(s, values), s.splat(1.0 / 127.0));
            if D::SUMS_HALVES {
                step = s.max(s.mul(longest_half(s, values), s.splat(1.0 / WEIGHTS_LENGTH)), step);
            }
            // The margin keeps the step from shrinking when it is truncated to bfloat16.
            (s.max(s.splat(LEAST_SCALE), s.mul(step, s.splat(1.0 + 1.0 / 128.0))), None)
        }
    };
    let step = s.bf16_of_pairs(step, 1);
    (round(s, values, s.div(s.splat(1.0), step), offset, range).0, s.mul(step, s.splat(1.0 / GROUP as f32)))
}

/// The step, of a few that are tried, with the least squared error. Its sign gives the largest magnitude the level -8.
#[inline(always)]
fn four_bit_step<S: Simd>(s: S, values: &Groups<S>) -> S::V {
    let (zero, mut highest) = (s.splat(0.0), values[0]);
    for &value in values {
        highest = s.max(highest, value);
    }
    let largest = peak(s, values);
    let floored = s.max(s.splat(LEAST_SCALE), largest);
    let signed = s.select_less(highest, largest, floored, s.sub(zero, floored));
    let (mut best, mut most_explained) = (s.mul(signed, s.splat(1.0 / 8.0)), zero);
    for level in FOUR_BIT_PEAKS {
        let (inverse, mut products, mut squares) = (s.div(s.splat(level), signed), zero, zero);
        for &value in values {
            let whole = s.sub(round_one(s, value, inverse, 0.0, Some([-8.0, 7.0])), s.splat(ROUNDER));
            (products, squares) = (s.fma(whole, value, products), s.fma(whole, whole, squares));
        }
        let step = s.div(products, squares);
        let explained = s.mul(step, products);
        best = s.select_less(most_explained, explained, step, best);
        most_explained = s.max(explained, most_explained);
    }
    best
}

/// The quads of the values times `inverse`, and for each part the sums of its quads' first two and last two integers.
#[inline(always)]
fn round<S: Simd>(
    s: S,
    values: &Groups<S>,
    inverse: S::V,
    offset: f32,
    range: Option<[f32; 2]>,
) -> (Quads<S>, [[S::V; 2]; PARTS]) {
    let (mut quads, mut sums) = ([s.splat(0.0); QUADS], [[s.splat(0.0); 2]; PARTS]);
    for part in 0..PARTS {
        let [mut first, mut second] = sums[part];
        for quad in part * QUADS / PARTS..(part + 1) * QUADS / PARTS {
            let (mut bytes, mut integers) = (s.splat(0.0), [s.splat(0.0); 4]);
            for byte in 0..4 {
                let rounded = round_one(s, values[4 * quad + byte], inverse, offset, range);
                integers[byte] = s.sub(rounded, s.splat(ROUNDER));
                bytes = s.or(bytes, s.shift_left(s.and(rounded, s.bits(0xff)), 8 * byte as u32));
            }
            quads[quad] = bytes;
            (first, second) =
                (s.add(first, s.add(integers[0], integers[1])), s.add(second, s.add(integers[2], integers[3])));
        }
        sums[part] = [first, second];
    }
    (quads, sums)
}

/// The nearest integer, plus `offset` and [`ROUNDER`].
#[inline(always)]
fn round_one<S: Simd>(s: S, value: S::V, inverse: S::V, offset: f32, range: Option<[f32; 2]>) -> S::V {
    let (zero, rounded) = (ROUNDER + offset, s.fma(value, inverse, s.splat(ROUNDER + offset)));
    match range {
        Some([least, most]) => s.min(s.max(rounded, s.splat(zero + least)), s.splat(zero + most)),
        None => rounded,
    }
}

/// The largest magnitude. The rotation spreads a NaN over its whole group, so a NaN is never lost.
#[inline(always)]
fn peak<S: Simd>(s: S, values: &Groups<S>) -> S::V {
    let mut peaks = [s.splat(0.0); 2];
    for [a, b] in values.as_chunks().0 {
        peaks = [s.max(peaks[0], s.abs(*a)), s.max(peaks[1], s.abs(*b))];
    }
    s.max(peaks[0], peaks[1])
}

/// The largest L2 norm of a *half*: the first two values of all a part's quads, or their last two.
#[inline(always)]
fn longest_half<S: Simd>(s: S, values: &Groups<S>) -> S::V {
    let mut longest = s.splat(0.0);
    for part in values.as_chunks::<{ GROUP / PARTS }>().0 {
        let mut squares = [s.splat(0.0); 4];
        for quad in part.as_chunks::<4>().0 {
            for byte in 0..4 {
                squares[byte] = s.fma(quad[byte], quad[byte], squares[byte]);
            }
        }
        longest = s.max(longest, s.max(s.add(squares[0], squares[1]), s.add(squares[2], squares[3])));
    }
    s.sqrt(longest)
}
