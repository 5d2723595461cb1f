//! Panels of 16-bit weights in fixed point, which x86 processors multiply up to twice as fast as floats.
//!
//! An output's weights have one scale for each *slice* of inputs, and the slice starts with the vector of those. The
//! scale is a power of two, so that a weight keeps every digit above a thousandth of the slice's root mean square. A
//! lane's word has the weights of two inputs that are a vector apart.

use crate::cpu::simd::{MAX_LANES, ROUNDER, Simd};

/// Pairs of inputs in a slice.
pub(crate) const SLICE: usize = 128;

/// The largest L2 norms of a slice of weights and of activations. Rounding adds at most 8 to either, and by the
/// Cauchy-Schwarz inequality no sum exceeds their product, which is below 2³¹.
const WEIGHTS_LENGTH: f32 = 32_750.0;
const ACTIVATIONS_LENGTH: f32 = 65_500.0;
const LARGEST: f32 = 32_766.0;
/// This floor keeps a slice of zeros from dividing by zero, and scaled sums from being subnormal.
const LEAST_SCALE: f32 = 1.0 / (1_u64 << 60) as f32;

/// The vectors of a panel's first `pairs` pairs.
pub(crate) const fn vectors(pairs: usize) -> usize {
    pairs + pairs.div_ceil(SLICE)
}

/// Quantizes a slice of activations into `pairs`, and returns its scale. The scale is not finite if any value is not.
#[inline(always)]
pub(crate) fn quantize_activations<S: Simd>(s: S, values: &[f32], pairs: &mut [f32]) -> f32 {
    let (length, peak) = length_and_peak(s, values);
    let scale = at_least(length / ACTIVATIONS_LENGTH, (peak / LARGEST).max(LEAST_SCALE));
    round(s, values, scale, pairs);
    scale
}

/// Quantizes one output's weights, and writes them to its lane of a panel.
#[inline(always)]
pub(super) fn fill_lane<S: Simd>(s: S, panel: &mut [u32], lane: usize, row: &[f32]) {
    let mut pairs = [0.0; SLICE];
    for (values, slice) in row.chunks(2 * SLICE).zip(panel.chunks_mut(vectors(SLICE) * S::LANES)) {
        let scale = weights_scale(s, values, 0.0);
        round(s, values, scale, &mut pairs);
        slice[lane] = scale.to_bits();
        for (vector, pair) in slice[S::LANES..].chunks_exact_mut(S::LANES).zip(pairs) {
            vector[lane] = pair.to_bits();
        }
    }
}

/// The least power of two that a slice of weights can have as its scale, if it must also reach `least`.
#[inline(always)]
pub(super) fn weights_scale<S: Simd>(s: S, values: &[f32], least: f32) -> f32 {
    const FRACTION: u32 = (1 << 23) - 1;
    let least = at_least(length_and_peak(s, values).0 / WEIGHTS_LENGTH, least.max(LEAST_SCALE));
    if least.is_finite() { f32::from_bits((least.to_bits() + FRACTION) & !FRACTION) } else { least }
}

/// Dequantizes one lane's weights.
pub(super) fn read_lane(lanes: usize, panel: &[u32], lane: usize, to: &mut [f32]) {
    for (to, slice) in to.chunks_mut(2 * SLICE).zip(panel.chunks(vectors(SLICE) * lanes)) {
        let scale = f32::from_bits(slice[lane]);
        for (to, pairs) in to.chunks_mut(2 * lanes).zip(slice[lanes..].chunks(lanes * lanes)) {
            for (half, to) in to.chunks_mut(lanes).enumerate() {
                for (to, vector) in to.iter_mut().zip(pairs.chunks_exact(lanes)) {
                    *to = f32::from((vector[lane] >> (16 * half)) as i16) * scale;
                }
            }
        }
    }
}

/// Unlike `f32::max`, it keeps a NaN.
#[inline(always)]
fn at_least(value: f32, least: f32) -> f32 {
    if value < least { least } else { value }
}

#[inline(always)]
fn length_and_peak<S: Simd>(s: S, values: &[f32]) -> (f32, f32) {
    let (mut squares, mut peak) = ([s.splat(0.0); 2], s.splat(0.0));
    for two in values.chunks(2 * S::LANES) {
        let [first, second] = read_two(s, two);
        squares = [s.fma(first, first, squares[0]), s.fma(second, second, squares[1])];
        peak = s.max(peak, s.max(s.abs(first), s.abs(second)));
    }
    (s.sum_lanes(s.add(squares[0], squares[1])).sqrt(), s.max_lanes(peak))
}

#[inline(always)]
fn round<S: Simd>(s: S, values: &[f32], scale: f32, pairs: &mut [f32]) {
    const { assert!(SLICE.is_multiple_of(MAX_LANES)) };
    let (inverse, rounder) = (s.splat(1.0 / scale), s.splat(ROUNDER));
    for (two, to) in values.chunks(2 * S::LANES).zip(pairs.chunks_exact_mut(S::LANES)) {
        let [first, second] = read_two(s, two);
        let low = s.and(s.fma(first, inverse, rounder), s.bits(0xffff));
        s.write(to, s.or(low, s.shift_left(s.fma(second, inverse, rounder), 16)));
    }
}

#[inline(always)]
pub(super) fn read_two<S: Simd>(s: S, values: &[f32]) -> [S::V; 2] {
    [s.read_padded(values), s.read_padded(values.get(S::LANES..).unwrap_or_default())]
}
