//! The dot products of x86 processors: of bytes and of 16-bit numbers, with VNNI and without.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Avx2, Avx512, Dots, PairDots, Simd, Vector};

/// Defines a type that proves `$features`, beside those of `$simd`.
macro_rules! extension {
    ($(#[$doc:meta])* $name:ident, $simd:ty, $features:literal, $($extra:tt),*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name($simd);

        impl $name {
            pub(super) fn detect(simd: $simd) -> Option<Self> {
                ($(is_x86_feature_detected!($extra))&&*).then_some(Self(simd))
            }

            /// As [`Simd::enter`].
            #[inline(always)]
            pub(crate) fn enter<R>(self, work: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $features)]
                #[inline(never)]
                fn entered<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                // SAFETY: only `detect` makes a `Self`, after finding these features.
                unsafe { entered(work) }
            }
        }
    };
}

extension!(Vnni256, Avx2, "avx2,fma,f16c,avxvnni", "avxvnni");
extension!(Vnni512, Avx512, "avx512f,avx512vl,avx512bw,avx512dq,avx512vnni", "avx512vnni");

/// `$body` on some vectors as `$integers`, and its result as a vector again.
macro_rules! on_integers {
    ($this:ident, $integers:ty, [$($name:ident),*], $body:expr) => {
        // SAFETY: `self` proves the instructions, and any bits are valid in either kind of vector.
        $this.simd().in_order(unsafe {
            $(let $name = transmute::<Vector<Self>, $integers>($name);)*
            transmute::<$integers, Vector<Self>>($body)
        })
    };
}

/// Implements [`Dots`] and [`PairDots`].
macro_rules! dots {
    ($name:ty, $simd:ty, $integers:ty, |$this:ident| $own:expr, $enter:path, |$sums:ident, $weights:ident, $activations:ident|
     bytes: $bytes:expr, halves: $halves:literal, total: $total:expr, pairs: $pairs:expr,
     with: $add:ident, $shuffle:ident, $maddubs:ident) => {
        impl Dots for $name {
            type S = $simd;
            const SUMS_HALVES: bool = $halves;
            const WEIGHT_OFFSET: f32 = 128.0;

            #[inline(always)]
            fn simd(self) -> $simd {
                let $this = self;
                $own
            }

            #[inline(always)]
            fn enter<R>(self, work: impl FnOnce() -> R) -> R {
                $enter(self, work)
            }

            #[inline(always)]
            fn dot(self, $sums: Vector<Self>, $weights: Vector<Self>, $activations: Vector<Self>) -> Vector<Self> {
                on_integers!(self, $integers, [$sums, $weights, $activations], $bytes)
            }

            #[inline(always)]
            fn total(self, $sums: Vector<Self>) -> Vector<Self> {
                self.simd().to_floats(on_integers!(self, $integers, [$sums], $total))
            }
        }

        impl PairDots for $name {
            #[inline(always)]
            fn dot_pairs(
                self,
                $sums: Vector<Self>,
                $weights: Vector<Self>,
                $activations: Vector<Self>,
            ) -> Vector<Self> {
                on_integers!(self, $integers, [$sums, $weights, $activations], $pairs)
            }

            #[inline(always)]
            fn add_integers(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self> {
                on_integers!(self, $integers, [a, b], $add(a, b))
            }

            #[inline(always)]
            fn look_up_bytes(self, table: &[i8; 16], indices: Vector<Self>) -> Vector<Self> {
                // SAFETY: `self` proves the instruction, and any bits are valid in either kind of vector.
                unsafe {
                    let table = transmute::<[[i8; 16]; size_of::<$integers>() / 16], $integers>([*table; _]);
                    transmute::<$integers, Vector<Self>>($shuffle(table, transmute::<Vector<Self>, $integers>(indices)))
                }
            }

            #[inline(always)]
            fn multiply_bytes(self, unsigned: Vector<Self>, signed: Vector<Self>) -> Vector<Self> {
                on_integers!(self, $integers, [unsigned, signed], $maddubs(unsigned, signed))
            }

            #[inline(always)]
            unsafe fn load_byte_pairs(self, from: *const i8) -> Vector<Self> {
                // SAFETY: `self` proves the instructions, and the caller the memory.
                unsafe { self.simd().load_byte_pairs(from) }
            }
        }
    };
}

dots!(
    Avx2, Avx2, __m256i, |this| this, Simd::enter, |sums, weights, activations|
    bytes: _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, activations)),
    halves: true,
    total: _mm256_madd_epi16(sums, _mm256_set1_epi16(1)),
    pairs: _mm256_add_epi32(sums, _mm256_madd_epi16(weights, activations)),
    with: _mm256_add_epi32, _mm256_shuffle_epi8, _mm256_maddubs_epi16
);
dots!(
    Avx512, Avx512, __m512i, |this| this, Simd::enter, |sums, weights, activations|
    bytes: _mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, activations)),
    halves: true,
    total: _mm512_madd_epi16(sums, _mm512_set1_epi16(1)),
    pairs: _mm512_add_epi32(sums, _mm512_madd_epi16(weights, activations)),
    with: _mm512_add_epi32, _mm512_shuffle_epi8, _mm512_maddubs_epi16
);
dots!(
    Vnni256, Avx2, __m256i, |this| this.0, Vnni256::enter, |sums, weights, activations|
    bytes: _mm256_dpbusd_avx_epi32(sums, weights, activations),
    halves: false,
    total: sums,
    pairs: dpwssd_256(sums, weights, activations),
    with: _mm256_add_epi32, _mm256_shuffle_epi8, _mm256_maddubs_epi16
);
dots!(
    Vnni512, Avx512, __m512i, |this| this.0, Vnni512::enter, |sums, weights, activations|
    bytes: _mm512_dpbusd_epi32(sums, weights, activations),
    halves: false,
    total: sums,
    pairs: dpwssd_512(sums, weights, activations),
    with: _mm512_add_epi32, _mm512_shuffle_epi8, _mm512_maddubs_epi16
);

/// This is assembly because the compiler would split half of the intrinsic's uses into a multiplication and an
/// addition, to shorten dependency chains that a tile already hides.
#[inline]
#[target_feature(enable = "avx2,avxvnni")]
fn dpwssd_256(mut sums: __m256i, weights: __m256i, activations: __m256i) -> __m256i {
    // SAFETY: the function has the instruction, and it touches no memory.
    unsafe {
        asm!(
            "{{vex}} vpdpwssd {}, {}, {}",
            inout(ymm_reg) sums,
            in(ymm_reg) weights,
            in(ymm_reg) activations,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// As [`dpwssd_256`].
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dpwssd_512(mut sums: __m512i, weights: __m512i, activations: __m512i) -> __m512i {
    // SAFETY: the function has the instruction, and it touches no memory.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums,
            in(zmm_reg) weights,
            in(zmm_reg) activations,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
