//! The types that keys and values are stored in, and how each is read into a vector.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::cpu::simd::{Bytes, Isa, Simd};
use crate::{Dtype, Heads, KvCacheShape, KvCodes};

/// How one layer's keys and values are held.
#[derive(Clone, Copy)]
pub(crate) enum Format {
    Float(Float),
    Codes(KvCodes),
    /// Integers for the int16 dot products, which are twice as fast as floats. The two that a lane adds up lie side by
    /// side: neighbouring numbers of a key, and the same number of neighbouring positions' values.
    Pairs(Integer),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Integer {
    /// Fixed point in place of float16. A key is several times as precise, and a value about as precise.
    I16,
    /// The codes of [`KvCodes::Int8`].
    I8,
}

#[derive(Clone, Copy)]
pub(crate) enum Float {
    F32,
    F16,
}

impl Format {
    pub(super) fn of(shape: &KvCacheShape, heads: Heads, isa: Isa) -> Self {
        // A latent is both key and value, so it cannot be paired for both. Sparse attention reads lone positions.
        let can_pair = isa.has_fixed_point() && !heads.latent && heads.index.is_none();
        match (shape.codes, shape.dtype) {
            (Some(KvCodes::Int8), _) if can_pair => Self::Pairs(Integer::I8),
            (Some(codes), _) => Self::Codes(codes),
            (None, Dtype::F16) if can_pair => Self::Pairs(Integer::I16),
            (None, dtype) => Self::Float(Float::of(dtype)),
        }
    }

    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Float(float) => float.bytes(),
            Self::Pairs(Integer::I16) => 2,
            Self::Codes(_) | Self::Pairs(Integer::I8) => 1,
        }
    }

    /// The codes, if it is an 8-bit format. Its keys are then rotated.
    pub(crate) fn codes(self) -> Option<KvCodes> {
        match self {
            Self::Codes(codes) => Some(codes),
            Self::Pairs(Integer::I8) => Some(KvCodes::Int8),
            Self::Float(_) | Self::Pairs(Integer::I16) => None,
        }
    }

    pub(crate) fn has_scales(self) -> bool {
        !matches!(self, Self::Float(_))
    }

    pub(crate) fn has_pairs(self) -> bool {
        matches!(self, Self::Pairs(_))
    }

    /// What the scales are multiplied by. E4M3's exponent has a bias of 7, and is loaded with a float16's of 15.
    pub(crate) fn scale_factor(self) -> f32 {
        if self.codes() == Some(KvCodes::E4m3) { 256.0 } else { 1.0 }
    }
}

impl Float {
    pub(super) fn of(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F16 => Self::F16,
            // Float32 holds every bfloat16, and another copy of the attention kernels would serve no model.
            Dtype::F32 | Dtype::Bf16 => Self::F32,
        }
    }

    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::F32 => F32::BYTES,
            Self::F16 => F16::BYTES,
        }
    }

    /// Fills `to` with `from` and then zeros, so that a dot product can run over whole vectors.
    #[inline(always)]
    pub(crate) fn narrow<S: Simd>(self, s: S, from: &[f32], to: &mut [u8]) {
        let (own, padding) = to.split_at_mut(from.len() * self.bytes());
        match self {
            Self::F32 => s.copy(from, bytemuck::cast_slice_mut(own)),
            Self::F16 => bytemuck::cast_slice_mut::<u8, f16>(own).convert_from_f32_slice(from),
        }
        if !padding.is_empty() {
            padding.fill(0);
        }
    }
}

/// A [`Format`] without pairs as a type, for the loops that are compiled for each.
pub(crate) trait KvElement: Copy + Send + Sync {
    const BYTES: usize;
    const HAS_SCALES: bool = Self::BYTES == 1;

    /// # Safety
    /// `from` is aligned to one value, and readable for `LANES` values.
    unsafe fn load<S: Bytes>(self, s: S, from: *const u8) -> S::V;
}

#[derive(Clone, Copy)]
pub(crate) struct F32;
#[derive(Clone, Copy)]
pub(crate) struct F16;
#[derive(Clone, Copy)]
pub(crate) struct Int8;

/// Both kinds of FP8 are moved into a float16, so they share their loops.
#[derive(Clone, Copy)]
pub(crate) struct Fp8 {
    shift: u32,
    mask: u16,
}

impl Fp8 {
    /// The mask clears the copy of the sign that lands in the exponent's highest bit.
    pub(crate) const E4M3: Self = Self { shift: 7, mask: !(1 << 14) };
    pub(crate) const E5M2: Self = Self { shift: 8, mask: !0 };
}

macro_rules! elements {
    ($($name:ident: $bytes:literal, |$this:pat_param, $s:ident, $from:ident| $load:expr;)*) => {$(
        impl KvElement for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn load<S: Bytes>(self, $s: S, $from: *const u8) -> S::V {
                let $this = self;
                // SAFETY: the caller's promise is the same.
                unsafe { $load }
            }
        }
    )*};
}

elements! {
    F32: 4, |_, s, from| s.load(from.cast());
    F16: 2, |_, s, from| s.load_f16(from.cast());
    Int8: 1, |_, s, from| s.to_floats(s.load_bytes(from));
    Fp8: 1, |Fp8 { shift, mask }, s, from| s.load_fp8(from, shift, mask);
}

/// Evaluates `$body` with `$element` bound to the [`KvElement`] of a [`Float`].
macro_rules! with_float {
    ($float:expr, |$element:ident| $body:expr) => {{
        use $crate::cpu::kv_cache::element::{F16, F32, Float};
        match ($float, F32, F16) {
            (Float::F32, $element, _) => $body,
            (Float::F16, _, $element) => $body,
        }
    }};
}
pub(crate) use with_float;

/// The same for any [`Format`] without pairs.
macro_rules! with_element {
    ($format:expr, |$element:ident| $body:expr) => {{
        use $crate::KvCodes;
        use $crate::cpu::kv_cache::element::{Format, Fp8, Int8, with_float};
        match $format {
            Format::Float(float) => with_float!(float, |$element| $body),
            Format::Codes(KvCodes::Int8) => {
                let $element = Int8;
                $body
            }
            Format::Codes(codes) => {
                let $element = if codes == KvCodes::E4m3 { Fp8::E4M3 } else { Fp8::E5M2 };
                $body
            }
            Format::Pairs(_) => unreachable!("pairs are not read as floats"),
        }
    }};
}
pub(crate) use with_element;
