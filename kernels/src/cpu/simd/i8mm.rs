//! Arm's `i8mm`, as on Graviton 3 and later. Stable Rust has no intrinsic for `smmla`.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::neon::Dotprod;
use super::traits::intrinsics;
use super::units::Mmla;

type V = float32x4_t;

#[derive(Clone, Copy, Debug)]
pub(crate) struct I8mm(pub(crate) Dotprod);

impl I8mm {
    pub(super) fn detect(dots: Dotprod) -> Option<Self> {
        is_aarch64_feature_detected!("i8mm").then_some(Self(dots))
    }
}

impl Mmla for I8mm {
    type D = Dotprod;

    #[inline(always)]
    fn enter(self, work: impl FnOnce()) {
        #[target_feature(enable = "dotprod,i8mm")]
        #[inline(never)]
        fn entered(work: impl FnOnce()) {
            work();
        }
        // SAFETY: only `detect` makes an `I8mm`, after finding these features.
        unsafe { entered(work) }
    }

    intrinsics! {
        fn zip_lanes(a: V, b: V) -> [V; 2] { [vzip1q_f32(a, b), vzip2q_f32(a, b)] }
        fn zip_halves(a: V, b: V) -> [V; 2] {
            let (a, b) = (vreinterpretq_f64_f32(a), vreinterpretq_f64_f32(b));
            [vreinterpretq_f32_f64(vzip1q_f64(a, b)), vreinterpretq_f32_f64(vzip2q_f64(a, b))]
        }
        fn mmla(sums: V, rows: V, columns: V) -> V { smmla(sums, rows, columns) }
    }
}

#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: V, rows: V, columns: V) -> V {
    // SAFETY: the function has the instruction, and it touches no memory.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums,
            in(vreg) rows,
            in(vreg) columns,
            options(nomem, nostack),
        );
    }
    sums
}
