use std::arch::x86_64::*;

use super::traits::{Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq");
        found.then_some(Self(()))
    }

    /// As [`PairDots::load_byte_pairs`](super::PairDots::load_byte_pairs).
    #[inline(always)]
    pub(super) unsafe fn load_byte_pairs(self, from: *const i8) -> __m512 {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe { _mm512_castsi512_ps(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast()))) }
    }
}

impl Simd for Avx512 {
    type V = __m512;
    const LANES: usize = 16;
    const TILE_ROWS: usize = 8;
    const TILE_VECTORS: usize = 3;
    const SLICE: usize = 128;
    const ATTENTION_VECTORS: usize = 4;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq")]
        #[inline(never)]
        fn entered<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: only `detect` makes an `Avx512`, after finding these features.
        unsafe { entered(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn select_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
        }
        fn sqrt(a: __m512) -> __m512 { _mm512_sqrt_ps(a) }
        fn and(a: __m512, b: __m512) -> __m512 { _mm512_and_ps(a, b) }
        fn or(a: __m512, b: __m512) -> __m512 { _mm512_or_ps(a, b) }
        fn shift_left(a: __m512, bits: u32) -> __m512 {
            _mm512_castsi512_ps(_mm512_sll_epi32(_mm512_castps_si512(a), _mm_cvtsi32_si128(bits as i32)))
        }
        fn shift_right(a: __m512, bits: u32) -> __m512 {
            _mm512_castsi512_ps(_mm512_srl_epi32(_mm512_castps_si512(a), _mm_cvtsi32_si128(bits as i32)))
        }
        fn to_integers(a: __m512) -> __m512 { _mm512_castsi512_ps(_mm512_cvtps_epi32(a)) }
        fn to_floats(a: __m512) -> __m512 { _mm512_cvtepi32_ps(_mm512_castps_si512(a)) }
        fn in_order(a: __m512) -> __m512 { in_order(a) }
        fn fma_in_place(a: __m512, b: __m512, sum: __m512) -> __m512 { fma_in_place(a, b, sum) }
        fn sum_lanes(a: __m512) -> f32 { _mm512_reduce_add_ps(a) }
        fn max_lanes(a: __m512) -> f32 { _mm512_reduce_max_ps(a) }
        fn swap_lanes(a: __m512, distance: usize) -> __m512 {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            _mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(distance as i32)), a)
        }
    }

    #[inline(always)]
    unsafe fn load_splat<const AT: usize>(self, from: *const f32) -> __m512 {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe { load_splat::<AT>(from) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m512 {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const half::f16) -> __m512 {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const half::bf16) -> __m512 {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        self.shift_left(unsafe { _mm512_castsi512_ps(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))) }, 16)
    }

    #[inline(always)]
    unsafe fn store_i16(self, to: *mut i16, value: __m512) {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe { _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(value))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, value: __m512) {
        // SAFETY: `self` proves the instructions, and the caller the memory.
        unsafe { _mm512_storeu_ps(to, value) }
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn in_order(mut a: __m512) -> __m512 {
    // SAFETY: it is no instruction at all.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) a, options(nomem, nostack, preserves_flags)) };
    a
}

/// The compiler would choose `vbroadcastss`, which on Zen 4 takes an execution port from the additions and
/// multiplications.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn load_splat<const AT: usize>(from: *const f32) -> __m512 {
    let all;
    // SAFETY: it is an instruction of AVX-512F, and reads only the value that the caller vouches for.
    unsafe {
        std::arch::asm!(
            "vpbroadcastd {}, dword ptr [{} + {}]",
            out(zmm_reg) all,
            in(reg) from,
            const AT * size_of::<f32>(),
            options(readonly, nostack, preserves_flags),
        );
    }
    all
}

#[inline]
#[target_feature(enable = "avx512f")]
fn fma_in_place(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: it is an instruction of AVX-512F, which touches only these registers.
    unsafe {
        std::arch::asm!(
            "vfmadd231ps {}, {}, {}",
            inout(zmm_reg) sum,
            in(zmm_reg) a,
            in(zmm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}
