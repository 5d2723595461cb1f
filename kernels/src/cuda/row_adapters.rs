//! Multi-LoRA: each row has its own adapter, or none. A plain matmul's rows are grouped by adapter for two grouped GEMMs.

use std::iter::repeat_n;

use super::launch::Grid;
use super::lora::Among;
use super::matmul::Grouping;
use super::operands::word;
use super::params::{Gather, Group, Rows};
use super::workspace::StagedGroups;
use super::{Adapted, Context, Lora};
use crate::Result;
use crate::adapted::Chosen;

/// The rows of a grouped GEMM, several of which belong to each of a step's `rows`.
#[derive(Clone, Copy)]
pub(super) struct Places<'a> {
    pub(super) count: usize,
    pub(super) rows: usize,
    pub(super) row_of: &'a dyn Fn(usize) -> usize,
}

impl Context {
    /// The LoRAs of an operation's `rows`. Steps that have adapters keep their CUDA graphs apart from those that do not.
    pub(super) fn chosen<'a>(&self, matrix: &'a Adapted, rows: usize) -> Option<Chosen<'a, Lora>> {
        matrix.check_rows(rows);
        matrix.chosen().inspect(|_| self.queue().has_adapters = true)
    }

    /// Adds each row's own LoRA to its `sums`.
    ///
    /// # Safety
    /// As for [`Context::multiply`].
    pub(super) unsafe fn add_by_row(&self, matrix: &Adapted, input: Rows, rows: usize, sums: Rows) -> Result<()> {
        let Some(chosen) = self.chosen(matrix, rows).filter(|it| it.loras().any(|lora| lora.is_some())) else {
            return Ok(());
        };
        // With the padding, a CUDA graph outlasts an adapter's coming or going.
        let padded = chosen.loras().len().next_power_of_two();
        let loras = Vec::from_iter(chosen.loras().chain(repeat_n(None, padded)).take(padded));
        let usual_rows = rows.div_ceil(padded);
        let most = self.group_rows(loras.iter().flatten().flat_map(|lora| [&lora.shrink, &lora.expand]), usual_rows);
        let StagedGroups { groups: (count, groups), order, .. } = self.group_by_adapter(&chosen, most)?;
        let grouping = Grouping { groups, count, order, repeats: 1, usual_rows, most_rows: rows };
        // SAFETY: the caller's, each LoRA was found to fit the matrix, and the groups were cut for the factors' tiling.
        unsafe {
            self.add_grouped(loras.iter().copied(), grouping, input, rows, sums)?;
            for (adapter, lora) in loras.iter().enumerate() {
                lora.map_or(Ok(()), |lora| self.shift(lora, || chosen.rows_of(adapter), sums))?;
            }
        }
        Ok(())
    }

    /// Sorts the rows by adapter, into groups of at `most` so many. Rows without one come last, in no group.
    fn group_by_adapter(&self, chosen: &Chosen<Lora>, most: usize) -> Result<StagedGroups> {
        let submission = self.queue().submission();
        let key = (submission, self.queue().is_in_section(), chosen.revision(), most);
        if let Some(staged) = self.lora.groups.get().filter(|staged| staged.key == key) {
            return Ok(staged);
        }
        let adapter_of = |row: &u32| chosen.rows()[*row as usize];
        let (mut order, mut groups, mut first) = (Vec::from_iter(0..word(chosen.rows().len())), Vec::new(), 0);
        order.sort_by_key(|row| adapter_of(row).unwrap_or(usize::MAX));
        for rows in order.chunk_by(|row, next| adapter_of(row) == adapter_of(next)).flat_map(|rows| rows.chunks(most)) {
            let count = word(rows.len());
            groups.extend(adapter_of(&rows[0]).map(|adapter| Group { matrix: word(adapter), first, count }));
            first += count;
        }
        let groups = self.stage_groups(groups.into_iter())?;
        let staged = StagedGroups { key, groups, order: self.queue().stage(&order)? };
        self.lora.groups.set(Some(staged));
        Ok(staged)
    }

    /// The same for experts or heads. Only the device knows an expert's rows, so each adapter's LoRAs are computed for
    /// all the `places`, and added to its own.
    ///
    /// # Safety
    /// As for [`Context::multiply_grouped`].
    pub(super) unsafe fn add_by_row_grouped<'a>(
        &self,
        matrices: impl ExactSizeIterator<Item = &'a Adapted> + Clone,
        grouping: Grouping,
        input: Rows,
        places: Places,
        sums: Rows,
    ) -> Result<()> {
        let all: Option<Vec<_>> = matrices.clone().map(|matrix| self.chosen(matrix, places.rows)).collect();
        let Some(all) = all else { return Ok(()) };
        let grouping = self.for_factors(matrices.map(|it| &**it), grouping);
        for adapter in 0..all[0].loras().len() {
            let loras = Vec::from_iter(all.iter().map(|chosen| chosen.loras().nth(adapter).flatten()));
            let Some(first) = loras.iter().flatten().next() else { continue };
            let is_plain = |lora: &&Lora| !lora.is_scaled && lora.shifts().is_none();
            assert!(loras.iter().flatten().all(is_plain), "an expert's or a head's LoRA is scaled or shifted");
            let (addends, width) = (self.addends_for(first, places.count, sums)?, first.expand.sums());
            let is_own = |place: &usize| all[0].rows()[(places.row_of)(*place)] == Some(adapter);
            let own = Vec::from_iter((0..places.count).filter(is_own));
            // SAFETY: the caller's, and the addends were sized for all the places.
            unsafe {
                if loras.iter().any(Option::is_none) {
                    let zeros = Gather::copy(addends, addends, 0, width);
                    self.launch(self.kernels.gather.on(Grid::across(places.count, width), zeros));
                }
                self.expand_grouped(loras.iter().copied(), grouping, input, places.count, addends)?;
                self.add_to_rows(first, (addends, first.scales()), sums, Among::Listed(&own))?;
            }
        }
        Ok(())
    }
}
