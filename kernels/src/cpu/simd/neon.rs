//! Arm's NEON vectors and int8 dot products. Stable Rust has no intrinsics for `fcvtl` and `sdot`.
//!
//! The dot products are not marked `pure`, or the compiler would reorder them and run out of registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::traits::{Dots, Simd, intrinsics};

type V = float32x4_t;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

impl Simd for Neon {
    type V = V;
    const LANES: usize = 4;
    /// With eight rows, widening bfloat16 would take the last register.
    const TILE_ROWS: usize = 7;
    const TILE_VECTORS: usize = 3;
    const SLICE: usize = 256;
    const ATTENTION_VECTORS: usize = 4;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn max(self, a: V, b: V) -> V {
        // `fmax` would give the NaN, and `fmaxnm` the number, whichever side it is on.
        self.select_less(b, a, a, b)
    }

    #[inline(always)]
    fn min(self, a: V, b: V) -> V {
        self.select_less(a, b, a, b)
    }

    intrinsics! {
        fn splat(value: f32) -> V { vdupq_n_f32(value) }
        fn add(a: V, b: V) -> V { vaddq_f32(a, b) }
        fn sub(a: V, b: V) -> V { vsubq_f32(a, b) }
        fn mul(a: V, b: V) -> V { vmulq_f32(a, b) }
        fn div(a: V, b: V) -> V { vdivq_f32(a, b) }
        fn fma(a: V, b: V, c: V) -> V { vfmaq_f32(c, a, b) }
        fn select_less(a: V, b: V, then: V, otherwise: V) -> V { vbslq_f32(vcltq_f32(a, b), then, otherwise) }
        fn sqrt(a: V) -> V { vsqrtq_f32(a) }
        fn sum_lanes(a: V) -> f32 { vaddvq_f32(a) }
        fn max_lanes(a: V) -> f32 { vmaxvq_f32(a) }
        fn swap_lanes(a: V, distance: usize) -> V { if distance == 1 { vrev64q_f32(a) } else { vextq_f32::<2>(a, a) } }
        fn to_integers(a: V) -> V { vreinterpretq_f32_s32(vcvtnq_s32_f32(a)) }
        fn to_floats(a: V) -> V { vcvtq_f32_s32(vreinterpretq_s32_f32(a)) }
        fn and(a: V, b: V) -> V { vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b))) }
        fn or(a: V, b: V) -> V { vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b))) }
        fn shift_left(a: V, bits: u32) -> V {
            vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(a), vdupq_n_s32(bits as i32)))
        }
        fn shift_right(a: V, bits: u32) -> V {
            vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(a), vdupq_n_s32(-(bits as i32))))
        }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> V {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe { vld1q_f32(from) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const half::f16) -> V {
        let wide;
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe {
            let narrow = vld1_u16(from.cast());
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack));
        }
        wide
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const half::bf16) -> V {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn store_i16(self, to: *mut i16, value: V) {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe { vst1_s16(to, vmovn_s32(vcvtnq_s32_f32(value))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, value: V) {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe { vst1q_f32(to, value) }
    }
}

impl Dots for Neon {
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

    /// No byte is -128, so two products together fit 16 bits.
    #[inline(always)]
    fn dot(self, mut sums: V, weights: V, activations: V) -> V {
        // SAFETY: `self` proves the instructions. None of them touches memory.
        unsafe {
            asm!(
                "smull {low:v}.8h, {weights:v}.8b, {activations:v}.8b",
                "smull2 {high:v}.8h, {weights:v}.16b, {activations:v}.16b",
                "addp {low:v}.8h, {low:v}.8h, {high:v}.8h",
                "sadalp {sums:v}.4s, {low:v}.8h",
                sums = inout(vreg) sums,
                weights = in(vreg) weights,
                activations = in(vreg) activations,
                low = out(vreg) _,
                high = out(vreg) _,
                options(nomem, nostack),
            );
        }
        sums
    }

    #[inline(always)]
    fn total(self, sums: V) -> V {
        self.to_floats(sums)
    }
}

/// NEON with `sdot`, which nearly every processor from Armv8.2 on has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dotprod(Neon);

impl Dotprod {
    pub(super) fn detect(simd: Neon) -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(simd))
    }
}

impl Dots for Dotprod {
    type S = Neon;
    const SUMS_HALVES: bool = false;
    const WEIGHT_OFFSET: f32 = 0.0;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn entered<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: only `detect` makes a `Dotprod`, after finding this feature.
        unsafe { entered(work) }
    }

    #[inline(always)]
    fn dot(self, sums: V, weights: V, activations: V) -> V {
        /// Taking one lane spares the instruction that would copy it to the others.
        #[inline]
        #[target_feature(enable = "dotprod")]
        fn sdot(mut sums: V, weights: V, four: f32) -> V {
            // SAFETY: the function has the instruction, and it touches no memory.
            unsafe {
                asm!(
                    "sdot {:v}.4s, {:v}.16b, {:v}.4b[0]",
                    inout(vreg) sums,
                    in(vreg) weights,
                    in(vreg) four,
                    options(nomem, nostack),
                );
            }
            sums
        }
        // SAFETY: `self` proves the instructions.
        unsafe { sdot(sums, weights, vgetq_lane_f32::<0>(activations)) }
    }

    #[inline(always)]
    fn total(self, sums: V) -> V {
        self.0.total(sums)
    }
}
