//! Panels of int8 or int4 weights, a quantization group of inputs at a time.
//!
//! A *slice* has as many groups as a vector has lanes, and starts with their scales, in bfloat16. In a group's vectors
//! each lane has four of its output's weights, a byte each; with four bits, the bytes' upper halves have four more.

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;

use super::floats::cut_to_bf16;
use crate::Bits;
use crate::cpu::quantize::{self, GROUP, QUADS};
use crate::cpu::simd::{Dots, MAX_LANES, Simd, vectorized};

pub(crate) const fn group_vectors(bits: Bits) -> usize {
    match bits {
        Bits::Eight => QUADS,
        Bits::Four => QUADS / 2,
    }
}

/// The vectors of a panel's first `groups` groups.
pub(crate) const fn vectors(bits: Bits, groups: usize) -> usize {
    groups * group_vectors(bits) + scale_vectors(groups)
}

/// The vectors that the scales of a slice of `groups` groups take.
pub(crate) const fn scale_vectors(groups: usize) -> usize {
    groups.div_ceil(2)
}

/// The zero point: what is added to a weight before it is stored.
#[inline(always)]
pub(crate) fn offset<D: Dots>(bits: Bits) -> f32 {
    match bits {
        Bits::Eight => D::WEIGHT_OFFSET,
        Bits::Four => 8.0,
    }
}

/// Quantizes one output's weights, and writes them to its lane of a panel.
#[inline(always)]
pub(super) fn fill_lane<D: Dots>(d: D, bits: Bits, panel: &mut [u32], lane: usize, smoothed: &[f32]) {
    let (s, lanes, groups) = (d.simd(), D::S::LANES, smoothed.len() / GROUP);
    let mut rotated = [s.splat(0.0); GROUP];
    let (mut words, mut scales) = ([[0.0; MAX_LANES]; QUADS], [0.0; MAX_LANES]);
    for first in (0..groups).step_by(lanes) {
        quantize::gather(s, smoothed, first, &mut rotated);
        let (quads, scale) = quantize::weights(d, bits, offset::<D>(bits), &rotated);
        s.write(&mut scales, scale);
        for (index, words) in words.iter_mut().enumerate().take(group_vectors(bits)) {
            match bits {
                Bits::Eight => s.write(words, quads[index]),
                Bits::Four => s.write(words, s.or(quads[2 * index], s.shift_left(quads[2 * index + 1], 4))),
            }
        }
        let (count, slice) = (lanes.min(groups - first), &mut panel[vectors(bits, first) * lanes..]);
        let (held_scales, held) = slice.split_at_mut(scale_vectors(count) * lanes);
        for (group, held) in held.chunks_exact_mut(group_vectors(bits) * lanes).take(count).enumerate() {
            cast_slice_mut(held_scales)[group * lanes + lane] = cut_to_bf16(scales[group]);
            for (vector, words) in held.chunks_exact_mut(lanes).zip(&words) {
                vector[lane] = words[group].to_bits();
            }
        }
    }
}

/// Dequantizes one lane's weights, which are still smoothed.
pub(super) fn read_lane<D: Dots>(d: D, bits: Bits, panel: &[u32], lane: usize, to: &mut [f32]) {
    let (s, lanes, groups) = (d.simd(), D::S::LANES, to.len().div_ceil(GROUP));
    for first in (0..groups).step_by(lanes) {
        let mut values = [[0.0; MAX_LANES]; GROUP];
        let (count, slice) = (lanes.min(groups - first), &panel[vectors(bits, first) * lanes..]);
        let (scales, held) = slice.split_at(scale_vectors(count) * lanes);
        for (group, held) in held.chunks_exact(group_vectors(bits) * lanes).take(count).enumerate() {
            let scale = cast_slice::<_, bf16>(scales)[group * lanes + lane].to_f32();
            for (index, values) in values.iter_mut().enumerate() {
                let byte = |vector: usize| (held[vector * lanes + lane] >> (8 * (index % 4))) as u8;
                let whole = match bits {
                    Bits::Eight => byte(index / 4).wrapping_sub(offset::<D>(bits) as u8) as i8,
                    Bits::Four => (byte(index / 8) >> (index & 4) & 15) as i8 - 8,
                };
                values[group] = f32::from(whole) * scale;
            }
        }
        vectorized!(s, quantize::scatter(s, &mut values, first, to));
    }
}
