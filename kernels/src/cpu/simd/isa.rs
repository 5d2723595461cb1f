//! Run-time detection of the instruction set (ISA), and dispatch to the code that is compiled for it.

use std::fmt;

#[cfg(target_arch = "x86_64")]
use super::{Amx, Avx2, Avx512, Vnni256, Vnni512};
#[cfg(target_arch = "aarch64")]
use super::{Dotprod, I8mm, Neon};
use super::{Dots, Portable, Simd};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    name: &'static str,
    pub(crate) proof: Proof,
    /// Whether it is AVX-512 on a processor whose adders run beside its multipliers, which Winograd's inner product
    /// needs. AVX2 has too few registers for a tile that keeps both busy.
    pub(crate) has_spare_adders: bool,
    /// Whether a core reads memory fastest as one long stream, as Zen 5 does. Others need several streams to keep enough
    /// reads in flight. It changes no result.
    pub(crate) prefers_one_stream: bool,
    /// It takes the integer matmuls of many rows.
    pub(crate) unit: Option<Unit>,
}

/// A matrix unit.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unit {
    #[cfg(target_arch = "x86_64")]
    Amx(Amx),
    #[cfg(target_arch = "aarch64")]
    I8mm(I8mm),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Proof {
    #[cfg(target_arch = "x86_64")]
    Vnni512(Vnni512),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Vnni256(Vnni256),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Dotprod(Dotprod),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Portable),
}

/// Evaluates `$body` with `$dots` bound to the instruction set's [`Dots`] value.
macro_rules! with_dots {
    ($isa:expr, |$dots:ident| $body:expr) => {
        match $isa.proof {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Proof::Vnni512($dots) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Proof::Avx512($dots) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Proof::Vnni256($dots) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Proof::Avx2($dots) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Proof::Dotprod($dots) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Proof::Neon($dots) => $body,
            $crate::cpu::simd::Proof::Portable($dots) => $body,
        }
    };
}
pub(crate) use with_dots;

/// As [`with_dots`] for an instruction set that has [`PairDots`](super::PairDots), and `$otherwise` for any other.
macro_rules! with_pair_dots {
    ($isa:expr, |$dots:ident| $body:expr, $otherwise:expr) => {
        match $isa.proof {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Proof::Vnni512($dots) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Proof::Avx512($dots) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Proof::Vnni256($dots) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Proof::Avx2($dots) => $body,
            _ => $otherwise,
        }
    };
}
pub(crate) use with_pair_dots;

/// One value for each type of [`Simd`], so that a body is compiled once for the instruction sets that share it.
pub(crate) enum Vectors {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Portable),
}

/// Evaluates `$body` with `$simd` bound to the instruction set's [`Simd`] value.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.vectors() {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Vectors::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Vectors::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Vectors::Neon($simd) => $body,
            $crate::cpu::simd::Vectors::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

impl Isa {
    /// The instruction sets that this processor has, fastest first. The portable one is always there.
    pub fn available() -> Vec<Isa> {
        Self::of_this_architecture()
            .into_iter()
            .flatten()
            .chain([Self::new("portable", Proof::Portable(Portable))])
            .collect()
    }

    #[cfg(target_arch = "x86_64")]
    fn of_this_architecture() -> Vec<Option<Isa>> {
        let (wide, narrow) = (Avx512::detect(), Avx2::detect());
        let zen = |proof| Self {
            has_spare_adders: true,
            prefers_one_stream: family() >= ZEN_5,
            ..Self::new("avx512-zen", Proof::Vnni512(proof))
        };
        let vnni = wide.and_then(Vnni512::detect);
        let plain = vnni.map(|proof| Self::new("avx512-vnni", Proof::Vnni512(proof)));
        vec![
            plain.zip(vnni.and_then(Amx::detect)).map(|(plain, amx)| Self { unit: Some(Unit::Amx(amx)), ..plain }),
            vnni.filter(|_| is_amd()).map(zen),
            plain,
            wide.map(|proof| Self::new("avx512", Proof::Avx512(proof))),
            narrow.and_then(Vnni256::detect).map(|proof| Self::new("avx2-vnni", Proof::Vnni256(proof))),
            narrow.map(|proof| Self::new("avx2", Proof::Avx2(proof))),
        ]
    }

    #[cfg(target_arch = "aarch64")]
    fn of_this_architecture() -> Vec<Option<Isa>> {
        let neon = Neon::detect();
        let dotprod = neon.and_then(Dotprod::detect);
        let plain = dotprod.map(|proof| Self::new("neon-dotprod", Proof::Dotprod(proof)));
        vec![
            plain
                .zip(dotprod.and_then(I8mm::detect))
                .map(|(plain, i8mm)| Self { unit: Some(Unit::I8mm(i8mm)), ..plain }),
            plain,
            neon.map(|proof| Self::new("neon", Proof::Neon(proof))),
        ]
    }

    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    fn of_this_architecture() -> Vec<Option<Isa>> {
        Vec::new()
    }

    fn new(name: &'static str, proof: Proof) -> Self {
        Self { name, proof, has_spare_adders: false, prefers_one_stream: false, unit: None }
    }

    pub(crate) fn has_unit(self) -> bool {
        self.unit.is_some()
    }

    pub(crate) fn without_unit(self) -> Self {
        Self { unit: None, ..self }
    }

    /// The instruction set of this name, if this processor has it.
    pub fn named(name: &str) -> Option<Isa> {
        Self::available().into_iter().find(|isa| isa.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self.unit {
            #[cfg(target_arch = "x86_64")]
            Some(Unit::Amx(_)) => "amx",
            #[cfg(target_arch = "aarch64")]
            Some(Unit::I8mm(_)) => "neon-i8mm",
            None => self.name,
        }
    }

    /// Whether 16-bit weights are multiplied in fixed point, rather than as float32.
    pub fn has_fixed_point(self) -> bool {
        with_pair_dots!(self, |_dots| true, false)
    }

    pub(crate) fn vectors(self) -> Vectors {
        match self.proof {
            #[cfg(target_arch = "x86_64")]
            Proof::Vnni512(dots) => Vectors::Avx512(dots.simd()),
            #[cfg(target_arch = "x86_64")]
            Proof::Avx512(simd) => Vectors::Avx512(simd),
            #[cfg(target_arch = "x86_64")]
            Proof::Vnni256(dots) => Vectors::Avx2(dots.simd()),
            #[cfg(target_arch = "x86_64")]
            Proof::Avx2(simd) => Vectors::Avx2(simd),
            #[cfg(target_arch = "aarch64")]
            Proof::Dotprod(dots) => Vectors::Neon(dots.simd()),
            #[cfg(target_arch = "aarch64")]
            Proof::Neon(simd) => Vectors::Neon(simd),
            Proof::Portable(simd) => Vectors::Portable(simd.simd()),
        }
    }

    pub(crate) fn lanes(self) -> usize {
        fn lanes_of<S: Simd>(_: S) -> usize {
            S::LANES
        }
        with_simd!(self, |simd| lanes_of(simd))
    }
}

/// Every AMD processor that has AVX-512 is Zen 4 or later.
#[cfg(target_arch = "x86_64")]
fn is_amd() -> bool {
    #[allow(unused_unsafe, reason = "it is safe only in newer versions of Rust")]
    // SAFETY: every x86-64 processor has the instruction, and this leaf.
    let vendor = unsafe { std::arch::x86_64::__cpuid(0) };
    [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
}

#[cfg(target_arch = "x86_64")]
const ZEN_5: u32 = 0x1a;

/// The processor's family, which is the sum of its base and its extended number.
#[cfg(target_arch = "x86_64")]
fn family() -> u32 {
    #[allow(unused_unsafe, reason = "it is safe only in newer versions of Rust")]
    // SAFETY: every x86-64 processor has the instruction, and this leaf.
    let version = unsafe { std::arch::x86_64::__cpuid(1) }.eax;
    (version >> 8 & 0xf) + (version >> 20 & 0xff)
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
