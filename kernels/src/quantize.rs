//! Group-wise weight quantization (int8 and int4) for the GPU and the reference.
//!
//! A weight is its integer level times its group's scale, rounded to the matmul's type. The scale is a float16 for
//! float16 and otherwise a bfloat16, so it has the range of the weights, and a GPU dequantizes with one multiplication.

use std::array::from_fn;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use half::{bf16, f16};

use crate::{Bits, Dtype, Offsets, QuantizedRows, QuantizedTensor, RowSource, Scales, Scheme, Tensor};

/// Adding this leaves the nearest integer in a float's last bits. Unlike `round`, the addition is vectorized
/// everywhere.
const WHOLE: f32 = (3 << 22) as f32;

/// Neighbouring weights of one output.
#[derive(Default)]
struct Group {
    scale: u16,
    levels: [i8; Bits::GROUP],
}

#[derive(Clone, Copy)]
pub(crate) struct Quantizer {
    pub(crate) bits: Bits,
    pub(crate) dtype: Dtype,
}

/// Floats that are quantized as they are read.
struct Source {
    quantizer: Quantizer,
    floats: Tensor,
}

impl RowSource for Source {
    fn read(&self, rows: Range<usize>, to: &mut QuantizedRows) -> io::Result<()> {
        let (quantizer, columns) = (self.quantizer, self.floats.columns());
        let (floats, zero) = (self.floats.select_rows(rows).to_dtype(quantizer.dtype).into_f32(), quantizer.zero());
        let groups = floats.chunks(columns).flat_map(|row| row.chunks(Bits::GROUP));
        let codes = to.codes.chunks_mut(columns).flat_map(|row| row.chunks_mut(Bits::GROUP));
        for ((floats, codes), scale) in groups.zip(codes).zip(&mut to.scales) {
            let mut weights = [0.0; Bits::GROUP];
            weights[..floats.len()].copy_from_slice(floats);
            let group = quantizer.group(&weights);
            codes.iter_mut().zip(group.levels).for_each(|(code, level)| *code = zero.wrapping_add_signed(level));
            *scale = quantizer.widen(group.scale);
        }
        Ok(())
    }
}

impl Quantizer {
    /// Its weights have yet to be rounded to the matmul's type.
    pub(crate) fn tensor(self, floats: &Tensor) -> QuantizedTensor {
        let scales = Scales::Float(if self.dtype == Dtype::F16 { Dtype::F16 } else { Dtype::Bf16 });
        let bits = if self.bits == Bits::Eight { 8 } else { 4 };
        let scheme = Scheme::integers(bits, self.zero(), Bits::GROUP, scales, Offsets::None);
        let source = Arc::new(Source { quantizer: self, floats: floats.clone() });
        QuantizedTensor::new(source, scheme, floats.rows(), floats.columns())
    }

    /// The code of the level zero.
    fn zero(self) -> u8 {
        self.max_level() as u8
    }

    /// The magnitude of the lowest level. The highest level is one less.
    fn max_level(self) -> f32 {
        if self.bits == Bits::Eight { 128.0 } else { 8.0 }
    }

    /// The candidate levels for the largest weight. One past the lowest level clips that weight and gives the others
    /// finer steps.
    fn peak_levels(self) -> [f32; 6] {
        match self.bits {
            Bits::Eight => [128.0, 127.0, 126.0, 125.0, 124.0, 123.0],
            Bits::Four => [8.0, 7.2, 7.6, 8.3, 8.6, 9.0],
        }
    }

    fn widen(self, scale: u16) -> f32 {
        if self.dtype == Dtype::F16 { f16::from_bits(scale).to_f32() } else { f32::from_bits(u32::from(scale) << 16) }
    }

    /// Converts a scale to 16 bits. It may round in either direction.
    fn narrow(self, scale: f32) -> u16 {
        if self.dtype == Dtype::F16 { f16::from_f32(scale).to_bits() } else { (scale.to_bits() >> 16) as u16 }
    }

    /// The next scale from `size` up, but never zero, and never so large that a level overflows.
    fn scale_from(self, size: f32) -> u16 {
        let most = if self.dtype == Dtype::F16 { f16::MAX.to_f32() } else { bf16::MAX.to_f32() };
        let size = size.min(most / self.max_level());
        let near = self.narrow(size);
        (near + u16::from(self.widen(near) < size)).max(1)
    }

    fn group(self, weights: &[f32; Bits::GROUP]) -> Group {
        // With the sign bit rotated to the end, floats sort by magnitude, and those that are not finite come last.
        let largest = weights.iter().map(|weight| weight.to_bits().rotate_left(1)).fold(0, u32::max);
        let largest = f32::from_bits(largest.rotate_right(1));
        if largest == 0.0 || !largest.is_finite() {
            return Group { scale: self.narrow(if largest == 0.0 { 0.0 } else { f32::NAN }), ..Group::default() };
        }
        // A power of two that brings the weights near one, where squares neither vanish nor overflow.
        let zoom = f32::from_bits((254 - (largest.abs().to_bits() >> 23).clamp(1, 253)) << 23);
        let (weights, sign) = (from_fn(|at| weights[at] * zoom), u16::from(largest > 0.0) << 15);
        let scales = self.peak_levels().into_iter().map(|level| sign | self.scale_from(largest.abs() / level));
        // The error is packed above its scale in one integer, so that the least is found without a branch.
        let rank = |scale| {
            u64::from(self.squared_error(&weights, self.widen(scale) * zoom).to_bits()) << 16 | u64::from(scale)
        };
        let best = scales.map(rank).fold(u64::MAX, u64::min) as u16;
        let inverse = (self.widen(best) * zoom).recip();
        Group { scale: best, levels: from_fn(|at| self.level(weights[at] * inverse).to_bits() as i8) }
    }

    /// The nearest level, plus [`WHOLE`].
    fn level(self, steps: f32) -> f32 {
        steps.clamp(-self.max_level(), self.max_level() - 1.0) + WHOLE
    }

    /// The quantization error. It includes the rounding to the matmul's type, which in bfloat16 is a third as coarse as
    /// int8's levels.
    fn squared_error(self, weights: &[f32; Bits::GROUP], scale: f32) -> f32 {
        // Veltkamp's split, which keeps as many of a float's leading bits as the type has.
        let splitter = match self.dtype {
            Dtype::F32 => 1.0,
            Dtype::Bf16 => 65_537.0,
            Dtype::F16 => 8193.0,
        };
        let (inverse, mut sums) = (scale.recip(), [0.0; 4]);
        for four in weights.as_chunks::<4>().0 {
            for (sum, weight) in sums.iter_mut().zip(four) {
                let exact = (self.level(weight * inverse) - WHOLE) * scale;
                let error = exact * splitter - (exact * splitter - exact) - weight;
                *sum += error * error;
            }
        }
        sums.iter().sum()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn each_quantizer() -> impl Iterator<Item = Quantizer> {
        let with = |bits| [Dtype::F32, Dtype::Bf16, Dtype::F16].map(|dtype| Quantizer { bits, dtype });
        [Bits::Eight, Bits::Four].into_iter().flat_map(with)
    }

    fn in_type(values: &[f32], dtype: Dtype) -> Vec<f32> {
        Tensor::new(values.to_vec(), 1).to_dtype(dtype).into_f32()
    }

    fn held(quantizer: Quantizer, weights: &[f32]) -> Vec<f32> {
        let tensor = quantizer.tensor(&Tensor::new(weights.to_vec(), weights.len()));
        in_type(&tensor.dequantize().unwrap().into_f32(), quantizer.dtype)
    }

    /// The weights after a round trip through llama.cpp's Q8_0 or Q4_0.
    fn held_by_peer(bits: Bits, weights: &[f32]) -> Vec<f32> {
        let group = |weights: &[f32]| {
            let largest = weights.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap();
            let (scale, most) = if bits == Bits::Eight { (largest / 127.0, 127.0) } else { (largest / -8.0, 7.0) };
            Vec::from_iter(weights.iter().map(|it| (it / scale).round().min(most) * f16::from_f32(scale).to_f32()))
        };
        weights.chunks(Bits::GROUP).flat_map(group).collect()
    }

    fn relative_error(held: &[f32], weights: &[f32]) -> f64 {
        let errors = held.iter().zip(weights).map(|(&held, &weight)| (f64::from(held) - f64::from(weight)).powi(2));
        (errors.sum::<f64>() / weights.iter().map(|&weight| f64::from(weight).powi(2)).sum::<f64>()).sqrt()
    }

    /// Random weights. Each is the mean of `terms` uniform values in `-1..1`, raised to an odd `power`.
    fn random_weights(terms: usize, power: i32, size: f32, dtype: Dtype) -> Vec<f32> {
        let rng = &mut StdRng::seed_from_u64(1);
        let mean = |_| (0..terms).map(|_| rng.random_range(-1.0..1.0)).sum::<f32>() / terms as f32;
        in_type(&Vec::from_iter((0..1 << 14).map(mean).map(|mean| mean.powi(power) * size)), dtype)
    }

    #[test]
    fn the_error_is_below_that_of_llama_cpp_for_flat_bell_shaped_and_long_tailed_weights() {
        for quantizer @ Quantizer { bits, dtype } in each_quantizer() {
            for (terms, power) in [(1, 1), (12, 1), (3, 3)] {
                let weights = random_weights(terms, power, 0.3, dtype);
                let [ours, peers] = [held(quantizer, &weights), held_by_peer(bits, &weights)];
                let ratio = relative_error(&ours, &weights) / relative_error(&peers, &weights);
                assert!(ratio < 0.99, "{ratio} for {bits:?}, {dtype:?}, {terms} terms and the power {power}");
            }
        }
    }

    #[test]
    fn tiny_and_huge_weights_are_held_about_as_well_as_others() {
        for quantizer @ Quantizer { bits, dtype } in each_quantizer() {
            let error = |size| {
                let weights = random_weights(1, 1, size, dtype);
                relative_error(&held(quantizer, &weights), &weights)
            };
            let sizes = if dtype == Dtype::F16 { [1e-6, 1e-4, 65_504.0] } else { [1e-37, 1e-30, bf16::MAX.to_f32()] };
            for size in sizes {
                assert!(error(size) < 1.5 * error(1.0), "{} at {size} for {bits:?} and {dtype:?}", error(size));
            }
        }
    }

    #[test]
    fn zeros_stay_zeros_and_a_weight_that_is_not_finite_spoils_its_group_alone() {
        for quantizer in each_quantizer() {
            for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let mut weights = [0.0; 70];
                (weights[40], weights[41], weights[69]) = (bad, 1.0, -0.5);
                let held = held(quantizer, &weights);
                assert!(held[32..64].iter().all(|weight| weight.is_nan()));
                assert_eq!([&held[..32], &held[64..70]], [&weights[..32], &weights[64..]]);
            }
        }
    }
}
