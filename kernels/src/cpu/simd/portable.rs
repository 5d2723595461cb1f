//! Plain Rust on four lanes, which the compiler turns into whatever the target's baseline has.

use super::{Dots, ROUNDER, Simd};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

type Lanes = [f32; 4];

#[inline(always)]
fn lanes(lane: impl Fn(usize) -> f32) -> Lanes {
    [lane(0), lane(1), lane(2), lane(3)]
}

/// It has no branches, so that four conversions become a few vector instructions.
#[inline(always)]
pub(crate) fn widen_f16(bits: u16) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    let magnitude = u32::from(bits & 0x7fff) << 13;
    let not_finite = if magnitude >= 0x7c00 << 13 { 0xff << 23 } else { 0 };
    let finite = (f32::from_bits(magnitude) * REBIAS).to_bits();
    f32::from_bits(finite | not_finite | u32::from(bits & 0x8000) << 16)
}

impl Simd for Portable {
    type V = Lanes;
    const LANES: usize = 4;
    const TILE_ROWS: usize = 3;
    const TILE_VECTORS: usize = 3;
    const SLICE: usize = 128;
    const ATTENTION_VECTORS: usize = 2;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; 4]
    }

    #[inline(always)]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        lanes(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: Lanes, b: Lanes) -> Lanes {
        lanes(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: Lanes, b: Lanes) -> Lanes {
        lanes(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn div(self, a: Lanes, b: Lanes) -> Lanes {
        lanes(|i| a[i] / b[i])
    }

    /// It rounds twice, because a fused multiply-add would be a library call on processors that lack the instruction.
    #[inline(always)]
    fn fma(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        lanes(|i| a[i] * b[i] + c[i])
    }

    #[inline(always)]
    fn max(self, a: Lanes, b: Lanes) -> Lanes {
        lanes(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn min(self, a: Lanes, b: Lanes) -> Lanes {
        lanes(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    #[inline(always)]
    fn select_less(self, a: Lanes, b: Lanes, then: Lanes, otherwise: Lanes) -> Lanes {
        lanes(|i| if a[i] < b[i] { then[i] } else { otherwise[i] })
    }

    #[inline(always)]
    fn sqrt(self, a: Lanes) -> Lanes {
        lanes(|i| a[i].sqrt())
    }

    #[inline(always)]
    fn and(self, a: Lanes, b: Lanes) -> Lanes {
        lanes(|i| f32::from_bits(a[i].to_bits() & b[i].to_bits()))
    }

    #[inline(always)]
    fn or(self, a: Lanes, b: Lanes) -> Lanes {
        lanes(|i| f32::from_bits(a[i].to_bits() | b[i].to_bits()))
    }

    #[inline(always)]
    fn shift_left(self, a: Lanes, bits: u32) -> Lanes {
        lanes(|i| f32::from_bits(a[i].to_bits() << bits))
    }

    #[inline(always)]
    fn shift_right(self, a: Lanes, bits: u32) -> Lanes {
        lanes(|i| f32::from_bits(a[i].to_bits() >> bits))
    }

    #[inline(always)]
    fn to_integers(self, a: Lanes) -> Lanes {
        lanes(|i| f32::from_bits(a[i] as i32 as u32))
    }

    #[inline(always)]
    fn to_floats(self, a: Lanes) -> Lanes {
        lanes(|i| a[i].to_bits() as i32 as f32)
    }

    #[inline(always)]
    fn sum_lanes(self, a: Lanes) -> f32 {
        (a[0] + a[2]) + (a[1] + a[3])
    }

    #[inline(always)]
    fn max_lanes(self, a: Lanes) -> f32 {
        a[0].max(a[2]).max(a[1].max(a[3]))
    }

    #[inline(always)]
    fn swap_lanes(self, a: Lanes, distance: usize) -> Lanes {
        lanes(|i| a[i ^ distance])
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Lanes {
        // SAFETY: the caller promises four values.
        unsafe { from.cast::<Lanes>().read() }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const half::f16) -> Lanes {
        // SAFETY: the caller promises four values.
        let bits = unsafe { from.cast::<[u16; 4]>().read() };
        lanes(|i| widen_f16(bits[i]))
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const half::bf16) -> Lanes {
        // SAFETY: the caller promises four values.
        let bits = unsafe { from.cast::<[u16; 4]>().read() };
        lanes(|i| f32::from_bits(u32::from(bits[i]) << 16))
    }

    #[inline(always)]
    unsafe fn store_i16(self, to: *mut i16, value: Lanes) {
        // SAFETY: the caller promises room for four values.
        unsafe { to.cast::<[i16; 4]>().write(value.map(|lane| (lane + ROUNDER).to_bits() as i16)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, value: Lanes) {
        // SAFETY: the caller promises room for four values.
        unsafe { to.cast::<Lanes>().write(value) }
    }
}

impl Dots for Portable {
    type S = Self;
    const SUMS_HALVES: bool = false;
    const WEIGHT_OFFSET: f32 = 0.0;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        Simd::enter(self, work)
    }

    #[inline(always)]
    fn dot(self, sums: Lanes, weights: Lanes, activations: Lanes) -> Lanes {
        let byte = |word: f32, at: usize| i32::from((word.to_bits() >> (8 * at)) as i8);
        let products = |i: usize| (0..4).map(|at| byte(weights[i], at) * byte(activations[i], at)).sum::<i32>();
        lanes(|i| f32::from_bits(sums[i].to_bits().wrapping_add_signed(products(i))))
    }

    #[inline(always)]
    fn total(self, sums: Lanes) -> Lanes {
        self.to_floats(sums)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_float16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (ours, exact) = (super::widen_f16(bits), half::f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == exact.to_bits() || (ours.is_nan() && exact.is_nan()), "{bits:#x}");
        }
    }
}
