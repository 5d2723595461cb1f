//! Elementary functions on vectors, accurate to a few float32 roundings.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::simd::{INTERLEAVE, Interleaved, ROUNDER, Simd};
use crate::Activation;

/// Below its negative, `exp` gives exactly zero; above it, `exp` saturates. Cutting off well short of float32's range
/// keeps subnormal numbers, which cost a hundred cycles each, out of the products that follow.
const EXP_LIMIT: f32 = 64.0;
/// Adding this rounds to a whole number and leaves it, biased as an exponent, in the lowest bits.
const EXPONENT_ROUNDER: f32 = ROUNDER + 127.0;
/// A minimax fit of `2^x` from -0.5 to 0.5.
#[allow(clippy::approx_constant, reason = "the fit is closer with this than with ln 2")]
const POWER: [f32; 6] = [0.001_326_473, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];

/// The polynomial with these coefficients, highest power first.
#[inline(always)]
fn horner<S: Simd, const N: usize, const TERMS: usize>(
    s: Interleaved<S, N>,
    x: [S::V; N],
    coefficients: [f32; TERMS],
) -> [S::V; N] {
    let mut sum = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = s.fma(sum, x, s.splat(coefficient));
    }
    sum
}

/// Exactly one at zero, and NaN at NaN.
#[inline(always)]
pub(crate) fn exp<S: Simd, const N: usize>(s: Interleaved<S, N>, x: [S::V; N]) -> [S::V; N] {
    exp_of_negative(s, s.min(s.splat(EXP_LIMIT), x))
}

/// As [`exp`], for values that are not above [`EXP_LIMIT`].
#[inline(always)]
fn exp_of_negative<S: Simd, const N: usize>(s: Interleaved<S, N>, x: [S::V; N]) -> [S::V; N] {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let clamped = s.max(s.splat(-EXP_LIMIT), x);
    let rounded = s.fma(clamped, s.splat(LOG2_E), s.splat(EXPONENT_ROUNDER));
    let doublings = s.sub(rounded, s.splat(EXPONENT_ROUNDER));
    let rest = s.fma(doublings, s.splat(-LN_2_LOW), s.fma(doublings, s.splat(-LN_2_HIGH), clamped));
    let series = horner(s, rest, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    s.select_less(x, s.splat(-EXP_LIMIT), s.splat(0.0), s.mul(series, s.shift_left(rounded, 23)))
}

/// As [`exp_of_negative`], in a quarter fewer instructions. Its relative error grows with `-x`, to 1e-6 where the result
/// is too small to count in a softmax.
#[inline(always)]
pub(crate) fn exp_of_negative_quickly<S: Simd, const N: usize>(s: Interleaved<S, N>, x: [S::V; N]) -> [S::V; N] {
    let rounded = s.fma(x, s.splat(LOG2_E), s.splat(EXPONENT_ROUNDER));
    let rest = s.fma(x, s.splat(LOG2_E), s.sub(s.splat(EXPONENT_ROUNDER), rounded));
    let power = s.mul(horner(s, rest, POWER), s.shift_left(rounded, 23));
    s.select_less(x, s.splat(-EXP_LIMIT), s.splat(0.0), power)
}

/// `x · sigmoid(by)`.
#[inline(always)]
fn times_sigmoid<S: Simd, const N: usize>(s: Interleaved<S, N>, x: [S::V; N], by: [S::V; N]) -> [S::V; N] {
    s.div(x, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), by))))
}

#[inline(always)]
fn tanh<S: Simd, const N: usize>(s: Interleaved<S, N>, x: [S::V; N]) -> [S::V; N] {
    s.sub(times_sigmoid(s, s.splat(2.0), s.add(x, x)), s.splat(1.0))
}

/// `max(x, 0) - |x|·Φ(-|x|)`, within 1e-7 and one rounding. Both polynomials are minimax fits, the first weighted by its
/// effect on the result.
#[inline(always)]
fn gelu<S: Simd, const N: usize>(s: Interleaved<S, N>, x: [S::V; N]) -> [S::V; N] {
    /// Beyond this, the second term is under 1e-8.
    const REACH: f32 = 6.0;
    const LOG2_OF_TAIL: [f32; 8] =
        [6.467_372_3e-6, -3.618_425e-5, -4.794_644e-4, 0.007_477_544, -0.052_752_93, -0.459_136_28, -1.151_111_6, -1.0];

    let size = s.min(s.splat(REACH), s.abs(x));
    let logarithm = horner(s, size, LOG2_OF_TAIL);
    let rounded = s.add(logarithm, s.splat(EXPONENT_ROUNDER));
    let rest = s.sub(logarithm, s.sub(rounded, s.splat(EXPONENT_ROUNDER)));
    let scaled = s.mul(size, s.shift_left(rounded, 23));
    s.fma(scaled, horner(s, rest, POWER.map(|coefficient| -coefficient)), s.max(s.splat(0.0), x))
}

#[inline(always)]
pub(crate) fn activate<S: Simd, const N: usize>(
    s: Interleaved<S, N>,
    activation: Activation,
    x: [S::V; N],
) -> [S::V; N] {
    match activation {
        Activation::Identity => x,
        Activation::Relu => s.max(s.splat(0.0), x),
        Activation::Silu => times_sigmoid(s, x, x),
        Activation::Gelu => gelu(s, x),
        Activation::SoftCap(cap) => s.mul(tanh(s, s.div(x, s.splat(cap))), s.splat(cap)),
        Activation::GeluTanh => {
            const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            times_sigmoid(s, x, s.mul(x, s.fma(s.mul(x, x), s.splat(SLOPE * 0.044715), s.splat(SLOPE))))
        }
        Activation::Relu2 => {
            let positive = s.max(s.splat(0.0), x);
            s.mul(positive, positive)
        }
        Activation::Sigmoid => times_sigmoid(s, s.splat(1.0), x),
        Activation::ClampedSwiglu { alpha, limit } => {
            let capped = s.min(s.splat(limit), x);
            times_sigmoid(s, capped, s.mul(capped, s.splat(alpha)))
        }
    }
}

/// What an activated gate is multiplied by, given the other part's sum.
#[inline(always)]
pub(crate) fn gate_factor<S: Simd, const N: usize>(
    s: Interleaved<S, N>,
    activation: Activation,
    x: [S::V; N],
) -> [S::V; N] {
    match activation {
        Activation::ClampedSwiglu { limit, .. } => {
            s.add(s.max(s.splat(-limit), s.min(s.splat(limit), x)), s.splat(1.0))
        }
        _ => x,
    }
}

/// Replaces each value by `exp(value - largest)`, and returns their sum. None is above `largest`, and their number is a
/// multiple of the lanes.
#[inline(always)]
pub(crate) fn exponentiate<S: Simd>(s: S, values: &mut [f32], largest: f32) -> f32 {
    #[inline(always)]
    fn add_up<S: Simd, const N: usize>(
        s: Interleaved<S, N>,
        values: &mut [f32],
        largest: f32,
        mut total: S::V,
    ) -> S::V {
        for chunk in values.chunks_exact_mut(N * S::LANES) {
            let powers = exp_of_negative(s, s.sub(s.read(chunk, S::LANES), s.splat(largest)));
            s.write(chunk, powers);
            // They are added one at a time, so that padding zeros at the end change no sum.
            for power in powers {
                total = s.0.add(total, power);
            }
        }
        total
    }
    let (most, rest) = values.split_at_mut(values.len() - values.len() % (INTERLEAVE * S::LANES));
    let total = add_up(Interleaved::<S, INTERLEAVE>(s), most, largest, s.splat(0.0));
    s.sum_lanes(add_up(Interleaved::<S, 1>(s), rest, largest, total))
}

/// The largest of `values`, whose length is a multiple of the lanes.
#[inline(always)]
pub(crate) fn max_of<S: Simd>(s: S, values: &[f32]) -> f32 {
    let (mut largest, mut other) = (s.splat(f32::NEG_INFINITY), s.splat(f32::NEG_INFINITY));
    let pairs = values.chunks_exact(2 * S::LANES);
    if !pairs.remainder().is_empty() {
        other = s.read(pairs.remainder());
    }
    for pair in pairs {
        (largest, other) = (s.max(largest, s.read(pair)), s.max(other, s.read(&pair[S::LANES..])));
    }
    s.max_lanes(s.max(largest, other))
}
