//! What a matmul's tasks ask of a weight format: to pack rows of activations, and to sum a task's products.

use super::reading::{Reading, streams_for};
use super::task::{Matmul, Task};
use super::tile::Microkernel;
use crate::cpu::matrix::Shape;
use crate::cpu::memory::{Scratch, Shared};
use crate::cpu::simd::{Isa, Simd};

pub(super) const FOREIGN: &str = "matmul: the matrix was packed for another instruction set";

pub(super) trait Kernel: Copy + Sync {
    type S: Simd;
    const TILE_ROWS: usize;
    /// The fewest panels of a task.
    const LEAST_STREAMS: usize;
    /// What packing a row costs, as a multiple of copying it.
    const PACKING: usize;

    fn vectors(self) -> Self::S;
    /// Panics unless the matrix was packed for it.
    fn check(shape: Shape);
    /// How a matmul of so many `rows` reads its weights.
    fn reading(isa: Isa, rows: usize) -> Reading;
    /// The words of a packed row.
    fn row_len(self, shape: Shape) -> usize;
    /// The words of scratch space that [`Kernel::sum_task`] needs.
    fn spare_len(streams: usize) -> usize;

    /// # Safety
    /// Nothing else uses this row's places meanwhile.
    unsafe fn pack_row(self, row: &[f32], scratch: &mut Scratch, place: Place);

    fn sum_task(self, matmul: &Matmul, task: &Task, spare: &mut [f32], sums: &mut [f32]);
}

/// Where a packed row goes. A block is laid out slice by slice, and within a slice row by row.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub(super) to: &'a Shared<'a, f32>,
    /// The block's first word.
    pub(super) start: usize,
    pub(super) row: usize,
    pub(super) rows: usize,
}

impl<'a> Place<'a> {
    /// The row's part of a slice, if each row has `len` words of it.
    ///
    /// # Safety
    /// Nothing else uses it meanwhile.
    #[inline(always)]
    pub(super) unsafe fn of(self, slice: usize, len: usize) -> &'a mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.to.part(self.start + (slice * self.rows + self.row) * len, len) }
    }
}

impl<R: Microkernel> Kernel for R {
    type S = R::S;
    const TILE_ROWS: usize = <R as Microkernel>::TILE_ROWS;
    const LEAST_STREAMS: usize = 1;
    const PACKING: usize = <R as Microkernel>::PACKING;

    fn vectors(self) -> R::S {
        self.simd()
    }

    fn check(shape: Shape) {
        assert!(shape.lanes == R::S::LANES && shape.panel_len() == R::words(shape.steps()), "{FOREIGN}");
    }

    fn reading(isa: Isa, rows: usize) -> Reading {
        let streams = streams_for(isa, rows, [R::FEWEST_STREAMS, R::S::TILE_VECTORS]);
        Reading::new(isa, streams, rows > <R as Microkernel>::TILE_ROWS)
    }

    fn row_len(self, shape: Shape) -> usize {
        shape.steps().div_ceil(R::SLICE) * R::ROW_WORDS
    }

    fn spare_len(streams: usize) -> usize {
        streams * R::Wide::words(R::SLICE)
    }

    unsafe fn pack_row(self, row: &[f32], scratch: &mut Scratch, place: Place) {
        self.enter(
            #[inline(always)]
            // SAFETY: each slice of the row has a place of its own, which `pack` asks for once.
            || self.pack(row, scratch, |slice| unsafe { place.of(slice, R::ROW_WORDS) }),
        )
    }

    fn sum_task(self, matmul: &Matmul, task: &Task, spare: &mut [f32], sums: &mut [f32]) {
        matmul.sum(self, task, spare, sums);
    }
}
