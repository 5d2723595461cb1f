//! Panels of float32 weights for Winograd's inner product, which trades a multiplication for two additions:
//!
//! `a·v + b·w = (a + w)(b + v) - a·b - v·w`
//!
//! The sum of the `a·b` is the row's alone, and that of the `v·w` the output's, so each is computed once. A processor
//! whose adders work beside its multipliers is kept busiest if two of every three pairs of inputs are *crossed* so.
//!
//! Adding an activation to a weight keeps the digits of both only if they are of a size. So each slice of either is
//! scaled by a power of two, to a root mean square near one.

use crate::cpu::simd::{MAX_LANES, Simd};

/// Inputs in a step: a crossed pair, a plain one, and a crossed one. They lie a vector apart.
pub(crate) const STEP: usize = 6;
/// Inputs in a vector's worth of steps.
pub(crate) const BLOCK: usize = STEP * MAX_LANES;
/// Steps in a slice.
pub(crate) const SLICE: usize = 2 * MAX_LANES;
/// The vectors that a slice starts with: each output's scale, and its correction.
pub(crate) const HEADER: usize = 2;
/// No slice divides by zero.
const LEAST_SQUARE: f32 = 1e-30;

/// The vectors of a panel's first `steps` steps.
pub(crate) const fn vectors(steps: usize) -> usize {
    STEP * steps + HEADER * steps.div_ceil(SLICE)
}

/// Scales a slice of either operand into whole blocks of `to`. Returns its scale, and what crossing adds, negated.
#[inline(always)]
pub(crate) fn balance<S: Simd>(s: S, values: &[f32], to: &mut [f32]) -> [f32; HEADER] {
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
            // Both operands negate one input, so that the crossed products of values with one sign do not pile up.
            *part =
                s.mul(s.read(&to[index * MAX_LANES..]), s.splat(if index == STEP - 1 { -inverse } else { inverse }));
            s.write(&mut to[index * MAX_LANES..], *part);
        }
        products = s.fma(parts[4], parts[5], s.fma(parts[0], parts[1], products));
    }
    [scale, -s.sum_lanes(products)]
}

/// Where the input `part` of a slice's step is among its balanced values.
#[inline(always)]
pub(crate) fn place(step: usize, part: usize) -> usize {
    step / MAX_LANES * BLOCK + part * MAX_LANES + step % MAX_LANES
}

/// Writes one output's weights to its lane of a panel.
#[inline(always)]
pub(super) fn fill_lane<S: Simd>(s: S, panel: &mut [u32], lane: usize, row: &[f32]) {
    let mut balanced = [0.0; STEP * SLICE];
    for (values, slice) in row.chunks(STEP * SLICE).zip(panel.chunks_mut(vectors(SLICE) * MAX_LANES)) {
        let header = balance(s, values, &mut balanced);
        let weights = (0..STEP * SLICE).map(|at| balanced[place(at / STEP, at % STEP)]);
        for (vector, value) in slice.chunks_exact_mut(MAX_LANES).zip(header.into_iter().chain(weights)) {
            vector[lane] = value.to_bits();
        }
    }
}
