//! A small vector trait. Each loop is written once over it, and an instruction set supplies the primitives.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod bytes;
#[cfg(target_arch = "aarch64")]
mod i8mm;
mod interleaved;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod prefetch;
mod traits;
#[cfg(test)]
mod unit_models;
mod units;
#[cfg(target_arch = "x86_64")]
mod x86_dots;

pub(crate) use self::bytes::Bytes;
pub(crate) use self::interleaved::{INTERLEAVE, Interleaved};
pub use self::isa::Isa;
pub(crate) use self::isa::{Proof, Unit, Vectors, with_dots, with_pair_dots, with_simd};
pub(crate) use self::portable::{Portable, widen_f16};
pub(crate) use self::prefetch::{paced, prefetch_far, prefetch_near, prefetch_values};
pub(crate) use self::traits::{Dots, MAX_LANES, PairDots, ROUNDER, Simd, Vector, vectorized};
#[cfg(test)]
pub(crate) use self::unit_models::{MmlaModel, TilesModel};
#[cfg(any(test, target_arch = "aarch64"))]
pub(crate) use self::units::Mmla;
pub(crate) use self::units::{ACTIVATIONS, TILE_SIDE, TileConfig, Tiles, WEIGHTS};
#[cfg(target_arch = "x86_64")]
pub(crate) use self::{
    amx::Amx,
    avx2::Avx2,
    avx512::Avx512,
    x86_dots::{Vnni256, Vnni512},
};
#[cfg(target_arch = "aarch64")]
pub(crate) use self::{
    i8mm::I8mm,
    neon::{Dotprod, Neon},
};
