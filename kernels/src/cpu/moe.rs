//! A mixture of experts (MoE) as grouped matmuls: each expert multiplies all the rows that were routed to it at once.

use super::context::Context;
use super::matmul::multiply;
use super::matrix::Matrix;
use super::memory::Buffer;
use super::simd::{vectorized, with_simd};
use crate::{Activation, Epilogue, Experts, Result, Routing};

/// An expert's rows go through in groups of at most this many, which bounds the buffers.
const GROUP_ROWS: usize = 256;

pub(super) struct Workspace {
    /// A group's inputs, and later its outputs.
    narrow: Buffer,
    inner: Buffer,
    widths: (usize, usize),
    /// For each expert, the rows that were routed to it and their weights.
    assigned: Vec<(Vec<u32>, Vec<f32>)>,
    order: Vec<usize>,
}

pub(super) fn forward(
    context: &Context,
    kept: &mut Option<Workspace>,
    input: &Buffer,
    scores: &Buffer,
    experts: Experts<Matrix>,
    output: &mut Buffer,
) -> Result<()> {
    assert_eq!(
        (scores.rows(), scores.width()),
        (input.rows(), experts.weights.len()),
        "experts: the scores do not fit"
    );
    let widths = (input.width(), experts.weights[0][0].shape.outputs);
    let mut workspace = match kept.take().filter(|workspace| workspace.widths == widths) {
        Some(workspace) => workspace,
        None => Workspace {
            narrow: Buffer::new(GROUP_ROWS, widths.0)?,
            inner: Buffer::new(GROUP_ROWS, widths.1)?,
            widths,
            assigned: Vec::new(),
            order: Vec::new(),
        },
    };
    let Workspace { narrow, inner, assigned, order, .. } = &mut workspace;
    assigned.resize_with(scores.width(), Default::default);
    for (rows, weights) in &mut *assigned {
        rows.clear();
        weights.clear();
    }
    for row in 0..scores.rows() {
        for (expert, weight) in route(scores.row(row), experts.routing, order) {
            assigned[expert].0.push(row as u32);
            assigned[expert].1.push(weight);
        }
    }

    output.reshape(input.rows(), input.width());
    (0..input.rows()).for_each(|row| output.row_mut(row).fill(0.0));
    // A row's experts are added in the order of their indexes, so the sum does not depend on the other rows.
    for ([up, down], (rows, weights)) in experts.weights.iter().zip(&*assigned) {
        for (rows, weights) in rows.chunks(GROUP_ROWS).zip(weights.chunks(GROUP_ROWS)) {
            input.select_rows(rows, narrow);
            multiply(context, narrow, up, Epilogue { bias: None, activation: experts.activation }, inner);
            multiply(context, inner, down, Epilogue { bias: None, activation: Activation::Identity }, narrow);
            with_simd!(context.isa, |s| vectorized!(s, add_weighted(narrow, rows, weights, output)));
        }
    }
    *kept = Some(workspace);
    Ok(())
}

/// A row's top-k experts, each with its weight.
fn route(scores: &[f32], routing: Routing, order: &mut Vec<usize>) -> impl Iterator<Item = (usize, f32)> {
    order.clear();
    order.extend(0..scores.len());
    order.sort_unstable_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
    let best = scores[order[0]];
    let weighted = order.iter().map(move |&expert| (expert, (scores[expert] - best).exp()));
    let counted = if routing.normalize { routing.top_k } else { scores.len() };
    let total: f32 = weighted.clone().take(counted).map(|(_, weight)| weight).sum();
    weighted.take(routing.top_k).map(move |(expert, weight)| (expert, weight / total))
}

#[inline(always)]
fn add_weighted(from: &Buffer, rows: &[u32], weights: &[f32], to: &mut Buffer) {
    for (index, (&row, weight)) in rows.iter().zip(weights).enumerate() {
        for (sum, value) in to.row_mut(row as usize).iter_mut().zip(from.row(index)) {
            *sum += weight * value;
        }
    }
}
