//! AMX on int8 and int4 panels. A group of a panel is a tile as it lies, and one instruction multiplies it.

use super::super::integers::Integers;
use super::super::tile::Microkernel;
use super::groups::{self, Staged, add_group};
use super::tile::{UnitKernel, UnitTile};
use crate::cpu::memory::Scratch;
use crate::cpu::quantize::QUADS;
use crate::cpu::simd::{ACTIVATIONS, Dots, Simd, TILE_SIDE, TileConfig, Tiles, WEIGHTS, vectorized};

/// Each of so many groups has a tile of sums, so that the multiplications need not wait for the stores.
const GROUPS_AT_ONCE: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct TileIntegers<'m, T: Tiles, const NIBBLES: bool>(pub(crate) T, pub(crate) Integers<'m, T::D, NIBBLES>);

type S<T> = <<T as Tiles>::D as Dots>::S;

impl<'m, T: Tiles, const NIBBLES: bool> UnitKernel for TileIntegers<'m, T, NIBBLES> {
    type Base = Integers<'m, T::D, NIBBLES>;
    const ROWS: usize = TILE_SIDE;
    const PANELS: usize = 1;
    const ROW_WORDS: usize = groups::row_words::<S<T>>();
    const SPARE_WORDS: usize = GROUPS_AT_ONCE * TILE_SIDE * S::<T>::LANES;

    fn base(self) -> Self::Base {
        self.1
    }

    fn with_unit(self, rows: usize, work: impl FnOnce()) {
        self.0.with_tiles(TileConfig::new(rows, S::<T>::LANES), work);
    }

    #[inline(always)]
    fn pack<'a>(self, row: &[f32], scratch: &mut Scratch, place: impl Fn(usize) -> &'a mut [f32]) {
        groups::pack(self.1, row, scratch, place);
    }

    fn stage(self, from: &[f32], steps: usize, to: &mut [f32]) {
        vectorized!(self.1.simd(), self.1.widen(from, steps, to));
    }

    unsafe fn add(self, UnitTile { rows, done, steps, activations, staged, spare, sums, sums_stride }: UnitTile) {
        const { assert!(QUADS == TILE_SIDE && GROUPS_AT_ONCE <= ACTIVATIONS) };
        let (tiles, s, lanes) = (self.0, self.1.simd(), S::<T>::LANES);
        let (staged, spare) = (Staged::new::<S<T>>(staged, steps), &mut spare[..Self::SPARE_WORDS]);
        assert!(steps <= lanes && activations.len() == rows * Self::ROW_WORDS);
        vectorized!(s, {
            for first in (0..steps).step_by(GROUPS_AT_ONCE) {
                let count = GROUPS_AT_ONCE.min(steps - first);
                macro_rules! multiply {
                    ($($tile:literal)*) => {$(
                        if $tile < count {
                            const A: usize = ACTIVATIONS + $tile % 2;
                            const W: usize = WEIGHTS + $tile % 2;
                            // SAFETY: the caller has configured the tiles for these rows, each of which has this group
                            // (asserted above). `quads` has a tile of weights.
                            unsafe {
                                tiles.zero::<$tile>();
                                tiles.load::<A>(activations.as_ptr().add((first + $tile) * QUADS), Self::ROW_WORDS);
                                tiles.load::<W>(staged.quads::<S<T>>(first + $tile).as_ptr(), lanes);
                                tiles.dot::<$tile, A, W>([true, T::D::WEIGHT_OFFSET == 0.0]);
                            }
                        }
                    )*};
                }
                multiply!(0 1 2 3);
                macro_rules! store {
                    ($($tile:literal)*) => {$(
                        if $tile < count {
                            // SAFETY: `spare` was cut to hold these sums for the most rows.
                            unsafe { tiles.store::<$tile>(spare.as_mut_ptr().add($tile * lanes), GROUPS_AT_ONCE * lanes) };
                        }
                    )*};
                }
                store!(0 1 2 3);

                let mut scales = [s.splat(0.0); GROUPS_AT_ONCE];
                for (group, scales) in scales.iter_mut().enumerate().take(count) {
                    *scales = staged.scales(s, first + group);
                }
                let each_row =
                    activations.chunks_exact(Self::ROW_WORDS).zip(spare.chunks_exact(GROUPS_AT_ONCE * lanes));
                for ((row, integers), sums) in each_row.zip(sums.chunks_mut(sums_stride)).skip(done) {
                    let mut sum = s.read(sums);
                    for (group, &scales) in scales.iter().enumerate().take(count) {
                        sum = add_group(s, sum, s.read(&integers[group * lanes..]), scales, row, first + group);
                    }
                    s.write(sums, sum);
                }
            }
        });
    }
}
