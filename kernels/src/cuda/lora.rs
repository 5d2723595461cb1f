//! A LoRA beside its base: two thin GEMMs give each row an addend, which joins the base's sums before the epilogue.

use std::ptr::null;

use super::launch::Grid;
use super::matmul::Grouping;
use super::operands::word;
use super::params::{AddLora, Rows, TALL_ROWS, THIN_ROWS};
use super::{Adapted, Context, Lora};
use crate::Result;

impl Context {
    /// As [`Context::multiply`], with the matrix's LoRA.
    ///
    /// # Safety
    /// As for that.
    pub(super) unsafe fn multiply_adapted(&self, matrix: &Adapted, input: Rows, rows: usize, sums: Rows) -> Result<()> {
        // SAFETY: the caller's, and the LoRA was found to fit the matrix when it was made.
        unsafe {
            self.multiply(matrix, input, rows, sums)?;
            let Some(lora) = &matrix.lora else { return Ok(()) };
            assert!(!lora.is_table, "matmul: the LoRA is a table's");
            let shrunk = self.shrunk_for(lora, rows)?;
            self.multiply(&lora.shrink, input, rows, shrunk)?;
            self.expand(lora, shrunk, rows, sums)
        }
    }

    /// As [`Context::multiply_grouped`]. Each matrix may have a LoRA of any rank, or none.
    ///
    /// # Safety
    /// As for that.
    pub(super) unsafe fn multiply_grouped_adapted<'a>(
        &self,
        matrices: impl ExactSizeIterator<Item = &'a Adapted> + Clone,
        grouping: Grouping,
        input: Rows,
        rows: usize,
        sums: Rows,
    ) -> Result<()> {
        let (bases, loras) = (matrices.clone().map(|it| &**it), matrices.map(|it| it.lora.as_deref()));
        // SAFETY: the caller's.
        unsafe { self.multiply_grouped(bases.clone().map(Some), grouping, input, rows, sums) }?;
        let Some(widest) = loras.clone().flatten().max_by_key(|lora| lora.expand.inputs) else { return Ok(()) };
        assert!(loras.clone().flatten().all(|lora| !lora.is_table), "matmul: the LoRA is a table's");
        // The groups were cut for the bases' tilings, and must fit that of the factors too.
        let is_thin = self.group_rows(bases, grouping.usual_rows) <= THIN_ROWS as usize;
        let grouping = Grouping { usual_rows: if is_thin { THIN_ROWS } else { TALL_ROWS } as usize, ..grouping };
        let (shrunk, addends) = (self.shrunk_for(widest, rows)?, self.addends_for(widest, rows, sums)?);
        let scales = Vec::from_iter(loras.clone().map(|lora| lora.map_or(null(), Lora::scales)));
        let (scales, width) = (self.queue().stage(&scales)?, widest.expand.sums());
        let add = AddLora { sums, addends, scales, groups: grouping.groups, order: grouping.order, width: word(width) };
        // SAFETY: the caller's, and both scratches have these rows for the largest rank.
        unsafe {
            self.multiply_grouped(loras.clone().map(|it| Some(&it?.shrink)), grouping, input, rows, shrunk)?;
            let expands = loras.map(|it| Some(&it?.expand));
            self.multiply_grouped(expands, Grouping { repeats: 1, ..grouping }, shrunk, rows, addends)?;
            self.launch(self.kernels.add_lora.on(Grid::across(grouping.count, width), add));
        }
        Ok(())
    }

    /// Scratch for so many shrunk `rows`.
    pub(super) fn shrunk_for(&self, lora: &Lora, rows: usize) -> Result<Rows> {
        self.lora.shrunk.rows(&self.device, rows, lora.expand.inputs, lora.expand.kind)
    }

    fn addends_for(&self, lora: &Lora, rows: usize, sums: Rows) -> Result<Rows> {
        self.lora.addends.rows(&self.device, rows, lora.expand.sums(), sums.kind)
    }

    /// Adds the expanded rows to their `sums`, and scales those.
    ///
    /// # Safety
    /// `shrunk` is from [`Context::shrunk_for`], and `sums` has as many rows of the LoRA's results.
    pub(super) unsafe fn expand(&self, lora: &Lora, shrunk: Rows, rows: usize, sums: Rows) -> Result<()> {
        let (addends, width) = (self.addends_for(lora, rows, sums)?, lora.expand.sums());
        let scales = self.queue().stage(&[lora.scales()])?;
        let add = AddLora { sums, addends, scales, groups: null(), order: null(), width: word(width) };
        // SAFETY: the caller's, and the addends were sized for the same rows.
        unsafe {
            self.multiply(&lora.expand, shrunk, rows, addends)?;
            self.launch(self.kernels.add_lora.on(Grid::across(rows, width), add));
        }
        Ok(())
    }
}
