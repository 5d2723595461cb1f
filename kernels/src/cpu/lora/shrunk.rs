//! The job that shrinks all the rows of an operation, and what each of its tasks then adds to its sums.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use super::factors::Lora;
use super::kernels::{self, RANK_TILE, ROW_TILE};
use crate::cpu::context::Context;
use crate::cpu::memory::{Scratch, Shared};
use crate::cpu::simd::{MAX_LANES, Simd, with_simd};
use crate::cpu::thread_pool::share;

thread_local! {
    /// An empty list, which is kept so that an operation allocates nothing.
    static SPARE: Cell<Vec<Run>> = Cell::default();
}

/// Neighbouring rows that have one LoRA.
struct Run {
    rows: Range<usize>,
    lora: Arc<Lora>,
    /// Its tiles, among those of all the runs.
    tiles: Range<usize>,
}

/// The rows of an operation that have a LoRA.
pub(in crate::cpu) struct Runs(Vec<Run>);

impl Runs {
    pub(in crate::cpu) fn new() -> Self {
        Self(SPARE.take())
    }

    pub(in crate::cpu) fn push(&mut self, rows: Range<usize>, lora: &Arc<Lora>) {
        let (end, first) = self.0.last().map_or((0, 0), |last| (last.rows.end, last.tiles.end));
        assert!(end <= rows.start, "matmul: the runs are out of order");
        assert!(!lora.is_table, "matmul: the LoRA is a table's");
        let tiles = first..first + rows.len().div_ceil(ROW_TILE) * (lora.rank / RANK_TILE);
        self.0.push(Run { rows, lora: lora.clone(), tiles });
    }

    /// Takes each run to its rank, in one job. The operation has so many `rows`, which `input` gives.
    pub(in crate::cpu) fn shrink<'a, 'b>(
        &'a self,
        context: &Context,
        to: &'a mut Scratch,
        rows: usize,
        input: &(dyn Fn(usize) -> &'b [f32] + Sync),
    ) -> Shrunk<'a> {
        let (stride, isa, runs) = (context.most_rank.get(), context.isa, &self.0[..]);
        // The room is taken even if no run needs it, so that the warm-up takes the most that any step does.
        let values = to.take(rows * stride);
        let Some(tiles) = runs.last().map(|last| last.tiles.end) else { return Shrunk { runs, values, stride } };
        let work = runs.iter().map(|run| run.rows.len() * run.lora.shrink.values().count()).sum::<usize>();
        let (shared, tasks) = (Shared::new(values), context.pool.tasks_for(work / MAX_LANES));
        context.pool.run(tasks, |task, _| {
            let own = share(tiles, tasks, task);
            let overlapping = runs.iter().enumerate().skip(runs.partition_point(|run| run.tiles.end <= own.start));
            for (index, Run { rows, lora, tiles }) in overlapping.take_while(|(_, run)| run.tiles.start < own.end) {
                let across = lora.rank / RANK_TILE;
                for tile in own.start.max(tiles.start) - tiles.start..own.end.min(tiles.end) - tiles.start {
                    let (first, rank) = (rows.start + tile / across * ROW_TILE, tile % across * RANK_TILE);
                    let count = ROW_TILE.min(rows.end - first);
                    let inputs = std::array::from_fn(|row| input(first + row.min(count - 1)));
                    let next = match runs.get(index + 1) {
                        Some(run) if tile + 1 == tiles.len() => kernels::address(&run.lora.shrink, 0),
                        _ => kernels::address(&lora.shrink, rank + RANK_TILE),
                    };
                    let sums = with_simd!(isa, |s| kernels::shrink(s, &lora.shrink, rank, inputs, count, next));
                    for (row, sums) in (first..).zip(&sums[..count]) {
                        // SAFETY: no two runs have a row in common (asserted in `push`), each tile has one task, and no
                        // rank exceeds the stride.
                        unsafe { shared.part(row * stride + rank, RANK_TILE) }.copy_from_slice(sums);
                    }
                }
            }
        });
        Shrunk { runs, values, stride }
    }
}

impl Drop for Runs {
    fn drop(&mut self) {
        self.0.clear();
        SPARE.set(std::mem::take(&mut self.0));
    }
}

/// Every row's ranks, once it has been shrunk.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Shrunk<'a> {
    runs: &'a [Run],
    values: &'a [f32],
    stride: usize,
}

impl<'a> Shrunk<'a> {
    /// What is added to the sums of a matmul whose row zero is the row `first` here.
    pub(in crate::cpu) fn addend(self, first: usize) -> Option<Addend<'a>> {
        (!self.runs.is_empty()).then_some(Addend { shrunk: self, first })
    }
}

/// What each row's LoRA adds to its sums, before the bias, the activation and the gate.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Addend<'a> {
    shrunk: Shrunk<'a>,
    first: usize,
}

impl Addend<'_> {
    /// `sums` has a vector for each of the `panels` of each of the `rows`. Rows without a LoRA are not touched.
    pub(in crate::cpu) fn add_to<S: Simd>(
        &self,
        s: S,
        rows: Range<usize>,
        panels: Range<usize>,
        sums: &mut [f32],
        sums_stride: usize,
    ) {
        let (Shrunk { runs, values, stride }, rows) = (self.shrunk, self.first + rows.start..self.first + rows.end);
        let runs = &runs[runs.partition_point(|run| run.rows.end <= rows.start)..];
        let runs = &runs[..runs.partition_point(|run| run.rows.start < rows.end)];
        for (index, run) in runs.iter().enumerate() {
            // A task reads too little of each factor for the processor to find the stream, so each run fetches the next's.
            let (next, panel) = runs.get(index + 1).map_or((&runs[0], panels.end), |next| (next, panels.start));
            let own = rows.start.max(run.rows.start)..rows.end.min(run.rows.end);
            let sums = &mut sums[(own.start - rows.start) * sums_stride..];
            run.lora.expand(
                s,
                panels.clone(),
                (&values[own.start * stride..own.end * stride], stride),
                (sums, sums_stride),
                next.lora.address_of(panel),
            );
        }
    }
}
