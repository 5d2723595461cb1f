//! How the codes of a *step* of 32 columns lie in a panel. A step takes one vector for each bit of a code.
//!
//! Integers and a table's indices come in *quads*: a lane's word has four neighbouring columns, a byte each. Quads of
//! fewer bits share a vector, and codes of 3, 5 or 6 bits keep their high bits in vectors of their own. Floats come a
//! column at a time.

use crate::cpu::simd::{Bytes, Simd};
use crate::{Dtype, Table};

pub(crate) const STEP: usize = 32;
pub(crate) const QUADS: usize = STEP / 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coding {
    /// Unsigned integers of so many bits, whose level is the distance from the middle of their range.
    Unsigned(usize),
    Signed,
    Table(Table),
    E4m3,
    E5m2,
    Floats(Dtype),
}

impl Coding {
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::Unsigned(bits) => bits,
            Self::Table(_) => 4,
            Self::Signed | Self::E4m3 | Self::E5m2 => 8,
            Self::Floats(dtype) => 8 * dtype.bytes(),
        }
    }

    /// Writes one output's `codes`, or its floats' bytes, to its lane of some steps that are still zeros.
    pub(super) fn fill(self, to: &mut [u32], lanes: usize, lane: usize, codes: &[u8]) {
        match self {
            Self::Unsigned(2) => fill_quads::<2>(to, lanes, lane, codes, 0),
            Self::Unsigned(3) => fill_quads::<3>(to, lanes, lane, codes, 0),
            Self::Unsigned(4) | Self::Table(_) => fill_quads::<4>(to, lanes, lane, codes, 0),
            Self::Unsigned(5) => fill_quads::<5>(to, lanes, lane, codes, 0),
            Self::Unsigned(6) => fill_quads::<6>(to, lanes, lane, codes, 0),
            Self::Unsigned(_) => fill_quads::<8>(to, lanes, lane, codes, 0),
            Self::Signed => fill_quads::<8>(to, lanes, lane, codes, 0x8080_8080),
            Self::E4m3 | Self::E5m2 => fill_columns::<1>(to, lanes, lane, codes),
            Self::Floats(Dtype::F32) => fill_columns::<4>(to, lanes, lane, codes),
            Self::Floats(_) => fill_columns::<2>(to, lanes, lane, codes),
        }
    }
}

/// The bits of a code that are held apart from its lowest 2, 4 or 8.
const fn high_bits(bits: usize) -> usize {
    bits - (1 << bits.ilog2())
}

/// The lowest `bits` of each byte.
const fn mask(bits: usize) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}

fn fill_quads<const BITS: usize>(to: &mut [u32], lanes: usize, lane: usize, codes: &[u8], flipped: u32) {
    let (high, low) = (high_bits(BITS), BITS - high_bits(BITS));
    let (whole, rest) = codes.as_chunks::<STEP>();
    let mut last = [0; STEP];
    last[..rest.len()].copy_from_slice(rest);
    for (to, codes) in to.chunks_exact_mut(BITS * lanes).zip(whole.iter().chain([&last])) {
        let mut words = [0; BITS];
        for (quad, codes) in codes.as_chunks().0.iter().enumerate() {
            let codes = u32::from_le_bytes(*codes) ^ flipped;
            words[quad * low / 8] |= (codes & mask(low)) << (quad * low % 8);
            if high > 0 {
                words[low + quad * high / 8] |= (codes >> low & mask(high)) << (quad * high % 8);
            }
        }
        words.into_iter().enumerate().for_each(|(vector, word)| to[vector * lanes + lane] = word);
    }
}

fn fill_columns<const BYTES: usize>(to: &mut [u32], lanes: usize, lane: usize, values: &[u8]) {
    let to = bytemuck::cast_slice_mut::<_, u8>(to).as_chunks_mut::<BYTES>().0;
    to.chunks_exact_mut(lanes).zip(values.as_chunks().0).for_each(|(column, value)| column[lane] = *value);
}

/// Unpacks a quad's codes, a byte each.
///
/// # Safety
/// `step` is readable for `BITS` vectors, and `quad` is below [`QUADS`].
#[inline(always)]
pub(crate) unsafe fn load_quad<S: Simd, const BITS: usize>(s: S, step: *const f32, quad: usize) -> S::V {
    let (high, low) = (high_bits(BITS), BITS - high_bits(BITS));
    // SAFETY: the caller's promise.
    let lower = unsafe { s.load(step.add(quad * low / 8 * S::LANES)) };
    if BITS == 8 {
        return lower;
    }
    let lower = s.and(s.shift_right(lower, (quad * low % 8) as u32), s.bits(mask(low)));
    if high == 0 {
        return lower;
    }
    // SAFETY: the caller's promise.
    let (upper, at) = (unsafe { s.load(step.add((low + quad * high / 8) * S::LANES)) }, quad * high % 8);
    let upper = s.shift_left(s.shift_right(upper, at.saturating_sub(low) as u32), low.saturating_sub(at) as u32);
    s.or(lower, s.and(upper, s.bits(mask(high) << low)))
}

/// Unpacks codes to floats.
pub(crate) trait Levels: Copy {
    /// The levels of column `which` of a quad.
    ///
    /// # Safety
    /// `step` is readable for a step of this coding, `quad` is below [`QUADS`], and `which` below four.
    unsafe fn load<S: Bytes>(self, s: S, step: *const f32, quad: usize, which: usize) -> S::V;
}

#[derive(Clone, Copy)]
pub(crate) struct Unsigned<const BITS: usize>;
#[derive(Clone, Copy)]
pub(crate) struct Signed;
/// Its levels are those of float16, so E4M3's are 256 times too small.
#[derive(Clone, Copy)]
pub(crate) struct Fp8<const SHIFT: u32, const MASK: u16>;

macro_rules! levels {
    ($([$($generics:tt)*] $type:ty, |$this:tt, $s:ident, $step:ident, $quad:ident, $which:ident| $body:expr;)*) => {$(
        impl<$($generics)*> Levels for $type {
            #[inline(always)]
            unsafe fn load<S: Bytes>(self, $s: S, $step: *const f32, $quad: usize, $which: usize) -> S::V {
                let $this = self;
                // SAFETY: the caller's promise.
                unsafe { $body }
            }
        }
    )*};
}

levels! {
    [const BITS: usize] Unsigned<BITS>, |_, s, step, quad, which| {
        let codes = s.and(s.shift_right(load_quad::<S, BITS>(s, step, quad), 8 * which as u32), s.bits(0xff));
        s.sub(s.to_floats(codes), s.splat((1 << (BITS - 1)) as f32))
    };
    [] Signed, |_, s, step, quad, which| {
        let highest = s.and(s.shift_left(load_quad::<S, 8>(s, step, quad), 24 - 8 * which as u32), s.bits(0xff << 24));
        s.mul(s.to_floats(highest), s.splat(1.0 / (1 << 24) as f32))
    };
    [] &[f32; 16], |table, s, step, quad, which| {
        s.shuffle_floats(table, s.and(s.shift_right(load_quad::<S, 4>(s, step, quad), 8 * which as u32), s.bits(0xf)))
    };
    [const SHIFT: u32, const MASK: u16] Fp8<SHIFT, MASK>, |_, s, step, quad, which| {
        s.load_fp8(step.cast::<u8>().add((4 * quad + which) * S::LANES), SHIFT, MASK)
    };
    [] Dtype, |dtype, s, step, quad, which| {
        let at = (4 * quad + which) * S::LANES;
        match dtype {
            Dtype::F32 => s.load(step.add(at)),
            Dtype::Bf16 => s.load_bf16(step.cast::<half::bf16>().add(at)),
            Dtype::F16 => s.load_f16(step.cast::<half::f16>().add(at)),
        }
    };
}

/// Evaluates `$body` with `$levels` bound to the [`Levels`] of a [`Coding`].
macro_rules! with_levels {
    ($coding:expr, |$levels:ident| $body:expr) => {{
        use $crate::cpu::matrix::packed::codes::{Coding, Fp8, Signed, Unsigned};
        macro_rules! with {
            ($value:expr) => {{
                let $levels = $value;
                $body
            }};
        }
        match $coding {
            Coding::Unsigned(2) => with!(Unsigned::<2>),
            Coding::Unsigned(3) => with!(Unsigned::<3>),
            Coding::Unsigned(4) => with!(Unsigned::<4>),
            Coding::Unsigned(5) => with!(Unsigned::<5>),
            Coding::Unsigned(6) => with!(Unsigned::<6>),
            Coding::Unsigned(_) => with!(Unsigned::<8>),
            Coding::Signed => with!(Signed),
            Coding::Table(table) => with!(table.levels()),
            Coding::E4m3 => with!(Fp8::<7, 0xbfff>),
            Coding::E5m2 => with!(Fp8::<8, 0xffff>),
            Coding::Floats(dtype) => with!(dtype),
        }
    }};
}
pub(crate) use with_levels;
