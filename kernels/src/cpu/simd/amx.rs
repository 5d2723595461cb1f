//! Intel's AMX. Stable Rust has neither its intrinsics nor its detection, and the compiler never uses a tile itself.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

use super::units::{TileConfig, Tiles};
use super::x86_dots::Vnni512;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx(pub(crate) Vnni512);

impl Amx {
    pub(super) fn detect(dots: Vnni512) -> Option<Self> {
        const TILE_AND_INT8: u32 = 0b11 << 24;
        #[allow(unused_unsafe, reason = "it is safe only in newer versions of Rust")]
        // SAFETY: a processor with AVX-512 has this leaf.
        let features = unsafe { __cpuid_count(7, 0) }.edx;
        (features & TILE_AND_INT8 == TILE_AND_INT8 && is_permitted()).then_some(Self(dots))
    }
}

/// Linux saves the tiles only for a process that has asked, and the permission then covers all its threads.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this request takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

impl Tiles for Amx {
    type D = Vnni512;

    #[inline(always)]
    fn dots(self) -> Vnni512 {
        self.0
    }

    fn with_tiles(self, config: TileConfig, work: impl FnOnce()) {
        // SAFETY: `self` proves the instruction, and `TileConfig::new` makes only valid shapes.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const config, options(readonly, nostack, preserves_flags)) };
        work();
        // Tiles in use add 8 KiB to each context switch, and keep the core from its deeper sleep.
        // SAFETY: `self` proves the instruction.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }

    #[inline(always)]
    unsafe fn zero<const TILE: usize>(self) {
        // SAFETY: `self` proves the instruction, and the caller the configuration.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load<const TILE: usize>(self, from: *const f32, stride: usize) {
        // SAFETY: `self` proves the instruction, and the caller the configuration and the memory.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + 4 * {}]",
                const TILE,
                in(reg) from,
                in(reg) stride,
                options(readonly, nostack, preserves_flags),
            )
        }
    }

    #[inline(always)]
    unsafe fn store<const TILE: usize>(self, to: *mut f32, stride: usize) {
        // SAFETY: `self` proves the instruction, and the caller the configuration and the memory.
        unsafe {
            asm!(
                "tilestored [{} + 4 * {}], tmm{}",
                in(reg) to,
                in(reg) stride,
                const TILE,
                options(nostack, preserves_flags),
            )
        }
    }

    #[inline(always)]
    unsafe fn dot<const SUMS: usize, const A: usize, const W: usize>(self, signed: [bool; 2]) {
        macro_rules! dot {
            ($name:literal) => {
                // SAFETY: `self` proves the instruction, and the caller that the tiles' shapes fit.
                unsafe {
                    asm!(
                        concat!($name, " tmm{}, tmm{}, tmm{}"),
                        const SUMS,
                        const A,
                        const W,
                        options(nomem, nostack, preserves_flags),
                    )
                }
            };
        }
        match signed {
            [true, true] => dot!("tdpbssd"),
            [true, false] => dot!("tdpbsud"),
            [false, true] => dot!("tdpbusd"),
            [false, false] => dot!("tdpbuud"),
        }
    }
}
