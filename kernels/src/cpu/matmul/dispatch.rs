//! Picks the microkernel for a matrix's format and the instruction set.

use half::{bf16, f16};

use super::fixed::Fixed;
use super::floats::Floats;
use super::integers::Integers;
use super::kernel::{FOREIGN, Kernel};
use super::packed::PackedKernel;
use super::unit::{self, OnUnit};
use super::winograd::Winograd;
use crate::cpu::matrix::{Format, Matrix};
use crate::cpu::simd::{Isa, Unit, with_dots, with_pair_dots, with_simd};
use crate::{Bits, Dtype};

/// Work that is written once for every microkernel.
pub(super) trait Work {
    fn run<R: Kernel>(self, kernel: R);
}

/// Does the `work`, which has so many `rows`, with the microkernel for the format of `weights`.
pub(super) fn with_microkernel(isa: Isa, weights: &Matrix, rows: usize, work: impl Work) {
    let factors = &weights.factors;
    match (isa.unit.filter(|_| rows >= unit::LEAST_ROWS), weights.shape.format) {
        #[cfg(target_arch = "x86_64")]
        (Some(Unit::Amx(amx)), Format::Fixed) => work.run(OnUnit(unit::TilePairs::<_, false>(amx))),
        #[cfg(target_arch = "x86_64")]
        (Some(Unit::Amx(amx)), Format::Compact) => work.run(OnUnit(unit::TilePairs::<_, true>(amx))),
        (Some(unit), Format::Integers(Bits::Eight)) => with_unit::<false>(unit, factors, work),
        (Some(unit), Format::Integers(Bits::Four)) => with_unit::<true>(unit, factors, work),
        _ => with_vectors(isa, weights, work),
    }
}

fn with_unit<const NIBBLES: bool>(unit: Unit, factors: &[f32], work: impl Work) {
    match unit {
        #[cfg(target_arch = "x86_64")]
        Unit::Amx(amx) => work.run(OnUnit(unit::TileIntegers::<_, NIBBLES>(amx, Integers::new(amx.0, factors)))),
        #[cfg(target_arch = "aarch64")]
        Unit::I8mm(i8mm) => work.run(OnUnit(unit::MmlaIntegers::<_, NIBBLES>(i8mm, Integers::new(i8mm.0, factors)))),
    }
}

fn with_vectors(isa: Isa, weights: &Matrix, work: impl Work) {
    let factors = &weights.factors;
    match weights.shape.format {
        Format::Fixed => with_pair_dots!(isa, |d| work.run(Fixed::<_, false>(d)), panic!("{FOREIGN}")),
        Format::Compact => with_pair_dots!(isa, |d| work.run(Fixed::<_, true>(d)), panic!("{FOREIGN}")),
        Format::Packed { .. } => with_simd!(isa, |s| work.run(PackedKernel { s, isa, packed: &weights.packed })),
        Format::Winograd => match isa.vectors() {
            #[cfg(target_arch = "x86_64")]
            crate::cpu::simd::Vectors::Avx512(s) => work.run(Winograd(s)),
            _ => panic!("{FOREIGN}"),
        },
        Format::Floats(held) => with_simd!(isa, |s| match held {
            Dtype::F32 => work.run(Floats::<_, f32>::new(s)),
            Dtype::Bf16 => work.run(Floats::<_, bf16>::new(s)),
            Dtype::F16 => work.run(Floats::<_, f16>::new(s)),
        }),
        Format::Integers(Bits::Eight) => with_dots!(isa, |d| work.run(Integers::<_, false>::new(d, factors))),
        Format::Integers(Bits::Four) => with_dots!(isa, |d| work.run(Integers::<_, true>::new(d, factors))),
    }
}
