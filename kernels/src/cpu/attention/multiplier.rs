//! The ways in which attention multiplies: floats by floats, or pairs of integers by pairs.

use crate::cpu::kv_cache::element::KvElement;
use crate::cpu::simd::{Bytes, Dots, PairDots, Simd};

/// Reads vectors from the KV cache, and multiplies them by a *factor* of 32 bits that is the same in every lane.
pub(super) trait Multiplier: Copy {
    type S: Simd;
    /// The numbers in a lane and in a factor.
    const DEPTH: usize;
    /// What a lane takes in the KV cache.
    const LANE_BYTES: usize;

    fn simd(self) -> Self::S;
    /// As [`Simd::enter`].
    fn enter(self, work: impl FnOnce());
    fn multiply_add(self, factor: Vector<Self>, loaded: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;
    /// # Safety
    /// `from` is aligned to a lane, and readable for `LANES` of them.
    unsafe fn load(self, from: *const u8) -> Vector<Self>;
}

pub(super) type Vector<M> = <<M as Multiplier>::S as Simd>::V;

#[derive(Clone, Copy)]
pub(super) struct Floats<S, E>(pub(super) S, pub(super) E);

/// Its sums are 32-bit integers.
#[derive(Clone, Copy)]
pub(super) struct Pairs<D, const LANE_BYTES: usize>(pub(super) D);

impl<S: Bytes, E: KvElement> Multiplier for Floats<S, E> {
    type S = S;
    const DEPTH: usize = 1;
    const LANE_BYTES: usize = E::BYTES;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn enter(self, work: impl FnOnce()) {
        self.0.enter(work);
    }

    #[inline(always)]
    fn multiply_add(self, factor: S::V, loaded: S::V, sum: S::V) -> S::V {
        self.0.fma(factor, loaded, sum)
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8) -> S::V {
        // SAFETY: the caller's promise is the same.
        unsafe { self.1.load(self.0, from) }
    }
}

impl<D: PairDots, const LANE_BYTES: usize> Multiplier for Pairs<D, LANE_BYTES> {
    type S = D::S;
    const DEPTH: usize = 2;
    const LANE_BYTES: usize = LANE_BYTES;

    #[inline(always)]
    fn simd(self) -> D::S {
        self.0.simd()
    }

    #[inline(always)]
    fn enter(self, work: impl FnOnce()) {
        Dots::enter(self.0, work);
    }

    #[inline(always)]
    fn multiply_add(self, factor: Vector<Self>, loaded: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.0.dot_pairs(sum, loaded, factor)
    }

    #[inline(always)]
    unsafe fn load(self, from: *const u8) -> Vector<Self> {
        // SAFETY: the caller's promise is the same.
        unsafe { if LANE_BYTES == 2 { self.0.load_byte_pairs(from.cast()) } else { self.simd().load(from.cast()) } }
    }
}

/// Evaluates `$body` with `$multiplier` bound to the [`Multiplier`] for a layout's format.
macro_rules! with_multiplier {
    ($s:expr, $layout:expr, |$multiplier:ident| $body:expr) => {{
        use $crate::cpu::attention::multiplier::{Floats, Pairs};
        use $crate::cpu::kv_cache::element::{Format, Integer, with_element};
        match $layout.format {
            Format::Pairs(integer) => $crate::cpu::simd::with_pair_dots!(
                $layout.isa(),
                |dots| match (integer, Pairs::<_, 4>(dots), Pairs::<_, 2>(dots)) {
                    (Integer::I16, $multiplier, _) => $body,
                    (Integer::I8, _, $multiplier) => $body,
                },
                unreachable!("{integer:?} pairs need int16 dot products")
            ),
            format => with_element!(format, |element| {
                let $multiplier = Floats($s, element);
                $body
            }),
        }
    }};
}
pub(super) use with_multiplier;
