//! Packs a matmul's input rows into blocks for the microkernel: slice by slice, and within a slice row by row.

use std::cell::RefCell;
use std::ops::Range;

use super::kernel::{Kernel, Place};
use crate::cpu::matrix::Shape;
use crate::cpu::memory::{Buffer, Scratch, Shared};
use crate::cpu::thread_pool::{ThreadPool, share};

/// The most rows in a block, which are enough to hide the time of reading the weights from memory.
pub(super) const BLOCK_ROWS: usize = 96;

thread_local! {
    /// The packed activations of the block that this thread is on.
    pub(super) static OWN_BLOCK: RefCell<Scratch> = RefCell::default();
}

pub(super) struct Blocks<'a, R> {
    kernel: R,
    input: &'a Buffer,
    /// The number of rows in each block but the last.
    pub(super) rows: usize,
    row_len: usize,
}

impl<'a, R: Kernel> Blocks<'a, R> {
    /// `input` has at least one row.
    pub(super) fn new(kernel: R, input: &'a Buffer, shape: Shape) -> Self {
        let all = input.rows();
        let rows = all.div_ceil(all.div_ceil(BLOCK_ROWS)).next_multiple_of(R::TILE_ROWS).min(all);
        Self { kernel, input, rows, row_len: kernel.row_len(shape) }
    }

    pub(super) fn count(&self) -> usize {
        self.input.rows().div_ceil(self.rows)
    }

    pub(super) fn rows_of(&self, block: usize) -> Range<usize> {
        block * self.rows..self.input.rows().min((block + 1) * self.rows)
    }

    /// Where a block lies in what [`Blocks::pack_all`] returns.
    pub(super) fn place_of(&self, block: usize) -> Range<usize> {
        let rows = self.rows_of(block);
        rows.start * self.row_len..rows.end * self.row_len
    }

    pub(super) fn pack_all<'t>(&self, pool: &ThreadPool, to: &'t mut Scratch) -> &'t [f32] {
        let (rows, to) = (self.input.rows(), to.take(self.input.rows() * self.row_len));
        let (shared, tasks) = (Shared::new(to), pool.tasks_for(R::PACKING * rows * self.input.width()).min(rows));
        // SAFETY: each row has one task.
        pool.run(tasks, |task, scratch| unsafe { self.pack(share(rows, tasks, task), 0, &shared, scratch) });
        to
    }

    pub(super) fn pack_one<'t>(&self, block: usize, to: &'t mut Scratch, scratch: &mut Scratch) -> &'t [f32] {
        let (rows, to) = (self.rows_of(block), to.take(self.place_of(block).len()));
        // SAFETY: `to` is borrowed exclusively.
        unsafe { self.pack(rows.clone(), rows.start, &Shared::new(to), scratch) };
        to
    }

    /// `to` starts with the block whose first row is `first`.
    ///
    /// # Safety
    /// Nothing else uses these rows' places meanwhile.
    unsafe fn pack(&self, rows: Range<usize>, first: usize, to: &Shared<f32>, scratch: &mut Scratch) {
        for row in rows {
            let block = self.rows_of(row / self.rows);
            let place =
                Place { to, start: (block.start - first) * self.row_len, row: row - block.start, rows: block.len() };
            // SAFETY: the caller's promise.
            unsafe { self.kernel.pack_row(self.input.row(row), scratch, place) };
        }
    }
}
