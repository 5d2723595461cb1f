//! Panels of floats, two inputs at a time.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::Pod;
use half::{bf16, f16};

use crate::cpu::simd::{Simd, widen_f16};
use crate::cpu::thread_pool::ThreadPool;
use crate::{Dtype, Tensor, Values};

/// A type that weights are stored in.
pub(crate) trait Weight: Pod + Sync + Into<f32> {
    /// Where a lane's weight for the first (`which` 0) or second input sits among the `2 * lanes` of a pair.
    #[inline(always)]
    fn place(lanes: usize, lane: usize, which: usize) -> usize {
        which * lanes + lane
    }

    /// # Safety
    /// `pair` is readable for `2 * LANES` values, and `which` is 0 or 1.
    unsafe fn load<S: Simd>(s: S, pair: *const Self, which: usize) -> S::V;
}

impl Weight for f32 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, pair: *const f32, which: usize) -> S::V {
        // SAFETY: within the caller's `2 * LANES` values.
        unsafe { s.load(pair.add(which * S::LANES)) }
    }
}

impl Weight for f16 {
    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, pair: *const f16, which: usize) -> S::V {
        // SAFETY: within the caller's `2 * LANES` values.
        unsafe { s.load_f16(pair.add(which * S::LANES)) }
    }
}

impl Weight for bf16 {
    /// Both of a lane's weights share 32 bits, so one shift or mask widens a whole vector.
    #[inline(always)]
    fn place(_: usize, lane: usize, which: usize) -> usize {
        2 * lane + which
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(s: S, pair: *const bf16, which: usize) -> S::V {
        // SAFETY: the caller's `2 * LANES` values are `LANES` words, and start on one.
        s.bf16_of_pairs(unsafe { s.load(pair.cast()) }, which)
    }
}

/// Writes `rows` to the lanes from `first_lane` on.
pub(super) fn fill<T: Copy, W: Weight>(
    panel: &mut [u32],
    [lanes, inputs]: [usize; 2],
    first_lane: usize,
    rows: &[T],
    convert: impl Fn(T) -> W,
) {
    // A chunk of the panel this long stays in the L1 cache while each row is written into it.
    const CHUNK: usize = 128;
    for (index, chunk) in bytemuck::cast_slice_mut::<_, W>(panel).chunks_mut(CHUNK * lanes).enumerate() {
        for (lane, row) in (first_lane..).zip(rows.chunks_exact(inputs)) {
            let [first, second] = [0, 1].map(|which| W::place(lanes, lane, which));
            for (pair, two) in chunk.chunks_exact_mut(2 * lanes).zip(row[index * CHUNK..].chunks(2)) {
                pair[first] = convert(two[0]);
                pair[second] = two.get(1).map_or_else(W::zeroed, |&value| convert(value));
            }
        }
    }
}

pub(super) fn read_lane<W: Weight>(lanes: usize, panel: &[u32], lane: usize, to: &mut [f32]) {
    for (two, pair) in to.chunks_mut(2).zip(bytemuck::cast_slice::<_, W>(panel).chunks_exact(2 * lanes)) {
        for (which, value) in two.iter_mut().enumerate() {
            *value = pair[W::place(lanes, lane, which)].into();
        }
    }
}

/// Whether the type `held` represents every value of a float32 part exactly.
pub(super) fn fit(pool: &ThreadPool, part: &Tensor, held: Dtype) -> bool {
    const CHUNK: usize = 1 << 16;
    fn keeps(values: &[f32], cut: impl Fn(f32) -> f32) -> bool {
        values.iter().fold(true, |all, &value| all & (cut(value).to_bits() == value.to_bits()))
    }
    let fits = AtomicBool::new(true);
    let Values::F32(values) = part.values() else { unreachable!("only float32 is narrowed") };
    pool.run(values.len().div_ceil(CHUNK), |index, _| {
        let values = &values[index * CHUNK..values.len().min((index + 1) * CHUNK)];
        let kept = || match held {
            Dtype::F16 => keeps(values, |value| widen_f16(cut_to_f16(value).to_bits())),
            _ => keeps(values, |value| f32::from_bits(value.to_bits() & !0xffff)),
        };
        if fits.load(Relaxed) && !kept() {
            fits.store(false, Relaxed);
        }
    });
    fits.into_inner()
}

/// Truncates, which is correct only for a value that bfloat16 represents exactly.
#[inline(always)]
pub(super) fn cut_to_bf16(value: f32) -> bf16 {
    bf16::from_bits((value.to_bits() >> 16) as u16)
}

/// Truncates, which is much quicker than rounding but correct only for a finite value that float16 represents exactly.
#[inline(always)]
pub(super) fn cut_to_f16(value: f32) -> f16 {
    let (magnitude, least_normal) = (value.abs(), f16::MIN_POSITIVE.to_f32_const());
    // Adding the least normal number moves a subnormal one's digits to where the type keeps them.
    let (shifted, exponent) = if magnitude < least_normal { (magnitude + least_normal, 113) } else { (magnitude, 112) };
    let bits = (shifted.to_bits() >> 13).wrapping_sub(exponent << 10);
    f16::from_bits((bits & 0x7fff | value.to_bits() >> 16 & 0x8000) as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_narrow_type_has_exactly_is_cut_to_it() {
        let fits = |values: &[f32], held| fit(&ThreadPool::new(1).unwrap(), &Tensor::new(values.to_vec(), 1), held);
        let finite: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|value| value.is_finite()).collect();
        assert!(finite.iter().all(|value| cut_to_f16(value.to_f32()).to_bits() == value.to_bits()));
        let mut values: Vec<f32> = finite.repeat(3).into_iter().map(f16::to_f32).collect();
        assert!(fits(&values, Dtype::F16) && !fits(&values, Dtype::Bf16));
        for stranger in [0.1, 65_536.0, 131_072.0, 1e-30, 2e-8, 1.0 + 1.0 / 2048.0] {
            *values.last_mut().unwrap() = stranger;
            assert!(!fits(&values, Dtype::F16), "{stranger}");
        }
        assert!(fits(&[0.0, -1.5, 131_072.0], Dtype::Bf16));
    }
}
