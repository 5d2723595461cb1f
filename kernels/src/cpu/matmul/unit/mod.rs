//! The matmul on a matrix unit. It reads the panels of a vector microkernel, and its integer sums are as exact, so it
//! gives the same bits. A step of few rows can therefore stay on the vectors, and a row still does not depend on its batch.
//!
//! Each slice of a tile's panels is first *staged*: copied to the first-level cache, in the form that the unit reads.

mod groups;
#[cfg(any(test, target_arch = "aarch64"))]
mod mmla;
#[cfg(test)]
mod tests;
mod tile;
mod tile_integers;
mod tile_pairs;

#[cfg(any(test, target_arch = "aarch64"))]
pub(super) use self::mmla::MmlaIntegers;
use self::tile::{UnitKernel, UnitTile, staged_words};
pub(super) use self::tile_integers::TileIntegers;
pub(super) use self::tile_pairs::TilePairs;
use super::kernel::{Kernel, Place};
use super::reading::Reading;
use super::task::{Matmul, PASS_WORDS, Task};
use super::tile::Microkernel;
use crate::cpu::matrix::Shape;
use crate::cpu::memory::Scratch;
use crate::cpu::simd::{Isa, Simd, prefetch_values};

/// With fewer rows, a matmul waits for memory on the vectors too, and staging would only add to that.
pub(super) const LEAST_ROWS: usize = 12;

#[derive(Clone, Copy)]
pub(super) struct OnUnit<U>(pub(super) U);

impl<U: UnitKernel> Kernel for OnUnit<U> {
    type S = <U::Base as Microkernel>::S;
    const TILE_ROWS: usize = U::ROWS;
    const LEAST_STREAMS: usize = U::PANELS;
    const PACKING: usize = <U::Base as Microkernel>::PACKING;

    fn vectors(self) -> Self::S {
        self.0.base().simd()
    }

    fn check(shape: Shape) {
        U::Base::check(shape);
    }

    fn reading(_: Isa, _: usize) -> Reading {
        Reading { streams: U::PANELS, lead: None }
    }

    fn row_len(self, shape: Shape) -> usize {
        shape.steps().div_ceil(U::Base::SLICE) * U::ROW_WORDS
    }

    fn spare_len(_: usize) -> usize {
        U::PANELS * staged_words::<U>() + U::SPARE_WORDS
    }

    unsafe fn pack_row(self, row: &[f32], scratch: &mut Scratch, place: Place) {
        self.0.base().enter(
            #[inline(always)]
            // SAFETY: each slice of the row has a place of its own, and `pack` holds one at a time.
            || self.0.pack(row, scratch, |slice| unsafe { place.of(slice, U::ROW_WORDS) }),
        );
    }

    fn sum_task(self, matmul: &Matmul, task: &Task, spare: &mut [f32], sums: &mut [f32]) {
        let (depth, panel_len, slice) = (matmul.shape.steps(), matmul.shape.panel_len(), U::Base::SLICE);
        let weights = &matmul.words[task.panels.start * panel_len..task.panels.end * panel_len];
        let (all, sums_stride) = (task.rows.len(), task.sums_stride);
        let tiles = all.div_ceil(U::ROWS);
        let rows = all.div_ceil(tiles);
        let pass_depth = depth.div_ceil(task.activations.len().div_ceil(PASS_WORDS)).next_multiple_of(slice);
        let (staged, spare) = spare.split_at_mut(U::PANELS * staged_words::<U>());
        sums.fill(0.0);
        self.0.with_unit(rows, || {
            for pass in (0..depth).step_by(pass_depth).map(|start| start..depth.min(start + pass_depth)) {
                for (index, panels) in weights.chunks(U::PANELS * panel_len).enumerate() {
                    for start in pass.clone().step_by(slice) {
                        let steps = slice.min(pass.end - start);
                        // A last tile may lack panels. The sums have room for them, and the epilogue ignores those.
                        for (panel, to) in panels.chunks(panel_len).zip(staged.chunks_mut(staged_words::<U>())) {
                            self.0.stage(&panel[U::Base::words(start)..][..U::Base::words(steps)], steps, to);
                        }
                        let next = match start + slice < pass.end {
                            true => index * U::PANELS * panel_len + U::Base::words(start + slice),
                            false => (index + 1) * U::PANELS * panel_len + U::Base::words(pass.start),
                        };
                        let activations = &task.activations[start / slice * all * U::ROW_WORDS..];
                        for tile in 0..tiles {
                            // The tiles share the prefetching of the next slice.
                            let share = U::Base::words(slice).div_ceil(tiles);
                            for ahead in (0..U::PANELS).map(|panel| next + panel * panel_len + tile * share) {
                                prefetch_values(&weights[ahead.min(weights.len())..(ahead + share).min(weights.len())]);
                            }
                            let first = (tile * rows).min(all - rows);
                            let tile = UnitTile {
                                rows,
                                done: tile * rows - first,
                                steps,
                                activations: &activations[first * U::ROW_WORDS..][..rows * U::ROW_WORDS],
                                staged,
                                spare,
                                sums: &mut sums[first * sums_stride + index * U::PANELS * Self::S::LANES..],
                                sums_stride,
                            };
                            // SAFETY: the unit is ready for these rows.
                            unsafe { self.0.add(tile) };
                        }
                    }
                }
            }
        });
    }
}
