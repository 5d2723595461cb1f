//! One blocked matmul (GEMM) for every row count and weight format. A single row (GEMV) is a tile like any other.
//!
//! A task takes a block of rows and a run of panels. It reads the run as a few long streams, a slice of the depth (K)
//! at a time, and multiplies each slice with all its rows while the next is prefetched. Threads never split the depth.

mod blocks;
mod dispatch;
mod epilogue;
mod fixed;
mod floats;
mod grouped;
mod heads;
mod integers;
mod kernel;
mod packed;
mod reading;
mod split;
mod task;
mod tile;
mod unit;
mod winograd;

use self::blocks::{Blocks, OWN_BLOCK};
use self::dispatch::{Work, with_microkernel};
pub(super) use self::grouped::{Group, Grouped};
pub(super) use self::heads::multiply_heads;
use self::kernel::Kernel;
use self::reading::Reading;
use self::split::Split;
use self::task::{Matmul, PASS_WORDS, Task};
use self::tile::{Microkernel, Prefetch, Tile};
use super::context::Context;
use super::lookahead;
use super::lora::{Adapted, Runs};
use super::memory::{Buffer, CACHE_LINE, Scratch, SharedRows};
use super::simd::{Simd, vectorized};
use crate::Epilogue;

pub(super) fn multiply(
    context: &Context,
    input: &Buffer,
    weights: &Adapted,
    epilogue: Epilogue<Vec<f32>>,
    output: &mut Buffer,
) {
    let matmul = Matmul::new(input, weights, epilogue.bias.map(Vec::as_slice), epilogue.activation);
    let (mut runs, shrunk) = (Runs::new(), &mut context.shrunk.borrow_mut());
    weights.check_rows(input.rows());
    weights.for_each_run(0..input.rows(), |row| row, |rows, lora| runs.push(rows, lora));
    let shrunk = runs.shrink(context, shrunk, input.rows(), &|row| input.row(row));
    let matmul = Matmul { addend: shrunk.addend(0), ..matmul };
    with_microkernel(context.isa, weights, input.rows(), Whole { matmul, context, output });
}

/// One matmul, on all the threads.
struct Whole<'a> {
    matmul: Matmul<'a>,
    context: &'a Context,
    output: &'a mut Buffer,
}

impl Work for Whole<'_> {
    fn run<R: Kernel>(self, kernel: R) {
        self.matmul.run(kernel, self.context, self.output);
    }
}

impl Matmul<'_> {
    fn check<R: Kernel>(&self) {
        let shape = self.shape;
        assert_eq!(self.input.width(), shape.inputs, "matmul: the input's width is not the matrix's");
        R::check(shape);
        assert!(self.bias.is_none_or(|bias| bias.len() == shape.outputs * shape.panels_per_vector()));
    }

    fn run<R: Kernel>(&self, kernel: R, context: &Context, output: &mut Buffer) {
        let (shape, rows, pool) = (self.shape, self.input.rows(), &context.pool);
        self.check::<R>();
        output.reshape(rows, shape.outputs);
        if rows == 0 {
            return;
        }

        // A thread that has blocks to itself packs each as it comes to it, and so finds it in its own cache.
        let (blocks, shared) = (Blocks::new(kernel, self.input, shape), &mut context.packed_activations.borrow_mut());
        let shared = (blocks.count() < pool.threads()).then(|| blocks.pack_all(pool, shared));

        // Helping with another thread's block means packing it again, which a short run does not repay.
        let sharers = if shared.is_some() { pool.threads() } else { pool.threads().min(4) };
        let reading = R::reading(context.isa, rows);
        let split = Split::among::<R>(shape, blocks.rows, reading.streams, sharers);
        let (runs, output) = (split.runs, output.share());
        let run_task = |index: usize, activations: &[f32], scratch: &mut Scratch| {
            let (rows, panels) = (blocks.rows_of(index / runs), split.panels_of(index % runs));
            // SAFETY: no two tasks have both a row and a panel in common.
            unsafe { self.run_task(kernel, &Task::new::<R::S>(rows, panels, reading, activations), scratch, &output) };
        };
        pool.run_claims(blocks.count() * runs, |claims, scratch| {
            OWN_BLOCK.with_borrow_mut(|own| {
                let (mut block, mut activations) = (None, &[][..]);
                for index in claims {
                    if block.replace(index / runs) != Some(index / runs) {
                        activations = match shared {
                            Some(all) => &all[blocks.place_of(index / runs)],
                            None => blocks.pack_one(index / runs, own, scratch),
                        };
                    }
                    run_task(index, activations, scratch);
                }
            })
        });
    }

    /// # Safety
    /// No other task has these rows and panels.
    unsafe fn run_task<R: Kernel>(&self, kernel: R, task: &Task, scratch: &mut Scratch, output: &SharedRows) {
        let widened_len = R::spare_len(task.reading.streams);
        let (widened, sums) = scratch.take(widened_len + task.rows.len() * task.sums_stride).split_at_mut(widened_len);
        kernel.sum_task(self, task, widened, sums);
        if let Some(addend) = &self.addend {
            addend.add_to(kernel.vectors(), task.rows.clone(), task.panels.clone(), sums, task.sums_stride);
        }
        // SAFETY: the caller's promise.
        unsafe { self.finish(kernel.vectors(), task, sums, output) };
    }

    fn sum<R: Microkernel>(&self, kernel: R, task: &Task, widened: &mut [f32], sums: &mut [f32]) {
        let (depth, panel_len, rows) = (self.shape.steps(), self.shape.panel_len(), task.rows.len());
        let weights = &self.words[task.panels.start * panel_len..task.panels.end * panel_len];
        // Tiles go down all the streams at once. The last stream may be short, or missing.
        let Reading { streams, lead } = task.reading;
        let stream_len = task.panels.len().div_ceil(streams);
        let (weights_stride, widened_stride) = (stream_len * panel_len, R::Wide::words(R::SLICE));
        lookahead::note_streams(weights, weights_stride, streams);
        let tiles = rows.div_ceil(R::TILE_ROWS);
        let shapes = [(rows % tiles, rows / tiles + 1), (tiles - rows % tiles, rows / tiles)];
        let widen = tiles >= R::TILES_WORTH_WIDENING;
        // The tiles share the prefetching of the next slice.
        let bytes = (R::words(R::SLICE) * size_of::<f32>()).div_ceil(tiles * R::SLICE);
        let count = if widen { R::Wide::prefetches } else { R::prefetches }(bytes.div_ceil(CACHE_LINE));
        let step_bytes = bytes.div_ceil(count);
        let pass_depth = depth.div_ceil(task.activations.len().div_ceil(PASS_WORDS)).next_multiple_of(R::SLICE);
        assert!(sums.len() >= rows * task.sums_stride && task.sums_stride >= task.panels.len() * R::S::LANES);

        for pass in (0..depth).step_by(pass_depth).map(|start| start..depth.min(start + pass_depth)) {
            for panel in 0..stream_len {
                let streams = (task.panels.len() - panel).div_ceil(stream_len);
                for start in pass.clone().step_by(R::SLICE) {
                    let steps = (pass.end - start).min(R::SLICE);
                    let slice = &weights[panel * panel_len + R::words(start)..];
                    let slice = &slice[..(streams - 1) * weights_stride + R::words(steps)];
                    // Prefetching keeps its distance. A short slice prefetches less, so together they miss nothing.
                    let next = match lead {
                        Some(lead) => panel * panel_len + R::words(start) + lead,
                        None if start + R::SLICE < pass.end || pass.len() == depth => {
                            panel * panel_len + R::words(start + R::SLICE)
                        }
                        None => (panel + 1) * panel_len + R::words(pass.start),
                    };
                    let mut tile = Tile {
                        steps,
                        activations: task.activations[start / R::SLICE * rows * R::ROW_WORDS..][..rows * R::ROW_WORDS]
                            .as_ptr(),
                        weights: slice.as_ptr(),
                        weights_stride,
                        widened: widened[..streams * widened_stride].as_mut_ptr(),
                        widens: widen,
                        sums: sums[panel * R::S::LANES..].as_mut_ptr(),
                        sums_strides: [task.sums_stride, stream_len * R::S::LANES],
                        resume: start > 0,
                        ahead: Prefetch {
                            start: weights.as_ptr().wrapping_add(next).cast(),
                            stream_bytes: weights_stride * size_of::<f32>(),
                            count,
                            step_bytes,
                            is_near: lead.is_some(),
                        },
                    };
                    let mut shapes = shapes;
                    if widen && R::WIDENS_AS_IT_SUMS {
                        let (count, rows) = &mut shapes[usize::from(shapes[0].0 == 0)];
                        assert!(*rows >= 3, "a tile is too small to widen its weights");
                        *count -= 1;
                        // SAFETY: as below.
                        unsafe { tile.multiply(kernel, 1, *rows, streams) };
                    } else if widen {
                        vectorized!(kernel.simd(), {
                            for (from, to) in slice.chunks(weights_stride).zip(widened.chunks_mut(widened_stride)) {
                                kernel.widen(&from[..R::words(steps)], steps, to);
                            }
                        });
                    }
                    if widen {
                        (tile.weights, tile.weights_stride) = (widened.as_ptr(), widened_stride);
                    }
                    for (count, rows) in shapes {
                        // SAFETY: the shapes add up to the rows of the activations and of the sums (asserted above),
                        // `slice` was cut to hold `steps` steps of every stream, and as many were widened.
                        unsafe {
                            match widen {
                                true => tile.multiply(kernel.wide(), count, rows, streams),
                                false => tile.multiply(kernel, count, rows, streams),
                            }
                        }
                    }
                }
            }
        }
    }
}
