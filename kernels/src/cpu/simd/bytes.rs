//! The primitives that unpack weights which were saved quantized.

use super::isa::{Isa, with_dots};
use super::portable::{Portable, widen_f16};
use super::traits::{Dots, Simd};

pub(crate) trait Bytes: Simd {
    /// Whether it multiplies bytes faster than floats.
    const MULTIPLIES_BYTES: bool = true;

    /// Extends a signed byte to each lane's 32 bits.
    ///
    /// # Safety
    /// `from` is readable for `LANES` bytes.
    unsafe fn load_bytes(self, from: *const u8) -> Self::V;
    /// Extends a signed byte to 16 bits for each lane, shifts and masks those, and reads them as float16.
    ///
    /// # Safety
    /// `from` is readable for `LANES` bytes.
    unsafe fn load_fp8(self, from: *const u8, shift: u32, mask: u16) -> Self::V;
    /// Narrows each lane's 32-bit integer, which must fit, to a signed byte.
    ///
    /// # Safety
    /// `to` is writable for `LANES` bytes.
    unsafe fn store_bytes(self, to: *mut u8, integers: Self::V);
    /// Replaces each byte, which is below 16, by that entry of the table.
    fn shuffle_bytes(self, table: &[u8; 16], indices: Self::V) -> Self::V;
    /// Replaces each lane, which is an integer below 16, by that entry of the table.
    fn shuffle_floats(self, table: &[f32; 16], indices: Self::V) -> Self::V;
    /// Adds the products of each lane's four signed bytes to its 32-bit sum. No activation is -128.
    fn dot_signed(self, sums: Self::V, weights: Self::V, activations: Self::V) -> Self::V;
}

impl Isa {
    pub(crate) fn multiplies_bytes(self) -> bool {
        fn of<D: Dots<S: Bytes>>(_: D) -> bool {
            D::S::MULTIPLIES_BYTES
        }
        with_dots!(self, |d| of(d))
    }

    pub(crate) fn sums_halves(self) -> bool {
        fn of<D: Dots>(_: D) -> bool {
            D::SUMS_HALVES
        }
        with_dots!(self, |d| of(d))
    }

    /// Whether its dot product takes weights of all eight bits as unsigned.
    pub(crate) fn takes_unsigned(self) -> bool {
        fn of<D: Dots>(_: D) -> bool {
            D::WEIGHT_OFFSET != 0.0 && !D::SUMS_HALVES
        }
        with_dots!(self, |d| of(d))
    }
}

impl Bytes for Portable {
    const MULTIPLIES_BYTES: bool = false;

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> [f32; 4] {
        // SAFETY: the caller promises four bytes.
        unsafe { from.cast::<[i8; 4]>().read() }.map(|byte| f32::from_bits(byte as u32))
    }

    #[inline(always)]
    unsafe fn load_fp8(self, from: *const u8, shift: u32, mask: u16) -> [f32; 4] {
        // SAFETY: the caller promises four bytes.
        unsafe { from.cast::<[i8; 4]>().read() }.map(|byte| widen_f16((byte as u16) << shift & mask))
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8, integers: [f32; 4]) {
        // SAFETY: the caller promises room for four bytes.
        unsafe { to.cast::<[u8; 4]>().write(integers.map(|lane| lane.to_bits() as u8)) }
    }

    #[inline(always)]
    fn shuffle_bytes(self, table: &[u8; 16], indices: [f32; 4]) -> [f32; 4] {
        bytemuck::cast(bytemuck::cast::<_, [u8; 16]>(indices).map(|index| table[usize::from(index % 16)]))
    }

    #[inline(always)]
    fn shuffle_floats(self, table: &[f32; 16], indices: [f32; 4]) -> [f32; 4] {
        indices.map(|index| table[index.to_bits() as usize % 16])
    }

    #[inline(always)]
    fn dot_signed(self, sums: [f32; 4], weights: [f32; 4], activations: [f32; 4]) -> [f32; 4] {
        self.dot(sums, weights, activations)
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::super::traits::intrinsics;
    use super::super::{Avx2, Avx512, Simd};
    use super::Bytes;

    impl Bytes for Avx2 {
        #[inline(always)]
        unsafe fn load_bytes(self, from: *const u8) -> __m256 {
            // SAFETY: `self` proves the instructions, and the caller the memory.
            unsafe { _mm256_castsi256_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))) }
        }

        #[inline(always)]
        unsafe fn load_fp8(self, from: *const u8, shift: u32, mask: u16) -> __m256 {
            // SAFETY: `self` proves the instructions, and the caller the memory.
            unsafe {
                let shifted = _mm_sll_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), _mm_cvtsi32_si128(shift as i32));
                _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(mask as i16)))
            }
        }

        #[inline(always)]
        unsafe fn store_bytes(self, to: *mut u8, integers: __m256) {
            // SAFETY: `self` proves the instructions, and the caller the memory.
            unsafe {
                let integers = _mm256_castps_si256(integers);
                let halves = _mm_packs_epi32(_mm256_castsi256_si128(integers), _mm256_extracti128_si256::<1>(integers));
                _mm_storeu_si64(to, _mm_packs_epi16(halves, halves));
            }
        }

        intrinsics! {
            fn shuffle_bytes(table: &[u8; 16], indices: __m256) -> __m256 {
                _mm256_castsi256_ps(_mm256_shuffle_epi8(bytemuck::cast([*table; 2]), _mm256_castps_si256(indices)))
            }
            fn shuffle_floats(table: &[f32; 16], indices: __m256) -> __m256 {
                let ([low, high], indices) = (bytemuck::cast::<_, [__m256; 2]>(*table), _mm256_castps_si256(indices));
                let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(indices));
                _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, indices), _mm256_permutevar8x32_ps(high, indices), is_high)
            }
        }

        /// One operand of `maddubs` is unsigned, so the weights' signs move to the activations.
        #[inline(always)]
        fn dot_signed(self, sums: __m256, weights: __m256, activations: __m256) -> __m256 {
            let [sums, weights, activations] = bytemuck::cast::<_, [__m256i; 3]>([sums, weights, activations]);
            // SAFETY: `self` proves the instructions.
            self.in_order(unsafe {
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(activations, weights));
                _mm256_castsi256_ps(_mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
            })
        }
    }

    impl Bytes for Avx512 {
        #[inline(always)]
        unsafe fn load_bytes(self, from: *const u8) -> __m512 {
            // SAFETY: `self` proves the instructions, and the caller the memory.
            unsafe { _mm512_castsi512_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
        }

        #[inline(always)]
        unsafe fn load_fp8(self, from: *const u8, shift: u32, mask: u16) -> __m512 {
            // SAFETY: `self` proves the instructions, and the caller the memory.
            unsafe {
                let halves = _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast()));
                let shifted = _mm256_sll_epi16(halves, _mm_cvtsi32_si128(shift as i32));
                _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(mask as i16)))
            }
        }

        #[inline(always)]
        unsafe fn store_bytes(self, to: *mut u8, integers: __m512) {
            // SAFETY: `self` proves the instructions, and the caller the memory.
            unsafe { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(integers))) }
        }

        intrinsics! {
            fn shuffle_bytes(table: &[u8; 16], indices: __m512) -> __m512 {
                let table = _mm512_broadcast_i32x4(bytemuck::cast(*table));
                _mm512_castsi512_ps(_mm512_shuffle_epi8(table, _mm512_castps_si512(indices)))
            }
            fn shuffle_floats(table: &[f32; 16], indices: __m512) -> __m512 {
                _mm512_permutexvar_ps(_mm512_castps_si512(indices), _mm512_loadu_ps(table.as_ptr()))
            }
        }

        /// One operand of `maddubs` is unsigned, so the weights' signs move to the activations.
        #[inline(always)]
        fn dot_signed(self, sums: __m512, weights: __m512, activations: __m512) -> __m512 {
            // SAFETY: `self` proves the instructions.
            self.in_order(unsafe {
                let (weights, activations) = (_mm512_castps_si512(weights), _mm512_castps_si512(activations));
                let negative = _mm512_movepi8_mask(weights);
                let signed = _mm512_mask_sub_epi8(activations, negative, _mm512_setzero_si512(), activations);
                let quads =
                    _mm512_madd_epi16(_mm512_maddubs_epi16(_mm512_abs_epi8(weights), signed), _mm512_set1_epi16(1));
                _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sums), quads))
            })
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::super::traits::intrinsics;
    use super::super::{Dots, Neon, Simd};
    use super::Bytes;

    /// # Safety
    /// The processor has NEON, and `from` is readable for four bytes.
    #[inline(always)]
    unsafe fn load_halves(from: *const u8) -> int16x4_t {
        // SAFETY: the caller's promise.
        unsafe { vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned())))) }
    }

    impl Bytes for Neon {
        #[inline(always)]
        unsafe fn load_bytes(self, from: *const u8) -> float32x4_t {
            // SAFETY: `self` proves the instructions, and the caller the memory.
            unsafe { vreinterpretq_f32_s32(vmovl_s16(load_halves(from))) }
        }

        #[inline(always)]
        unsafe fn load_fp8(self, from: *const u8, shift: u32, mask: u16) -> float32x4_t {
            // SAFETY: `self` proves the instructions, and the caller the memory. `halves` holds four values.
            unsafe {
                let halves = vand_s16(vshl_s16(load_halves(from), vdup_n_s16(shift as i16)), vdup_n_s16(mask as i16));
                self.load_f16((&raw const halves).cast())
            }
        }

        #[inline(always)]
        unsafe fn store_bytes(self, to: *mut u8, integers: float32x4_t) {
            // SAFETY: `self` proves the instructions, and the caller the memory.
            unsafe {
                let halves = vmovn_s32(vreinterpretq_s32_f32(integers));
                let bytes = vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves)));
                to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(bytes));
            }
        }

        intrinsics! {
            fn shuffle_bytes(table: &[u8; 16], indices: float32x4_t) -> float32x4_t {
                vreinterpretq_f32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_f32(indices)))
            }
            fn shuffle_floats(table: &[f32; 16], indices: float32x4_t) -> float32x4_t {
                let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), vreinterpretq_u32_f32(indices), 0x0404_0404);
                vreinterpretq_f32_u8(vqtbl4q_u8(vld1q_u8_x4(table.as_ptr().cast()), vreinterpretq_u8_u32(bytes)))
            }
        }

        #[inline(always)]
        fn dot_signed(self, sums: float32x4_t, weights: float32x4_t, activations: float32x4_t) -> float32x4_t {
            self.dot(sums, weights, activations)
        }
    }
}
