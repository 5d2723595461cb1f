//! `i8mm` on int8 and int4 panels. One instruction multiplies two quads of two rows by those of two outputs.

#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use super::super::integers::Integers;
use super::super::tile::Microkernel;
use super::groups::{self, Staged, add_group};
use super::tile::{UnitKernel, UnitTile, staged_words};
use crate::cpu::matrix::integers::scale_vectors;
use crate::cpu::memory::Scratch;
use crate::cpu::quantize::QUADS;
use crate::cpu::simd::{Dots, Mmla, Simd, vectorized};

const LANES: usize = 4;
/// A tile's sums take sixteen registers, its weights eight, and its activations the rest.
const ROWS: usize = 8;
const PANELS: usize = 2;

#[derive(Clone, Copy)]
pub(crate) struct MmlaIntegers<'m, M: Mmla, const NIBBLES: bool>(pub(crate) M, pub(crate) Integers<'m, M::D, NIBBLES>);

type S<M> = <<M as Mmla>::D as Dots>::S;

impl<'m, M: Mmla, const NIBBLES: bool> UnitKernel for MmlaIntegers<'m, M, NIBBLES> {
    type Base = Integers<'m, M::D, NIBBLES>;
    const ROWS: usize = ROWS;
    const PANELS: usize = PANELS;
    const ROW_WORDS: usize = groups::row_words::<S<M>>();
    const SPARE_WORDS: usize = 0;

    fn base(self) -> Self::Base {
        self.1
    }

    fn with_unit(self, _: usize, work: impl FnOnce()) {
        const { assert!(S::<M>::LANES == LANES && M::D::WEIGHT_OFFSET == 0.0) };
        work();
    }

    #[inline(always)]
    fn pack<'a>(self, row: &[f32], scratch: &mut Scratch, place: impl Fn(usize) -> &'a mut [f32]) {
        groups::pack(self.1, row, scratch, place);
    }

    /// Every two vectors become both quads of the first two outputs, and both of the last two.
    fn stage(self, from: &[f32], steps: usize, to: &mut [f32]) {
        let s = self.1.simd();
        vectorized!(s, {
            self.1.widen(from, steps, to);
            for two in to[scale_vectors(steps) * LANES..][..steps * QUADS * LANES].chunks_exact_mut(2 * LANES) {
                let [first, second] = self.0.zip_lanes(s.read(two), s.read(&two[LANES..]));
                s.write(two, first);
                s.write(&mut two[LANES..], second);
            }
        });
    }

    unsafe fn add(self, UnitTile { rows, done, steps, activations, staged, sums, sums_stride, .. }: UnitTile) {
        let (unit, s, sums) = (self.0, self.1.simd(), &mut sums[..(rows - 1) * sums_stride + PANELS * LANES]);
        let staged = [0, 1].map(|panel| Staged::new::<S<M>>(&staged[panel * staged_words::<Self>()..], steps));
        // A short tile repeats its last row.
        let packed: [&[f32]; ROWS] =
            std::array::from_fn(|row| &activations[row.min(rows - 1) * Self::ROW_WORDS..][..Self::ROW_WORDS]);
        unit.enter(
            #[inline(always)]
            || {
                for group in 0..steps.min(LANES) {
                    let weights = [staged[0].quads::<S<M>>(group), staged[1].quads::<S<M>>(group)];
                    let mut integers = [[[s.splat(0.0); 2]; PANELS]; ROWS / 2];
                    for four in 0..QUADS / 4 {
                        let mut columns = [[s.splat(0.0); 4]; PANELS];
                        for panel in 0..PANELS {
                            for vector in 0..4 {
                                columns[panel][vector] = s.read(&weights[panel][(4 * four + vector) * LANES..]);
                            }
                        }
                        let at = group * QUADS + 4 * four;
                        for pair in 0..ROWS / 2 {
                            let both =
                                unit.zip_halves(s.read(&packed[2 * pair][at..]), s.read(&packed[2 * pair + 1][at..]));
                            for vector in 0..4 {
                                for panel in 0..PANELS {
                                    let sum = &mut integers[pair][panel][vector % 2];
                                    *sum = unit.mmla(*sum, both[vector / 2], columns[panel][vector]);
                                }
                            }
                        }
                    }
                    let scales = [staged[0].scales(s, group), staged[1].scales(s, group)];
                    for row in 0..ROWS {
                        for panel in 0..if (done..rows).contains(&row) { PANELS } else { 0 } {
                            let [first, second] = integers[row / 2][panel];
                            let own = unit.zip_halves(first, second)[row % 2];
                            let sum = &mut sums[row * sums_stride + panel * LANES..][..LANES];
                            s.write(sum, add_group(s, s.read(sum), own, scales[panel], packed[row], group));
                        }
                    }
                }
            },
        );
    }
}
