//! A LoRA beside its base: two thin GEMMs give each row an addend, which joins the base's sums before the epilogue.

use std::ptr::null;

use super::launch::Grid;
use super::matmul::Grouping;
use super::operands::word;
use super::params::{AddLora, Group, Rows, TALL_ROWS, THIN_ROWS};
use super::{Adapted, Context, Lora, Matrix};
use crate::Result;

/// Some of an operand's rows.
pub(super) enum Among<'a> {
    First(usize),
    Listed(&'a [usize]),
}

impl Context {
    /// As [`Context::multiply`], with the matrix's LoRA.
    ///
    /// # Safety
    /// As for that.
    pub(super) unsafe fn multiply_adapted(&self, matrix: &Adapted, input: Rows, rows: usize, sums: Rows) -> Result<()> {
        // SAFETY: the caller's, and the LoRA was found to fit the matrix when it was made.
        unsafe {
            self.multiply(matrix, input, rows, sums)?;
            let Some(lora) = matrix.fixed() else { return self.add_by_row(matrix, input, rows, sums) };
            assert!(!lora.is_table, "matmul: the LoRA is a table's");
            let shrunk = self.shrunk_for(lora, rows)?;
            self.multiply(&lora.shrink, input, rows, shrunk)?;
            self.expand(lora, shrunk, rows, sums, None)?;
            self.shift(lora, || (0..rows).collect(), sums)
        }
    }

    /// As [`Context::multiply_grouped`]. Each matrix may have a LoRA of any rank for all its rows, or none.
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
        let (bases, loras) = (matrices.clone().map(|it| &**it), matrices.map(Adapted::fixed));
        assert!(loras.clone().flatten().all(|lora| lora.shifts().is_none()), "only a plain matmul takes shifts");
        // SAFETY: the caller's.
        unsafe {
            self.multiply_grouped(bases.clone().map(Some), grouping, input, rows, sums)?;
            if loras.clone().all(|lora| lora.is_none()) {
                return Ok(());
            }
            self.add_grouped(loras, self.for_factors(bases, grouping), input, rows, sums)
        }
    }

    /// Groups that were cut for the tilings of these `bases` must fit that of the factors too.
    pub(super) fn for_factors<'a>(&self, bases: impl Iterator<Item = &'a Matrix>, grouping: Grouping) -> Grouping {
        let is_thin = self.group_rows(bases, grouping.usual_rows) <= THIN_ROWS as usize;
        Grouping { usual_rows: if is_thin { THIN_ROWS } else { TALL_ROWS } as usize, ..grouping }
    }

    /// Adds each group's LoRA to its `sums`, and scales those.
    ///
    /// # Safety
    /// As for [`Context::expand_grouped`].
    pub(super) unsafe fn add_grouped<'a>(
        &self,
        loras: impl ExactSizeIterator<Item = Option<&'a Lora>> + Clone,
        grouping: Grouping,
        input: Rows,
        rows: usize,
        sums: Rows,
    ) -> Result<()> {
        let widest = widest(loras.clone());
        let (addends, width) = (self.addends_for(widest, rows, sums)?, widest.expand.sums());
        let scales =
            self.queue().stage(&Vec::from_iter(loras.clone().map(|lora| lora.map_or(null(), Lora::scales))))?;
        let add = AddLora { sums, addends, scales, groups: grouping.groups, order: grouping.order, width: word(width) };
        // SAFETY: the caller's, and the addends were sized for the same rows.
        unsafe {
            self.expand_grouped(loras, grouping, input, rows, addends)?;
            self.launch(self.kernels.add_lora.on(Grid::across(grouping.count, width), add));
        }
        Ok(())
    }

    /// Writes the `addends` of each group that has a LoRA, which at least one must.
    ///
    /// # Safety
    /// As for [`Context::multiply_grouped`] with their bases, and the groups fit the tiling of the factors.
    pub(super) unsafe fn expand_grouped<'a>(
        &self,
        loras: impl ExactSizeIterator<Item = Option<&'a Lora>> + Clone,
        grouping: Grouping,
        input: Rows,
        rows: usize,
        addends: Rows,
    ) -> Result<()> {
        assert!(loras.clone().flatten().all(|lora| !lora.is_table), "matmul: the LoRA is a table's");
        let shrunk = self.shrunk_for(widest(loras.clone()), rows)?;
        // SAFETY: the caller's, and the scratch has these rows for the largest rank.
        unsafe {
            self.multiply_grouped(loras.clone().map(|it| Some(&it?.shrink)), grouping, input, rows, shrunk)?;
            let expands = loras.map(|it| Some(&it?.expand));
            self.multiply_grouped(expands, Grouping { repeats: 1, ..grouping }, shrunk, rows, addends)
        }
    }

    /// Scratch for so many shrunk `rows`.
    pub(super) fn shrunk_for(&self, lora: &Lora, rows: usize) -> Result<Rows> {
        self.lora.shrunk.rows(&self.device, rows, lora.expand.inputs, lora.expand.kind)
    }

    pub(super) fn addends_for(&self, lora: &Lora, rows: usize, sums: Rows) -> Result<Rows> {
        self.lora.addends.rows(&self.device, rows, lora.expand.sums(), sums.kind)
    }

    /// Adds the expanded rows, or `only` some of them, to their `sums`, and scales those.
    ///
    /// # Safety
    /// `shrunk` is from [`Context::shrunk_for`], and `sums` has as many rows of the LoRA's results.
    pub(super) unsafe fn expand(
        &self,
        lora: &Lora,
        shrunk: Rows,
        rows: usize,
        sums: Rows,
        only: Option<&[usize]>,
    ) -> Result<()> {
        let addends = self.addends_for(lora, rows, sums)?;
        // SAFETY: the caller's, and the addends were sized for the same rows.
        unsafe {
            self.multiply(&lora.expand, shrunk, rows, addends)?;
            self.add_to_rows(lora, (addends, lora.scales()), sums, only.map_or(Among::First(rows), Among::Listed))
        }
    }

    /// Adds its shifts, if it has any, to some `rows` of the `sums`.
    ///
    /// # Safety
    /// `sums` has those rows of the LoRA's results.
    pub(super) unsafe fn shift(&self, lora: &Lora, rows: impl FnOnce() -> Vec<usize>, sums: Rows) -> Result<()> {
        // SAFETY: the caller's, and the shifts serve any row.
        lora.shifts().map_or(Ok(()), |shifts| unsafe { self.add_to_rows(lora, shifts, sums, Among::Listed(&rows())) })
    }

    /// Adds to the `sums` of some `rows`, and scales those.
    ///
    /// # Safety
    /// The addends and the `sums` have those rows of the LoRA's results, and there is a scale for each result.
    pub(super) unsafe fn add_to_rows(
        &self,
        lora: &Lora,
        (addends, scales): (Rows, *const f32),
        sums: Rows,
        rows: Among,
    ) -> Result<()> {
        let (count, groups) = match rows {
            Among::Listed(listed) => {
                self.stage_groups(listed.iter().map(|&row| Group { matrix: 0, first: word(row), count: 1 }))?
            }
            Among::First(count) => (count, null()),
        };
        let (scales, width) = (self.queue().stage(&[scales])?, lora.expand.sums());
        let add = AddLora { sums, addends, scales, groups, order: null(), width: word(width) };
        // SAFETY: the caller's.
        unsafe { self.launch(self.kernels.add_lora.on(Grid::across(count, width), add)) };
        Ok(())
    }

    /// Pads them with empty ones to a power of two, so that steps with nearly the same groups share a CUDA graph.
    pub(super) fn stage_groups(&self, groups: impl Iterator<Item = Group>) -> Result<(usize, *const Group)> {
        let mut groups = Vec::from_iter(groups);
        groups.resize(groups.len().next_power_of_two(), Group { matrix: 0, first: 0, count: 0 });
        Ok((groups.len(), self.queue().stage(&groups)?))
    }
}

fn widest<'a>(loras: impl Iterator<Item = Option<&'a Lora>>) -> &'a Lora {
    loras.flatten().max_by_key(|lora| lora.expand.inputs).expect("some group has a LoRA")
}
