//! One blocked matmul (GEMM) for every row count and weight format. A single row (GEMV) is a tile like any other.
//!
//! A task takes a block of rows and a run of panels. It reads the run as a few long streams, a slice of the depth (K)
//! at a time, and multiplies each slice with all its rows while the next is prefetched. Threads never split the depth.

mod blocks;
mod epilogue;
mod fixed;
mod floats;
mod integers;
mod task;
mod tile;
mod winograd;

use std::cell::RefCell;

use half::{bf16, f16};

use self::blocks::Blocks;
use self::fixed::Fixed;
use self::floats::Floats;
use self::integers::Integers;
use self::task::{Matmul, Task};
use self::tile::{Microkernel, Prefetch, Tile, streams_for};
use self::winograd::Winograd;
use super::context::Context;
use super::matrix::{Format, Matrix};
use super::memory::{Buffer, CACHE_LINE, Scratch};
use super::simd::{MAX_LANES, Simd, vectorized, with_dots, with_pair_dots, with_simd};
use super::thread_pool::share;
use crate::{Bits, Dtype, Epilogue};

/// Words of activations that a task keeps in the second-level cache at once. A deeper block takes several passes.
const PASS_WORDS: usize = 96 * 1024;
/// Sums that a task holds before its epilogue.
const TASK_SUMS: usize = 32 * 1024;
/// Words of weights that a task reads at most. Smaller tasks even out the threads; longer streams read faster.
const TASK_WORDS: usize = 256 * 1024;

thread_local! {
    /// The packed activations of the block that this thread is on.
    static OWN_BLOCK: RefCell<Scratch> = RefCell::default();
}

const FOREIGN: &str = "matmul: the matrix was packed for another instruction set";

pub(super) fn multiply(
    context: &Context,
    input: &Buffer,
    weights: &Matrix,
    epilogue: Epilogue<Vec<f32>>,
    output: &mut Buffer,
) {
    let (words, shape, bias) = (bytemuck::cast_slice(&weights.words), weights.shape, epilogue.bias.map(Vec::as_slice));
    let matmul = Matmul { input, words, shape, bias, activation: epilogue.activation };
    let factors = &weights.factors;
    match shape.format {
        Format::Fixed => with_pair_dots!(context.isa, |d| matmul.run(Fixed(d), context, output), panic!("{FOREIGN}")),
        Format::Winograd => match context.isa.vectors() {
            #[cfg(target_arch = "x86_64")]
            super::simd::Vectors::Avx512(s) => matmul.run(Winograd(s), context, output),
            _ => panic!("{FOREIGN}"),
        },
        Format::Floats(held) => with_simd!(context.isa, |s| match held {
            Dtype::F32 => matmul.run(Floats::<_, f32>::new(s), context, output),
            Dtype::Bf16 => matmul.run(Floats::<_, bf16>::new(s), context, output),
            Dtype::F16 => matmul.run(Floats::<_, f16>::new(s), context, output),
        }),
        Format::Integers(Bits::Eight) => {
            with_dots!(context.isa, |d| matmul.run(Integers::<_, false>::new(d, factors), context, output))
        }
        Format::Integers(Bits::Four) => {
            with_dots!(context.isa, |d| matmul.run(Integers::<_, true>::new(d, factors), context, output))
        }
    }
}

impl Matmul<'_> {
    fn run<R: Microkernel>(&self, kernel: R, context: &Context, output: &mut Buffer) {
        let (shape, rows, pool, lanes) = (self.shape, self.input.rows(), &context.pool, R::S::LANES);
        assert_eq!(self.input.width(), shape.inputs, "matmul: the input's width is not the matrix's");
        let fits = shape.lanes == lanes && shape.panel_len() == R::words(shape.steps());
        assert!(fits, "{FOREIGN}");
        assert!(self.bias.is_none_or(|bias| bias.len() == shape.outputs * shape.panels_per_vector()));
        output.reshape(rows, shape.outputs);
        if rows == 0 {
            return;
        }

        // A thread that has blocks to itself packs each as it comes to it, and so finds it in its own cache.
        let (blocks, shared) =
            (Blocks::new(kernel, self.input, shape.steps()), &mut context.packed_activations.borrow_mut());
        let shared = (blocks.count() < pool.threads()).then(|| blocks.pack_all(pool, shared));

        // A run is a whole number of tiles wide, and never separates a gate's panel from the one that it multiplies.
        let streams = streams_for::<R::S>(rows);
        let unit = streams * shape.panels_per_vector();
        let units = shape.panels().div_ceil(unit);
        let most_panels = (TASK_SUMS / (blocks.rows * lanes)).min(TASK_WORDS / shape.panel_len());
        // Helping with another thread's block means packing it again, which a short run does not repay.
        let sharers = if shared.is_some() { pool.threads() } else { pool.threads().min(4) };
        let runs = shape.panels().div_ceil(most_panels.max(unit)).next_multiple_of(sharers).min(units);
        let output = output.share();
        let run_task = |index: usize, activations: &[f32], scratch: &mut Scratch| {
            let (rows, units) = (blocks.rows_of(index / runs), share(units, runs, index % runs));
            let panels = units.start * unit..shape.panels().min(units.end * unit);
            // An odd number of cache lines keeps the rows out of each other's cache sets.
            let sums_stride = ((panels.len() * lanes).div_ceil(MAX_LANES) | 1) * MAX_LANES;
            let task = Task { activations, rows, panels, streams, sums_stride };
            let widened_len = streams * R::Wide::words(R::SLICE);
            let (widened, sums) = scratch.take(widened_len + task.rows.len() * sums_stride).split_at_mut(widened_len);
            self.sum(kernel, &task, widened, sums);
            // SAFETY: no two tasks have both a row and a panel in common.
            unsafe { self.finish(kernel.simd(), &task, sums, &output) };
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

    fn sum<R: Microkernel>(&self, kernel: R, task: &Task, widened: &mut [f32], sums: &mut [f32]) {
        let (depth, panel_len, rows) = (self.shape.steps(), self.shape.panel_len(), task.rows.len());
        let weights = &self.words[task.panels.start * panel_len..task.panels.end * panel_len];
        // Tiles go down all the streams at once. The last stream may be short, or missing.
        let stream_len = task.panels.len().div_ceil(task.streams);
        let (weights_stride, widened_stride) = (stream_len * panel_len, R::Wide::words(R::SLICE));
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
                    // Prefetching runs one slice ahead. A short slice prefetches less, so together they miss nothing.
                    let next = match start + R::SLICE < pass.end || pass.len() == depth {
                        true => panel * panel_len + R::words(start + R::SLICE),
                        false => (panel + 1) * panel_len + R::words(pass.start),
                    };
                    let mut tile = Tile {
                        steps,
                        activations: task.activations[start / R::SLICE * rows * R::ROW_WORDS..][..rows * R::ROW_WORDS]
                            .as_ptr(),
                        weights: slice.as_ptr(),
                        weights_stride,
                        sums: sums[panel * R::S::LANES..].as_mut_ptr(),
                        sums_strides: [task.sums_stride, stream_len * R::S::LANES],
                        resume: start > 0,
                        ahead: Prefetch {
                            start: weights.as_ptr().wrapping_add(next).cast(),
                            stream_bytes: weights_stride * size_of::<f32>(),
                            count,
                            step_bytes,
                        },
                    };
                    if widen {
                        vectorized!(kernel.simd(), {
                            for (from, to) in slice.chunks(weights_stride).zip(widened.chunks_mut(widened_stride)) {
                                kernel.widen(&from[..R::words(steps)], steps, to);
                            }
                        });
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
