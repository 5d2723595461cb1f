//! The paged KV cache, in which reading what was never stored panics.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use super::math::rounded;
use crate::{CacheSlot, Heads, KvCacheShape, KvCodes};

pub struct KvCache {
    pub(super) shape: KvCacheShape,
    /// What each block holds: for each slot and offset, the key heads and then the value heads.
    pub(super) blocks: HashMap<usize, HashMap<(CacheSlot, usize), Vec<f32>>>,
}

impl KvCache {
    /// What one position's key heads and value heads are, once they have been stored.
    pub(super) fn stored(&self, heads: Heads, mut all: Vec<f32>) -> Vec<f32> {
        let Some(codes) = self.shape.codes else { return rounded(all, self.shape.dtype) };
        let (keys, values) = all.split_at_mut(heads.num_kv_heads * heads.head_dim);
        for key in keys.chunks_mut(heads.head_dim) {
            let (value, key) = key.split_at_mut(heads.key_scale_start());
            round_to_codes(value, codes);
            let distances = (0..key.len().max(1).ilog2()).map(|step| 1 << step);
            distances.clone().for_each(|distance| butterflies(key, distance));
            round_to_codes(key, codes);
            // Each step is its own inverse. With the key turned back, queries need no rotation.
            distances.rev().for_each(|distance| butterflies(key, distance));
        }
        values.chunks_mut(heads.value_dim).for_each(|value| round_to_codes(value, codes));
        all
    }
}

fn butterflies(key: &mut [f32], distance: usize) {
    for run in key.chunks_exact_mut(2 * distance) {
        for low in 0..distance {
            let (a, b) = (run[low], run[low + distance]);
            (run[low], run[low + distance]) = ((a + b) * FRAC_1_SQRT_2, (a - b) * FRAC_1_SQRT_2);
        }
    }
}

fn round_to_codes(numbers: &mut [f32], codes: KvCodes) {
    if numbers.iter().any(|number| !number.is_finite()) {
        return numbers.fill(f32::NAN);
    }
    let exact = numbers.iter().map(|number| number.abs() / codes.largest()).fold(KvCodes::LEAST_SCALE, f32::max);
    let scale = f32::from_bits(exact.to_bits().next_multiple_of(1 << 16));
    for number in numbers {
        let scaled = *number / scale;
        let step = codes.float().map_or(1.0, |(mantissa, least_normal)| {
            libm::ldexpf(1.0, libm::ilogbf(scaled.abs().max(least_normal)) - mantissa as i32)
        });
        *number = (scaled / step).round_ties_even() * step * scale;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;

    fn stored(codes: KvCodes, heads: Heads, all: &[f32]) -> Vec<f32> {
        let shape = KvCacheShape { blocks: 1, groups: vec![vec![heads]], dtype: Dtype::F16, codes: Some(codes) };
        KvCache { shape, blocks: HashMap::new() }.stored(heads, all.to_vec())
    }

    fn error(got: &[f32], exact: &[f32]) -> f32 {
        (got.iter().zip(exact).map(|(got, exact)| (got - exact).powi(2)).sum::<f32>() / got.len() as f32).sqrt()
    }

    #[test]
    fn each_format_rounds_to_its_own_numbers_with_ties_to_even() {
        for (codes, exact, expected) in [
            (KvCodes::Int8, [-127.0, 2.5, 3.5, 0.4, 100.6], [-127.0, 2.0, 4.0, 0.0, 101.0]),
            (KvCodes::E4m3, [448.0, 17.0, -19.0, 0.0021, 300.0], [448.0, 16.0, -20.0, 1.0 / 512.0, 288.0]),
            (KvCodes::E5m2, [57_344.0, 9.0, -11.0, 2e-5, 300.0], [57_344.0, 8.0, -12.0, 1.0 / 65_536.0, 320.0]),
        ] {
            assert_eq!(stored(codes, Heads::new(1, 1, 5), &exact.repeat(2))[5..], expected);
        }
    }

    #[test]
    fn an_outlier_costs_a_key_a_fraction_of_what_it_costs_a_value() {
        let mut head = Vec::from_iter((0..128).map(|at| (at as f32).sin()));
        head[77] = 100.0;
        let got = stored(KvCodes::Int8, Heads::new(1, 1, 128), &head.repeat(2));
        assert!(8.0 * error(&got[..128], &head) < error(&got[128..], &head));
    }

    #[test]
    fn a_latents_value_keeps_its_precision_beside_a_large_rope_key() {
        let latent = Vec::from_iter((0..576).map(|at| (at as f32).sin() * if at < 512 { 1.0 } else { 1000.0 }));
        let got = stored(KvCodes::Int8, Heads { value_dim: 512, latent: true, ..Heads::new(1, 1, 576) }, &latent);
        assert!(error(&got[..512], &latent) < 0.003);
    }
}
