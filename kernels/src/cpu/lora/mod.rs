//! A LoRA beside its base. One job shrinks every row, and each task of the base's matmul then expands its own rows into
//! its sums, while those are still in its cache.
//!
//! Rows are shrunk in *groups* that each have one LoRA or none: all the rows of a matmul, an expert's, or a head's.

mod kernels;

use std::ops::Range;

use self::kernels::{RANK_TILE, ROW_TILE};
use super::context::Context;
use super::matrix::{Matrix, Shape};
use super::memory::{Buffer, Scratch, Shared};
use super::simd::{MAX_LANES, Simd, with_simd};
use super::thread_pool::share;
use crate::{Fusion, LoraWeights, NO_ROW, Tensor};

pub type Adapted = crate::Adapted<Matrix, Lora>;

pub struct Lora {
    /// Each row is padded to whole vectors. Unless it is a table's, the rows are padded to whole tiles.
    shrink: Tensor,
    /// It has a row of one vector for each rank of each panel.
    expand: Tensor,
    /// They go with the base's panels, or for a table with the vectors of a row.
    panels: Vec<Panel>,
    /// A vector for each panel.
    scales: Vec<f32>,
    /// It is padded to whole tiles.
    rank: usize,
    is_table: bool,
}

struct Panel {
    /// Its weights are zeros for any other rank, since those belong to other parts.
    ranks: Range<usize>,
    first_row: usize,
}

impl Lora {
    pub(super) fn new(context: &Context, base: Shape, weights: &LoraWeights) -> Self {
        let Shape { outputs, inputs, lanes, .. } = base;
        let (parts, is_table) = (base.panels_per_vector(), weights.is_table);
        let fits = weights.fits(parts * outputs, inputs) && !(is_table && base.fusion == Fusion::Gated);
        assert!(fits, "adapt: the LoRA does not fit its base");
        let (rank, all) = (weights.rank(), weights.expand().into_f32());
        let (width, mut panels, mut expand, mut scales) = (weights.scales.len() / parts, vec![], vec![], vec![]);
        for (first, part) in (0..width).step_by(lanes).flat_map(|first| (0..parts).map(move |part| (first, part))) {
            let results = part * width + first..part * width + width.min(first + lanes);
            let of_rank = |at: usize| all[results.start * rank..results.end * rank][at..].iter().step_by(rank);
            let is_used = |at: &usize| of_rank(*at).any(|&weight| weight != 0.0);
            let ranks = (0..rank).find(is_used).zip((0..rank).rfind(is_used)).map_or(0..0, |it| it.0..it.1 + 1);
            panels.push(Panel { ranks: ranks.clone(), first_row: expand.len() / lanes });
            expand.extend(ranks.flat_map(|at| of_rank(at).chain(std::iter::repeat(&0.0)).take(lanes)));
            scales.extend(weights.scales[results].iter().chain(std::iter::repeat(&0.0)).take(lanes));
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
        Self { shrink, expand: Tensor::new(expand, lanes).to_dtype(weights.dtype), panels, scales, rank, is_table }
    }

    /// Updates the `columns` that the lookup of `ids` in its base has filled.
    pub(super) fn add_to_lookup(
        &self,
        context: &Context,
        ids: &[u32],
        scale: f32,
        output: &mut Buffer,
        columns: Range<usize>,
    ) {
        assert!(self.is_table, "embed: the LoRA is not a table's");
        let (isa, output) = (context.isa, output.share());
        let tasks = context.pool.tasks_for(ids.len() * columns.len()).min(ids.len());
        context.pool.run(tasks, |task, scratch| {
            let (sums, shrunk) = scratch.take(self.scales.len() + self.rank).split_at_mut(self.scales.len());
            for row in share(ids.len(), tasks, task).filter(|&row| ids[row] != NO_ROW) {
                self.shrink.values().widen(ids[row] as usize * self.rank, shrunk);
                shrunk.iter_mut().for_each(|value| *value *= scale);
                // SAFETY: each row has one task.
                let to = unsafe { output.part(row, columns.clone()) };
                sums[..to.len()].copy_from_slice(to);
                let addend = Addend { lora: self, shrunk, stride: self.rank };
                with_simd!(isa, |s| addend.add_to(s, 0..1, 0..self.panels.len(), sums, self.scales.len()));
                to.copy_from_slice(&sums[..to.len()]);
            }
        });
    }
}

/// Every row's ranks, once it has been shrunk.
#[derive(Clone, Copy, Default)]
pub(super) struct Shrunk<'a> {
    values: &'a [f32],
    stride: usize,
}

impl<'a> Shrunk<'a> {
    /// `group` gives the matrix and the rows of each of so many `groups`, which follow each other from row zero on.
    pub(super) fn new<'b>(
        context: &Context,
        to: &'a mut Scratch,
        groups: usize,
        group: &(dyn Fn(usize) -> (&'b Adapted, Range<usize>) + Sync),
        input: &(dyn Fn(usize) -> &'b [f32] + Sync),
    ) -> Self {
        let (stride, isa) = (context.most_rank.get(), context.isa);
        if stride == 0 {
            return Self::default();
        }
        let (mut rows, mut work) = (0, 0);
        for (matrix, own) in (0..groups).map(group) {
            assert_eq!(own.start, rows, "matmul: the groups do not follow each other");
            assert!(matrix.lora.as_ref().is_none_or(|lora| !lora.is_table), "matmul: the LoRA is a table's");
            work += matrix.lora.as_ref().map_or(0, |lora| own.len() * lora.rank * matrix.shape.inputs / MAX_LANES);
            rows = own.end;
        }
        // The room is taken even if no group needs it, so that the warm-up takes the most that any step does.
        let values = to.take(rows * stride);
        let (shared, pieces) = (Shared::new(values), context.pool.tasks_for(work).div_ceil(groups.max(1)));
        context.pool.run(if rows > 0 { groups * pieces } else { 0 }, |task, _| {
            let (matrix, rows) = group(task / pieces);
            let Some(lora) = &matrix.lora else { return };
            let across = lora.rank / RANK_TILE;
            for tile in share(rows.len().div_ceil(ROW_TILE) * across, pieces, task % pieces) {
                let (first, rank) = (rows.start + tile / across * ROW_TILE, tile % across * RANK_TILE);
                let count = ROW_TILE.min(rows.end - first);
                let inputs = std::array::from_fn(|row| input(first + row.min(count - 1)));
                let sums = with_simd!(isa, |s| kernels::shrink(s, &lora.shrink, rank, inputs, count));
                for (row, sums) in (first..).zip(&sums[..count]) {
                    // SAFETY: no two groups have a row in common (asserted above), and each tile has one task.
                    unsafe { shared.part(row * stride + rank, RANK_TILE) }.copy_from_slice(sums);
                }
            }
        });
        Self { values, stride }
    }

    /// What `matrix` adds to the sums of the rows from `first` on.
    pub(super) fn addend(self, matrix: &'a Adapted, first: usize) -> Option<Addend<'a>> {
        let lora = matrix.lora.as_deref()?;
        Some(Addend { lora, shrunk: &self.values[first * self.stride..], stride: self.stride })
    }
}

/// What a LoRA adds to each row's sums, before the bias, the activation and the gate.
#[derive(Clone, Copy)]
pub(super) struct Addend<'a> {
    lora: &'a Lora,
    shrunk: &'a [f32],
    stride: usize,
}

impl Addend<'_> {
    /// `sums` has a vector for each of the `panels` of each of the `rows`.
    pub(super) fn add_to<S: Simd>(
        &self,
        s: S,
        rows: Range<usize>,
        panels: Range<usize>,
        sums: &mut [f32],
        sums_stride: usize,
    ) {
        let Lora { expand, scales, .. } = self.lora;
        let scales = &scales[panels.start * S::LANES..panels.end * S::LANES];
        let panels = self.lora.panels[panels].iter().map(|panel| (panel.ranks.clone(), panel.first_row));
        let shrunk = &self.shrunk[rows.start * self.stride..rows.end * self.stride];
        kernels::expand(s, expand, panels, scales, (shrunk, self.stride), (sums, sums_stride));
    }
}
