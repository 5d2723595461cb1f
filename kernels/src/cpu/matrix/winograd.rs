//! Panels of float32 weights for Winograd's inner product, which trades a multiplication for two additions:
//!
//! `a·v + b·w = (a + w)(b + v) - a·b - v·w`
//!
//! The sum of the `a·b` depends only on the row, and that of the `v·w` only on the output, so each is computed once. A
//! processor whose adders work beside its multipliers is busiest if two of every three pairs of inputs use the
//! identity.
//!
//! Adding an activation to a weight keeps the digits of both only if their magnitudes are similar. So each slice of
//! either is normalized by a power of two, to a root mean square near one.

use crate::cpu::simd::{MAX_LANES, Simd};

/// The number of inputs in a step: a Winograd pair, a plain pair and a Winograd pair. They lie a vector apart.
pub(crate) const STEP: usize = 6;
/// Inputs in a vector's worth of steps.
pub(crate) const BLOCK: usize = STEP * MAX_LANES;
/// Steps in a slice.
pub(crate) const SLICE: usize = 2 * MAX_LANES;
/// The vectors that a slice starts with: each output's scale, and its correction.
pub(crate) const HEADER: usize = 2;
/// This floor keeps a slice of zeros from dividing by zero.
const LEAST_SQUARE: f32 = 1e-30;

/// The vectors of a panel's first `steps` steps.
pub(crate) const fn vectors(steps: usize) -> usize {
    STEP * steps + HEADER * steps.div_ceil(SLICE)
}

/// Normalizes a slice of either operand into whole blocks of `to`. Returns its scale and its correction term.
#[inline(always)]
pub(crate) fn normalize<S: Simd>(s: S, values: &[f32], to: &mut [f32]) -> [f32; HEADER] {
    let mut squares = [s.splat(0.0); 2];
    for (values, to) in values.chunks(BLOCK).zip(to.chunks_exact_mut(BLOCK)) {
        for part in 0..STEP {
            let vector = s.read_padded(values.get(part * MAX_LANES..).unwrap_or_default());
            squares[part % 2] = s.fma(vector, vector, squares[part % 2]);
            s.write(&mut to[part * MAX_LANES..], vector);
        }
    }
    let square = (s.sum_lanes(s.add(squares[0], squares[1])) / values.len() as f32).max(LEAST_SQUARE);
    let exponent = (square.to_bits() >> 24) + 64;
    let (scale, inverse) = (f32::from_bits(exponent << 23), f32::from_bits((254 - exponent) << 23));
    let mut products = s.splat(0.0);
    for to in to.chunks_exact_mut(BLOCK).take(values.len().div_ceil(BLOCK)) {
        let mut parts = [s.splat(0.0); STEP];
        for (index, part) in parts.iter_mut().enumerate() {
            // Both operands negate one input, so that the correction terms of values with one sign cancel instead of
            // growing.
            *part =
                s.mul(s.read(&to[index * MAX_LANES..]), s.splat(if index == STEP - 1 { -inverse } else { inverse }));
            s.write(&mut to[index * MAX_LANES..], *part);
        }
        products = s.fma(parts[4], parts[5], s.fma(parts[0], parts[1], products));
    }
    [scale, -s.sum_lanes(products)]
}

/// Where the input `part` of a slice's step is among its normalized values.
#[inline(always)]
pub(crate) fn place(step: usize, part: usize) -> usize {
    step / MAX_LANES * BLOCK + part * MAX_LANES + step % MAX_LANES
}

/// Writes one output's weights to its lane of a panel.
#[inline(always)]
pub(super) fn fill_lane<S: Simd>(s: S, panel: &mut [u32], lane: usize, row: &[f32]) {
    let mut normalized = [0.0; STEP * SLICE];
    for (values, slice) in row.chunks(STEP * SLICE).zip(panel.chunks_mut(vectors(SLICE) * MAX_LANES)) {
        let header = normalize(s, values, &mut normalized);
        let weights = (0..STEP * SLICE).map(|at| normalized[place(at / STEP, at % STEP)]);
        for (vector, value) in slice.chunks_exact_mut(MAX_LANES).zip(header.into_iter().chain(weights)) {
            vector[lane] = value.to_bits();
        }
    }
}
