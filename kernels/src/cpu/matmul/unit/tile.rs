//! What the matmul asks of a matrix unit's kernel.

use super::super::tile::Microkernel;
use crate::cpu::memory::Scratch;

/// The innermost loop of the matmul on one unit, for one weight format.
pub(crate) trait UnitKernel: Copy + Sync {
    /// The microkernel whose panels it reads, and whose sums it gives.
    type Base: Microkernel;
    /// The most rows of a tile, and its panels.
    const ROWS: usize;
    const PANELS: usize;
    /// The words of a slice of a packed row.
    const ROW_WORDS: usize;
    /// The words of [`UnitTile::spare`].
    const SPARE_WORDS: usize;

    fn base(self) -> Self::Base;

    /// Calls `work` with the unit ready for tiles of so many `rows`.
    fn with_unit(self, rows: usize, work: impl FnOnce());

    /// As [`Microkernel::pack`].
    fn pack<'a>(self, row: &[f32], scratch: &mut Scratch, place: impl Fn(usize) -> &'a mut [f32]);

    /// `from` has some `steps` of a panel, from the start of a slice on, and `to` has [`staged_words`].
    fn stage(self, from: &[f32], steps: usize, to: &mut [f32]);

    /// Adds the tile's products to its sums.
    ///
    /// # Safety
    /// It is called within [`UnitKernel::with_unit`], for the tile's rows.
    unsafe fn add(self, tile: UnitTile);
}

/// Some rows times a slice of some panels.
pub(crate) struct UnitTile<'a> {
    pub(super) rows: usize,
    /// How many of the first rows an earlier tile has added. All tiles of a task are equally tall, so the last overlaps.
    pub(super) done: usize,
    pub(super) steps: usize,
    pub(super) activations: &'a [f32],
    pub(super) staged: &'a [f32],
    pub(super) spare: &'a mut [f32],
    /// They start with the first row's, and each row has a vector for each panel.
    pub(super) sums: &'a mut [f32],
    pub(super) sums_stride: usize,
}

/// The words of a staged slice of one panel.
pub(super) fn staged_words<U: UnitKernel>() -> usize {
    <U::Base as Microkernel>::Wide::words(U::Base::SLICE)
}
