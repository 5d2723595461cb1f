//! A grouped matmul: each group of rows times a matrix of its own, all as one job of the thread pool.
//!
//! An expert's matrix is often too small to keep every thread busy, or to repay a job of its own. The tasks are those of
//! the plain matmul, so a row's sums are the same.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::{BLOCK_ROWS, OWN_BLOCK};
use super::dispatch::{Work, with_microkernel};
use super::kernel::{Kernel, Place};
use super::split::Split;
use super::task::{Matmul, Task, most_panels};
use crate::Activation;
use crate::cpu::context::Context;
use crate::cpu::lora::{Adapted, Runs, Shrunk};
use crate::cpu::memory::{Buffer, Scratch, Shared, SharedRows};
use crate::cpu::simd::Isa;
use crate::cpu::thread_pool::share;

/// With this many tasks for each thread, one more or less makes little difference.
const PLENTY_OF_TASKS: usize = 16;

/// Some rows of the output, which one expert's matrix makes.
pub(crate) struct Group {
    expert: usize,
    rows: Range<usize>,
}

impl Group {
    /// Cuts an expert's rows into as few groups as a task can take.
    pub(crate) fn cut(expert: usize, rows: Range<usize>) -> impl Iterator<Item = Self> {
        let count = rows.len().div_ceil(BLOCK_ROWS);
        (0..count).map(move |index| {
            let own = share(rows.len(), count, index);
            Self { expert, rows: rows.start + own.start..rows.start + own.end }
        })
    }
}

pub(crate) struct Grouped<'a> {
    pub(crate) input: &'a Buffer,
    /// For each row of the output, the row of the step that it belongs to.
    pub(crate) sources: &'a [u32],
    /// Whether the input has the step's rows. Otherwise it has one for each row of the output.
    pub(crate) gathers: bool,
    /// Each starts where the last one ends, and the first at row zero.
    pub(crate) groups: &'a [Group],
    pub(crate) experts: &'a [[Arc<Adapted>; 2]],
    /// Which of an expert's two matrices is meant.
    pub(crate) projection: usize,
    /// One expert's after another's.
    pub(crate) biases: Option<&'a [f32]>,
    pub(crate) activation: Activation,
}

impl Grouped<'_> {
    fn input_row(&self, row: usize) -> &[f32] {
        self.input.row(if self.gathers { self.sources[row] as usize } else { row })
    }

    pub(crate) fn multiply(&self, context: &Context, output: &mut Buffer) {
        let (shape, isa, mut rows) = (self.experts[0][self.projection].shape, context.isa, 0);
        for group in self.groups {
            let own = self.experts[group.expert][self.projection].shape;
            assert!((own.outputs, own.fusion) == (shape.outputs, shape.fusion), "experts: they differ in shape");
            assert_eq!(group.rows.start, rows, "experts: the groups do not follow each other");
            rows = group.rows.end;
        }
        output.reshape(rows, shape.outputs);
        let Some(tallest) = self.groups.iter().map(|group| group.rows.len()).max() else { return };

        // Few tasks must divide evenly among the threads.
        let (groups, threads) = (self.groups.len(), context.pool.threads());
        let mut runs = shape.panels().div_ceil(most_panels(shape, tallest).max(1));
        while groups * runs < PLENTY_OF_TASKS * threads && !(groups * runs).is_multiple_of(threads) {
            runs += 1;
        }
        let sharers = threads.div_ceil(groups);
        let mut adapted = Runs::new();
        for Group { expert, rows } in self.groups {
            let (matrix, source) = (&self.experts[*expert][self.projection], |row: usize| self.sources[row] as usize);
            matrix.for_each_run(rows.clone(), source, |rows, lora| adapted.push(rows, lora));
        }
        let (shrunk, output) = (&mut context.shrunk.borrow_mut(), &output.share());
        let shrunk = adapted.shrink(context, shrunk, rows, &|row| self.input_row(row));
        context.pool.run_claims(groups * runs, |claims, scratch| {
            OWN_BLOCK.with_borrow_mut(|block| {
                let mut packed = None;
                for index in claims {
                    let (group, is_packed) =
                        (&self.groups[index / runs], packed.replace(index / runs) == Some(index / runs));
                    let run = Run {
                        of: self,
                        isa,
                        shrunk,
                        group,
                        index: index % runs,
                        runs,
                        sharers,
                        is_packed,
                        block,
                        scratch,
                        output,
                    };
                    with_microkernel(isa, &self.experts[group.expert][self.projection], group.rows.len(), run);
                }
            });
        });
    }
}

/// One task: a group's rows times one of the `runs` of its matrix's panels.
struct Run<'a> {
    of: &'a Grouped<'a>,
    isa: Isa,
    shrunk: Shrunk<'a>,
    group: &'a Group,
    index: usize,
    runs: usize,
    /// How many threads share the runs.
    sharers: usize,
    /// Whether `block` still has the group's rows, from this thread's last task.
    is_packed: bool,
    block: &'a mut Scratch,
    scratch: &'a mut Scratch,
    output: &'a SharedRows<'a>,
}

impl Work for Run<'_> {
    fn run<R: Kernel>(self, kernel: R) {
        let Self {
            of,
            isa,
            shrunk,
            group: Group { expert, rows },
            index,
            runs,
            sharers,
            is_packed,
            block,
            scratch,
            output,
        } = self;
        let bias = of.biases.map(|all| &all[share(all.len(), of.experts.len(), *expert)]);
        let matrix = &of.experts[*expert][of.projection];
        let matmul = Matmul { addend: shrunk.addend(0), ..Matmul::new(of.input, matrix, bias, of.activation) };
        matmul.check::<R>();

        let shape = matmul.shape;
        let activations = block.take(rows.len() * kernel.row_len(shape));
        if !is_packed {
            let to = &Shared::new(activations);
            for (own, row) in rows.clone().enumerate() {
                let row = of.input_row(row);
                // SAFETY: the block is borrowed exclusively.
                unsafe { kernel.pack_row(row, scratch, Place { to, start: 0, row: own, rows: rows.len() }) };
            }
        }

        let reading = R::reading(isa, rows.len());
        let split = Split::into_runs::<R>(shape, reading.streams, runs, sharers);
        if index < split.runs {
            let task = Task::new::<R::S>(rows.clone(), split.panels_of(index), reading, activations);
            // SAFETY: no two groups have a row in common (asserted in `multiply`), and no two of a group's runs a panel.
            unsafe { matmul.run_task(kernel, &task, scratch, output) };
        }
    }
}
