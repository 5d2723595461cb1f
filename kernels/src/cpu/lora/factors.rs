//! A LoRA's two factors, packed to go with the panels of its base.

use std::iter::repeat;
use std::ops::Range;

use super::kernels::{self, Panel, RANK_TILE};
use crate::cpu::context::Context;
use crate::cpu::matrix::Shape;
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{MAX_LANES, Simd, with_simd};
use crate::cpu::thread_pool::share;
use crate::{Fusion, LoraWeights, NO_ROW, Tensor};

pub struct Lora {
    /// Each row is padded to whole vectors. Unless it is a table's, the rows are padded to whole tiles.
    pub(super) shrink: Tensor,
    /// It has a row of one vector for each rank of each panel.
    expand: Tensor,
    /// They go with the base's panels, or for a table with the vectors of a row.
    panels: Vec<Panel>,
    /// For each panel, a vector of scales and then one of shifts. It is empty if they would change nothing.
    affine: Vec<f32>,
    /// It is padded to whole tiles.
    pub(super) rank: usize,
    pub(super) is_table: bool,
}

impl Lora {
    pub(in crate::cpu) fn new(context: &Context, base: Shape, weights: &LoraWeights) -> Self {
        let Shape { outputs, inputs, lanes, .. } = base;
        let (parts, is_table) = (base.panels_per_vector(), weights.is_table);
        let fits = weights.fits(parts * outputs, inputs) && !(is_table && base.fusion == Fusion::Gated);
        assert!(fits, "adapt: the LoRA does not fit its base");
        let (rank, all) = (weights.rank(), weights.expand().into_f32());
        let (width, has_affine) = (weights.scales.len() / parts, weights.is_scaled() || weights.shifts.is_some());
        let (mut panels, mut expand, mut affine) = (Vec::new(), Vec::new(), Vec::new());
        for (first, part) in (0..width).step_by(lanes).flat_map(|first| (0..parts).map(move |part| (first, part))) {
            let results = part * width + first..part * width + width.min(first + lanes);
            let own = all[results.start * rank..results.end * rank].chunks(rank);
            let is_used = |at: &usize| own.clone().any(|row| row[*at] != 0.0);
            let ranks = (0..rank).find(is_used).zip((0..rank).rfind(is_used)).map_or(0..0, |it| it.0..it.1 + 1);
            let start = expand.len();
            expand.resize(start + ranks.len() * lanes, 0.0);
            for (lane, row) in own.enumerate() {
                expand[start..].chunks_mut(lanes).zip(&row[ranks.clone()]).for_each(|(to, &weight)| to[lane] = weight);
            }
            panels.push(Panel::new(ranks, start / lanes));
            if has_affine {
                let shifts = weights.shifts.as_ref().map_or(&[][..], |shifts| &shifts[results.clone()]);
                for values in [&weights.scales[results], shifts] {
                    affine.extend(values.iter().chain(repeat(&0.0)).take(lanes));
                }
            }
        }

        let (shrink, rank) = (weights.shrink(), rank.next_multiple_of(RANK_TILE));
        let shrink = match is_table {
            true => shrink.select_columns(0..rank),
            false => {
                let stride = inputs.next_multiple_of(MAX_LANES);
                let mut padded = shrink.select_columns(0..stride).into_f32();
                padded.resize(rank * stride, 0.0);
                Tensor::new(padded, stride).to_dtype(weights.dtype)
            }
        };
        context.most_rank.set(context.most_rank.get().max(rank));
        Self { shrink, expand: Tensor::new(expand, lanes).to_dtype(weights.dtype), panels, affine, rank, is_table }
    }

    /// Where the expansion of a `panel` starts to read. The first panel follows the last.
    pub(super) fn address_of(&self, panel: usize) -> usize {
        self.panels[panel % self.panels.len()].address(&self.expand)
    }

    /// Expands the `shrunk` rows into their `sums` for these `panels`. Both come with their strides. The `next` address
    /// is where the expansion after this one starts to read.
    pub(super) fn expand<S: Simd>(
        &self,
        s: S,
        panels: Range<usize>,
        shrunk: (&[f32], usize),
        sums: (&mut [f32], usize),
        next: usize,
    ) {
        let affine = self.affine.get(2 * panels.start * S::LANES..2 * panels.end * S::LANES);
        kernels::expand(s, &self.expand, &self.panels[panels], affine, shrunk, sums, next);
    }

    /// Updates the `columns` of these `rows`, which the lookup of all the `ids` in its base has filled.
    pub(in crate::cpu) fn add_to_lookup(
        &self,
        context: &Context,
        (ids, rows): (&[u32], Range<usize>),
        scale: f32,
        output: &mut Buffer,
        columns: Range<usize>,
    ) {
        assert!(self.is_table, "embed: the LoRA is not a table's");
        let (isa, output, width) = (context.isa, output.share(), self.panels.len() * self.expand.columns());
        let tasks = context.pool.tasks_for(rows.len() * columns.len()).min(rows.len());
        context.pool.run(tasks, |task, scratch| {
            let (sums, shrunk) = scratch.take(width + self.rank).split_at_mut(width);
            for row in share(rows.len(), tasks, task).map(|row| rows.start + row).filter(|&row| ids[row] != NO_ROW) {
                self.shrink.values().widen(ids[row] as usize * self.rank, shrunk);
                shrunk.iter_mut().for_each(|value| *value *= scale);
                // SAFETY: each row has one task.
                let to = unsafe { output.part(row, columns.clone()) };
                sums[..to.len()].copy_from_slice(to);
                let (panels, next) = (0..self.panels.len(), self.address_of(0));
                with_simd!(isa, |s| self.expand(s, panels, (shrunk, self.rank), (sums, width), next));
                to.copy_from_slice(&sums[..to.len()]);
            }
        });
    }
}
