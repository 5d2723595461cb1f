//! A small vector trait. Each loop is written once over it, and an instruction set supplies the primitives.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use std::fmt;

/// The most lanes of any instruction set. Rows are padded to a multiple of it.
pub(crate) const MAX_LANES: usize = 16;

/// A value of an implementing type proves that this processor has its instructions.
pub(crate) trait Simd: Copy + Send + Sync {
    type V: Copy;
    const LANES: usize;
    /// A matmul tile's rows, and its vectors a row. They leave a register or two spare beside the operands: without
    /// one, the compiler keeps a sum in memory.
    const TILE_ROWS: usize;
    const TILE_VECTORS: usize;
    /// Inputs in one *slice* of a matmul's depth: as many as keep a tile's weights in the first-level cache.
    const SLICE: usize;
    /// Vectors a row in an attention tile of six rows.
    const ATTENTION_VECTORS: usize;

    /// Calls `work`, which must be `#[inline(always)]`, compiled with this instruction set.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// Gives `b` where either is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// Gives `b` where either is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// `if a < b { then } else { otherwise }`.
    fn select_less(self, a: Self::V, b: Self::V, then: Self::V, otherwise: Self::V) -> Self::V;
    /// Moves each lane's lowest bits into the exponent field.
    fn shift_to_exponent(self, a: Self::V) -> Self::V;
    fn sum_lanes(self, a: Self::V) -> f32;
    fn max_lanes(self, a: Self::V) -> f32;

    /// # Safety
    /// `from` is readable for `LANES` values.
    unsafe fn load(self, from: *const f32) -> Self::V;
    /// # Safety
    /// `from` is readable for `LANES` values.
    unsafe fn load_f16(self, from: *const half::f16) -> Self::V;
    /// The first (`which` 0) or second value of each of `LANES` pairs.
    ///
    /// # Safety
    /// `from` is readable for `2 * LANES` values.
    unsafe fn load_bf16_of_pairs(self, from: *const half::bf16, which: usize) -> Self::V;
    /// # Safety
    /// `to` is writable for `LANES` values.
    unsafe fn store(self, to: *mut f32, value: Self::V);

    #[inline(always)]
    fn read(self, from: &[f32]) -> Self::V {
        // SAFETY: the slicing checks that there are `LANES` values.
        unsafe { self.load(from[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn write(self, to: &mut [f32], value: Self::V) {
        // SAFETY: the slicing checks that there are `LANES` values.
        unsafe { self.store(to[..Self::LANES].as_mut_ptr(), value) }
    }
}

/// Asks for a cache line that will be needed in a while. Any address will do.
#[inline(always)]
pub(crate) fn prefetch_far(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Asks for a cache line that will be needed at once. Any address will do.
#[inline(always)]
pub(crate) fn prefetch_near(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(pub(crate) Proof);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Proof {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    Portable(portable::Portable),
}

/// Evaluates `$body` with `$simd` bound to the instruction set's [`Simd`] value.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Proof::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Proof::Avx2($simd) => $body,
            $crate::cpu::simd::Proof::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

/// Compiles `$body`, and the `#[inline(always)]` functions that it calls, with the instructions of `$simd`.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.enter(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

impl Isa {
    /// Fastest first. The portable one is always there.
    pub fn available() -> Vec<Isa> {
        let found = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Proof::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Proof::Avx2),
            Some(Proof::Portable(portable::Portable)),
        ];
        found.into_iter().flatten().map(Isa).collect()
    }

    pub fn best() -> Isa {
        Self::available()[0]
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Proof::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Proof::Avx2(_) => "avx2",
            Proof::Portable(_) => "portable",
        }
    }

    pub(crate) fn lanes(self) -> usize {
        fn lanes_of<S: Simd>(_: S) -> usize {
            S::LANES
        }
        with_simd!(self, |simd| lanes_of(simd))
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Defines [`Simd`] methods whose bodies are intrinsics of the implementing instruction set.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: only `detect` makes a `Self`, after finding these instructions. None of them touches memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;
