//! Panels of bfloat16 weights in 12 bits, so that decoding reads a quarter less.
//!
//! A bfloat16 has eight significant bits. In [fixed point](super::fixed) it is therefore a byte times a signed power of
//! two, and four bits name that *multiplier*. Four pairs take three vectors: the multipliers, and two vectors of bytes.
//! Each 16-bit half of a word has the same half of two pairs' bytes, or of four pairs' multipliers.

use super::fixed::{self, SLICE};
use crate::cpu::simd::{PairDots, ROUNDER, Simd, Vector};

/// By a weight's sign, and the lowest three bits of its exponent or of 128's, whichever is larger. A signed byte cannot
/// be 128, so a slice's scale has the sign that makes its largest weight negative.
const MULTIPLIERS: [i8; 16] = [4, 8, 16, 32, 64, 0, 1, 2, -4, -8, -16, -32, -64, -128, -1, -2];
const LARGEST_POSITIVE: f32 = 255.0 * 64.0;

/// The vectors of a panel's first `pairs` pairs.
pub(crate) const fn vectors(pairs: usize) -> usize {
    pairs / 4 * 3 + pairs.div_ceil(SLICE)
}

/// Pair `which` of the four that start at `four`, in 16-bit fixed point.
///
/// # Safety
/// `four` is readable for three vectors, and `which` is below four.
#[inline(always)]
pub(crate) unsafe fn load_pair<D: PairDots>(d: D, four: *const f32, which: usize) -> Vector<D> {
    let s = d.simd();
    // SAFETY: the caller's promise.
    let (codes, bytes) = unsafe { (s.load(four), s.load(four.add((1 + which / 2) * D::S::LANES))) };
    let codes = s.and(s.shift_right(codes, 4 * (which as u32 / 2)), s.bits(0x0f0f_0f0f));
    d.multiply_bytes(bytes, s.and(d.look_up_bytes(&MULTIPLIERS, codes), s.bits(0x00ff_00ff << (8 * (which % 2)))))
}

/// Writes one output's weights, which are all bfloat16 values, to its lane of a panel.
#[inline(always)]
pub(super) fn fill_lane<S: Simd>(s: S, panel: &mut [u32], lane: usize, row: &[f32]) {
    const LOW: u32 = 0x00ff_00ff;
    let mut pairs = [0.0; SLICE];
    for (values, slice) in row.chunks(2 * SLICE).zip(panel.chunks_mut(vectors(SLICE) * S::LANES)) {
        let (highest, lowest) = extremes(s, values);
        let size = fixed::weights_scale(s, values, highest.min(-lowest) / LARGEST_POSITIVE);
        let scale = if highest > -lowest { -size } else { size };
        for (two, to) in values.chunks(2 * S::LANES).zip(pairs.chunks_exact_mut(S::LANES)) {
            let [first, second] = fixed::read_two(s, two);
            s.write(to, s.or(encode(s, first, 1.0 / scale), s.shift_left(encode(s, second, 1.0 / scale), 16)));
        }
        slice[lane] = scale.to_bits();
        for (to, four) in slice[S::LANES..].chunks_exact_mut(3 * S::LANES).zip(pairs.as_chunks::<4>().0) {
            let [a, b, c, d] = [four[0].to_bits(), four[1].to_bits(), four[2].to_bits(), four[3].to_bits()];
            to[lane] = (a & !LOW) >> 8 | b & !LOW | (c & !LOW) >> 4 | (d & !LOW) << 4;
            to[S::LANES + lane] = a & LOW | (b & LOW) << 8;
            to[2 * S::LANES + lane] = c & LOW | (d & LOW) << 8;
        }
    }
}

/// Reads one lane's weights back.
pub(super) fn read_lane(lanes: usize, panel: &[u32], lane: usize, to: &mut [f32]) {
    for (to, slice) in to.chunks_mut(2 * SLICE).zip(panel.chunks(vectors(SLICE) * lanes)) {
        let scale = f32::from_bits(slice[lane]);
        for (to, fours) in to.chunks_mut(2 * lanes).zip(slice[lanes..].chunks(lanes / 4 * 3 * lanes)) {
            for (half, to) in to.chunks_mut(lanes).enumerate() {
                for (to, four) in to.chunks_mut(4).zip(fours.chunks_exact(3 * lanes)) {
                    for (which, to) in to.iter_mut().enumerate() {
                        let byte = |vector: usize| (four[vector * lanes + lane] >> (16 * half + which % 2 * 8)) as u8;
                        let multiplier = MULTIPLIERS[usize::from(byte(0) >> (which / 2 * 4) & 15)];
                        *to = f32::from(i16::from(byte(1 + which / 2)) * i16::from(multiplier)) * scale;
                    }
                }
            }
        }
    }
}

/// Each value's byte, and above it the index of its multiplier.
#[inline(always)]
fn encode<S: Simd>(s: S, values: S::V, inverse_scale: f32) -> S::V {
    let (scaled, full) = (s.mul(values, s.splat(inverse_scale)), s.splat(128.0));
    let size = s.abs(scaled);
    let leading_bits = s.or(s.shift_right(size, 16), s.bits(0x80));
    let byte = s.and(s.select_less(size, full, s.add(size, s.splat(ROUNDER)), leading_bits), s.bits(0xff));
    let exponent = s.and(s.shift_right(s.max(size, full), 23 - 8), s.bits(0x700));
    s.or(s.or(byte, exponent), s.and(s.shift_right(scaled, 31 - 11), s.bits(0x800)))
}

/// The highest and the lowest of the values and zero.
#[inline(always)]
fn extremes<S: Simd>(s: S, values: &[f32]) -> (f32, f32) {
    let (mut highest, mut lowest) = (s.splat(0.0), s.splat(0.0));
    for some in values.chunks(S::LANES) {
        let some = s.read_padded(some);
        (highest, lowest) = (s.max(highest, some), s.min(lowest, some));
    }
    (s.max_lanes(highest), -s.max_lanes(s.abs(lowest)))
}
