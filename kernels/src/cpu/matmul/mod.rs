//! One matmul for every row count: a single row is a tile like any other.
//!
//! A task takes a block of rows and a run of panels. It reads the run as a few long streams, a slice of the depth at a
//! time, and multiplies each slice with all its rows while the next arrives from memory. Threads split outputs only.

mod tile;

use std::ops::Range;

use self::tile::{Prefetch, Tile, streams_for};
use super::math::activate;
use super::matrix::{Shape, Weight};
use super::memory::{Buffer, Scratch, Shared, SharedRows};
use super::simd::{Simd, vectorized};
use super::team::{Team, share};
use crate::{Activation, Fusion};

/// Rows in a block: enough to hide reading the weights from memory.
const BLOCK_ROWS: usize = 96;
/// Activations that a task keeps in the second-level cache at once. A deeper block is taken in several passes.
const PASS_VALUES: usize = 96 * 1024;
/// Sums that a task holds before its epilogue.
const TASK_SUMS: usize = 32 * 1024;
/// Weights that a task reads at most. Smaller tasks even out the threads; longer streams read faster.
const TASK_BYTES: usize = 1 << 20;
/// From this many tiles on, widening a slice of 16-bit weights once beats widening it in each tile.
const TILES_WORTH_WIDENING: usize = 8;

pub(crate) struct Matmul<'a, W> {
    pub(crate) input: &'a Buffer,
    pub(crate) panels: &'a [W],
    pub(crate) shape: Shape,
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) activation: Activation,
}

impl<W: Weight> Matmul<'_, W> {
    pub(crate) fn run<S: Simd>(&self, s: S, team: &Team, packed: &mut Scratch, output: &mut Buffer) {
        let (shape, rows) = (self.shape, self.input.rows());
        assert_eq!(self.input.width(), shape.inputs, "matmul: the input's width is not the matrix's");
        assert_eq!(shape.lanes, S::LANES, "matmul: the matrix was packed for another instruction set");
        assert!(self.bias.is_none_or(|bias| bias.len() == shape.outputs * shape.panels_per_vector()));
        output.reshape(rows, shape.outputs);
        if rows == 0 {
            return;
        }

        let blocks = rows.div_ceil(BLOCK_ROWS);
        let block_rows = rows.div_ceil(blocks).next_multiple_of(S::TILE_ROWS).min(rows);
        let blocks = rows.div_ceil(block_rows);
        let rows_of = |block: usize| block * block_rows..rows.min((block + 1) * block_rows);
        let row_len = shape.depth().next_multiple_of(S::SLICE);
        let packed = packed.take(rows * row_len);
        let shared = Shared::new(packed);
        team.run_rows(rows, shape.inputs, |part| {
            for row in part {
                let block = rows_of(row / block_rows);
                for (index, slice) in self.input.row(row).chunks(S::SLICE).enumerate() {
                    let start = block.start * row_len + (index * block.len() + row - block.start) * S::SLICE;
                    // SAFETY: each slice of each row has a place of its own, and `run_rows` gives a row to one task.
                    let to = unsafe { shared.part(start, slice.len().next_multiple_of(2)) };
                    to[..slice.len()].copy_from_slice(slice);
                    to[slice.len()..].fill(0.0);
                }
            }
        });

        // A run is a whole number of tiles wide, and never parts a gate from its partner.
        let streams = streams_for::<S>(rows);
        let unit = streams * shape.panels_per_vector();
        let units = shape.panels().div_ceil(unit);
        let most_panels = (TASK_SUMS / (block_rows * S::LANES)).min(TASK_BYTES / (shape.panel_len() * size_of::<W>()));
        let runs = shape.panels().div_ceil(most_panels.max(unit)).next_multiple_of(team.threads()).min(units);
        let (packed, output) = (&*packed, output.share());
        team.run(blocks * runs, |index, scratch| {
            let (rows, units) = (rows_of(index / runs), share(units, runs, index % runs));
            let panels = units.start * unit..shape.panels().min(units.end * unit);
            let task = Task { activations: &packed[rows.start * row_len..rows.end * row_len], rows, panels, streams };
            let sums_len = task.groups() * task.rows.len() * streams * S::LANES;
            let widened_len = streams * S::SLICE * S::LANES;
            let (widened, sums) = scratch.take(widened_len + sums_len).split_at_mut(widened_len);
            self.sum(s, &task, widened, sums);
            // SAFETY: no two tasks have both a row and a panel in common.
            vectorized!(s, unsafe { self.finish(s, &task, sums, &output) });
        });
    }

    fn sum<S: Simd>(&self, s: S, task: &Task, widened: &mut [f32], sums: &mut [f32]) {
        let (depth, panel_len) = (self.shape.depth(), self.shape.panel_len());
        let (rows, groups) = (task.rows.len(), task.groups());
        let weights = &self.panels[task.panels.start * panel_len..task.panels.end * panel_len];
        let weights_stride = groups * panel_len;
        let tiles = rows.div_ceil(S::TILE_ROWS);
        let (short_rows, long_tiles) = (rows / tiles, rows % tiles);
        let widen = size_of::<W>() < size_of::<f32>() && tiles >= TILES_WORTH_WIDENING;
        let pair_bytes = 2 * S::LANES * size_of::<W>();
        let step_bytes = pair_bytes.div_ceil(tiles);
        let passes = (rows * depth).div_ceil(PASS_VALUES);
        let pass_depth = depth.div_ceil(passes).next_multiple_of(S::SLICE);

        for pass in (0..depth).step_by(pass_depth).map(|start| start..depth.min(start + pass_depth)) {
            for (group, sums) in sums.chunks_exact_mut(rows * task.streams * S::LANES).enumerate() {
                let streams = task.streams_of(group);
                for start in pass.clone().step_by(S::SLICE) {
                    let pairs = (pass.end - start).min(S::SLICE) / 2;
                    let slice = &weights[group * panel_len + start * S::LANES..];
                    let slice = &slice[..(streams - 1) * weights_stride + pairs * 2 * S::LANES];
                    let next = match start + S::SLICE < pass.end {
                        true => group * panel_len + (start + S::SLICE) * S::LANES,
                        false => (group + 1) * panel_len + pass.start * S::LANES,
                    };
                    if widen {
                        vectorized!(s, widen_slice(s, slice, weights_stride, pairs, widened));
                    }
                    let mut activations = &task.activations[start * rows..][..rows * S::SLICE];
                    let mut sums = &mut *sums;
                    for index in 0..tiles {
                        let tile_rows = short_rows + usize::from(index < long_tiles);
                        let (own_activations, own_sums);
                        (own_activations, activations) = activations.split_at(tile_rows * S::SLICE);
                        (own_sums, sums) = sums.split_at_mut(tile_rows * streams * S::LANES);
                        let ahead = Prefetch {
                            start: weights
                                .as_ptr()
                                .wrapping_add(next)
                                .cast::<u8>()
                                .wrapping_add(index * pairs * step_bytes),
                            stream_bytes: weights_stride * size_of::<W>(),
                            step_bytes,
                        };
                        let tile = Tile {
                            rows: tile_rows,
                            streams,
                            pairs,
                            activations: own_activations.as_ptr(),
                            weights: slice.as_ptr(),
                            weights_stride,
                            sums: own_sums.as_mut_ptr(),
                            resume: start > 0,
                            ahead,
                        };
                        // SAFETY: the activations and the sums are chunks of equally many rows, `slice` was cut to
                        // hold `pairs` pairs of every stream, and `widen_slice` wrote as many to `widened`.
                        unsafe {
                            match widen {
                                true => tile.with_weights(widened.as_ptr(), S::SLICE * S::LANES).multiply(s),
                                false => tile.multiply(s),
                            }
                        }
                    }
                }
            }
        }
    }

    /// Applies the bias, the activation and the gate to a task's sums, and stores them.
    ///
    /// # Safety
    /// No other task has these rows and panels.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, s: S, task: &Task, sums: &[f32], output: &SharedRows) {
        let (per_vector, groups, rows) = (self.shape.panels_per_vector(), task.groups(), task.rows.len());
        let sums_of = |panel: usize| {
            let (stream, group) = ((panel - task.panels.start) / groups, (panel - task.panels.start) % groups);
            sums[(group * rows * task.streams + stream) * S::LANES..].chunks(task.streams_of(group) * S::LANES)
        };
        for panel in task.panels.clone().step_by(per_vector) {
            let column = panel / per_vector * S::LANES;
            let (bias, partner_bias) = (self.bias_at(s, 0, column), self.bias_at(s, per_vector - 1, column));
            for (row, (sum, partner)) in task.rows.clone().zip(sums_of(panel).zip(sums_of(panel + per_vector - 1))) {
                let mut value = activate(s, self.activation, s.add(s.read(sum), bias));
                if self.shape.fusion == Fusion::Gated {
                    value = s.mul(value, s.add(s.read(partner), partner_bias));
                }
                // SAFETY: the caller owns this row of this panel.
                s.write(unsafe { output.part(row, column..column + S::LANES) }, value);
            }
        }
    }

    #[inline(always)]
    fn bias_at<S: Simd>(&self, s: S, part: usize, column: usize) -> S::V {
        let Some(bias) = self.bias else { return s.splat(0.0) };
        let bias = &bias[part * self.shape.outputs..][column..self.shape.outputs];
        if bias.len() >= S::LANES {
            return s.read(bias);
        }
        let mut padded = [0.0; super::simd::MAX_LANES];
        padded[..bias.len()].copy_from_slice(bias);
        s.read(&padded)
    }
}

struct Task<'a> {
    rows: Range<usize>,
    panels: Range<usize>,
    streams: usize,
    /// Slice by slice, and within a slice row by row.
    activations: &'a [f32],
}

impl Task<'_> {
    /// The length of a stream. Group `g` is panel `g` of each stream.
    fn groups(&self) -> usize {
        self.panels.len().div_ceil(self.streams)
    }

    /// The last stream may be short, or missing.
    fn streams_of(&self, group: usize) -> usize {
        (self.panels.len() - group).div_ceil(self.groups())
    }
}

#[inline(always)]
fn widen_slice<S: Simd, W: Weight>(s: S, slice: &[W], stride: usize, pairs: usize, widened: &mut [f32]) {
    for (from, to) in slice.chunks(stride).zip(widened.chunks_exact_mut(S::SLICE * S::LANES)) {
        for (pair, to) in from[..pairs * 2 * S::LANES].chunks_exact(2 * S::LANES).zip(to.chunks_exact_mut(2 * S::LANES))
        {
            for which in 0..2 {
                // SAFETY: `pair` holds `2 * LANES` values.
                s.write(&mut to[which * S::LANES..], unsafe { W::load(s, pair.as_ptr(), which) });
            }
        }
    }
}
