//! Attention's operands in 16-bit fixed point. Each vector has a scale that keeps every dot product within 32 bits.

use super::quantize::round_scale;
use crate::cpu::simd::Simd;

const LARGEST: f32 = i16::MAX as f32;
/// The length of a query and of a key. Their dot product is at most the product of their lengths, and this leaves room
/// for their rounding.
const LENGTH: f32 = 46_000.0;
/// The length of a query's weights for up to [`MOST_WEIGHTS`] values. They then add up to at most 16 times as much,
/// which limits a value.
pub(crate) const WEIGHTS_LENGTH: f32 = LARGEST;
pub(crate) const MOST_WEIGHTS: usize = 256;
const LARGEST_VALUE: f32 = 4095.0;
const _: () = {
    assert!((MOST_WEIGHTS.isqrt() * WEIGHTS_LENGTH as usize + MOST_WEIGHTS / 2) * (LARGEST_VALUE as usize) < 1 << 31);
};

#[derive(Clone, Copy)]
pub(crate) enum Operand {
    QueryOrKey,
    Value,
}

/// Turns `values`, which are whole vectors, into int16 at the start of the same memory, and returns their scale.
#[inline(always)]
pub(crate) fn round<S: Simd>(s: S, operand: Operand, values: &mut [f32]) -> f32 {
    let (mut largest, mut squares) = (s.splat(0.0), s.splat(0.0));
    for vector in values.chunks_exact(S::LANES) {
        let vector = s.read(vector);
        (largest, squares) = (s.max(largest, s.abs(vector)), s.fma(vector, vector, squares));
    }
    let (largest, squares) = (s.max_lanes(largest), s.sum_lanes(squares));
    let scale = round_scale(match operand {
        _ if !squares.is_finite() => f32::NAN,
        Operand::QueryOrKey => (largest * LARGEST.recip()).max(squares.sqrt() * LENGTH.recip()),
        Operand::Value => largest * LARGEST_VALUE.recip(),
    });
    narrow(s, values, 0, scale.recip());
    scale
}

/// Multiplies `values` from `first` on by `factor`, and puts each at its own index in the same memory read as int16.
#[inline(always)]
pub(crate) fn narrow<S: Simd>(s: S, values: &mut [f32], first: usize, factor: f32) {
    let (start, vectors) = (values.as_mut_ptr(), values.len() / S::LANES);
    for at in (first / S::LANES..vectors).map(|vector| vector * S::LANES) {
        // SAFETY: the vector lies within `values`, and its half as many bytes lie no further on.
        unsafe { s.store_i16(start.cast::<i16>().add(at), s.mul(s.load(start.add(at)), s.splat(factor))) };
    }
}
