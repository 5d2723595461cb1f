//! A matmul for each head, all as one job of the thread pool. A task has one head of a block of rows.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::{BLOCK_ROWS, OWN_BLOCK};
use super::dispatch::{Work, with_microkernel};
use super::kernel::{Kernel, Place};
use super::task::{Matmul, Task, most_panels};
use crate::cpu::context::Context;
use crate::cpu::lora::{Adapted, Addend, Runs};
use crate::cpu::matrix::Matrix;
use crate::cpu::memory::{Buffer, Scratch, Shared, SharedRows};
use crate::cpu::simd::{Isa, MAX_LANES};
use crate::cpu::thread_pool::share;
use crate::{Activation, Fusion};

pub(crate) fn multiply_heads(context: &Context, input: &Buffer, weights: &[Arc<Adapted>], output: &mut Buffer) {
    let (shape, heads, isa) = (weights[0].shape, weights.len(), context.isa);
    let size = input.width() / heads;
    let is_alike = |it: &Arc<Adapted>| {
        (it.shape.inputs, it.shape.outputs, it.shape.fusion) == (shape.inputs, shape.outputs, Fusion::Stacked)
    };
    assert!(weights.iter().all(is_alike), "matmul_heads: the matrices differ in shape");
    assert!(size * heads == input.width() && size >= shape.inputs, "matmul_heads: the rows do not fit the matrices");
    output.reshape(input.rows(), heads * (shape.outputs + size - shape.inputs));
    let (blocks, output) = (input.rows().div_ceil(BLOCK_ROWS), &output.share());
    // The shrunk rows are all those of one head, and then those of the next.
    let (count, shrunk) = (input.rows(), &mut context.shrunk.borrow_mut());
    let mut runs = Runs::new();
    weights[0].check_rows(count);
    for (head, matrix) in weights.iter().enumerate() {
        matrix.for_each_run(head * count..(head + 1) * count, |at| at % count, |rows, lora| runs.push(rows, lora));
    }
    let shrunk =
        runs.shrink(context, shrunk, heads * count, &|at| &input.row(at % count)[at / count * size..][..shape.inputs]);
    context.pool.run(heads * blocks, |task, scratch| {
        let (head, rows) = (task / blocks, share(input.rows(), blocks, task % blocks));
        let matrix = &weights[head];
        let addend = shrunk.addend(head * count + rows.start);
        OWN_BLOCK.with_borrow_mut(|block| {
            with_microkernel(
                isa,
                matrix,
                rows.len(),
                Head { isa, input, matrix, addend, head, size, rows, block, scratch, output },
            );
        });
    });
}

struct Head<'a> {
    isa: Isa,
    input: &'a Buffer,
    matrix: &'a Matrix,
    addend: Option<Addend<'a>>,
    head: usize,
    /// The size of a head of the input.
    size: usize,
    rows: Range<usize>,
    block: &'a mut Scratch,
    scratch: &'a mut Scratch,
    output: &'a SharedRows<'a>,
}

impl Work for Head<'_> {
    fn run<R: Kernel>(self, kernel: R) {
        let Self { isa, input, matrix, addend, head, size, rows, block, scratch, output } = self;
        let (shape, count) = (matrix.shape, rows.len());
        R::check(shape);
        let parts = |row: usize| input.row(row)[head * size..][..size].split_at(shape.inputs);

        // The epilogue stores whole vectors, which would reach into the next head, so it gets rows of its own.
        let stride = shape.outputs.next_multiple_of(MAX_LANES);
        let packed_len = count * kernel.row_len(shape);
        let (products, packed) = block.take(count * stride + packed_len).split_at_mut(count * stride);
        let to = &Shared::new(packed);
        for (own, row) in rows.clone().enumerate() {
            // SAFETY: the block is borrowed exclusively.
            unsafe { kernel.pack_row(parts(row).0, scratch, Place { to, start: 0, row: own, rows: count }) };
        }

        let (matmul, reading) =
            (Matmul { addend, ..Matmul::new(input, matrix, None, Activation::Identity) }, R::reading(isa, count));
        let run = most_panels(shape, count).max(1).next_multiple_of(reading.streams);
        for first in (0..shape.panels()).step_by(run) {
            let task = Task::new::<R::S>(0..count, first..shape.panels().min(first + run), reading, packed);
            // SAFETY: the products are this task's alone.
            unsafe { matmul.run_task(kernel, &task, scratch, &SharedRows::new(products, stride)) };
        }

        for (row, products) in rows.zip(products.chunks(stride)) {
            let (products, rest) = (&products[..shape.outputs], parts(row).1);
            let width = products.len() + rest.len();
            // SAFETY: each head of each row has one task.
            let (start, end) =
                unsafe { output.part(row, head * width..(head + 1) * width) }.split_at_mut(products.len());
            start.copy_from_slice(products);
            end.copy_from_slice(rest);
        }
    }
}
