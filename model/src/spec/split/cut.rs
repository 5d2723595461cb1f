//! A shard's share of a dimension, and the cuts that give it that share of a weight.

use std::ops::Range;

use crate::spec::slots::{Linear, MatrixSlot, Part, VectorSlot, View};

#[derive(Clone, Copy)]
pub(super) struct Rank {
    pub(super) index: usize,
    pub(super) of: usize,
}

impl Rank {
    pub(super) fn share(self, total: usize) -> Range<usize> {
        total * self.index / self.of..total * (self.index + 1) / self.of
    }
}

pub(super) fn split_outputs(linear: &mut Linear<MatrixSlot, VectorSlot>, outputs: &[Range<usize>]) {
    linear.weights.parts = cut(&linear.weights.parts, outputs);
    if let Some(bias) = &mut linear.bias {
        // BART saves its logits' bias as one row.
        let is_a_row = |part: &&mut Part| part.shape.len() == 2;
        bias.0.iter_mut().filter(is_a_row).for_each(|part| part.views.push(View::Transposed));
        bias.0 = cut(&bias.0, outputs);
    }
}

/// The bias must be in the sum once, so only the first shard keeps it.
pub(super) fn split_inputs(linear: &mut Linear<MatrixSlot, VectorSlot>, inputs: Range<usize>, rank: Rank) {
    linear.weights.parts.iter_mut().for_each(|part| part.views.push(View::Columns(inputs.clone())));
    linear.bias.take_if(|_| rank.index > 0);
}

/// Slices `parts` to the `wanted` rows, which are counted through all of them.
pub(super) fn cut(parts: &[Part], wanted: &[Range<usize>]) -> Vec<Part> {
    let mut kept = Vec::new();
    for rows in wanted {
        let mut start = 0;
        for part in parts {
            let end = start + part.viewed_shape()[0];
            let own = rows.start.clamp(start, end) - start..rows.end.clamp(start, end) - start;
            kept.extend((!own.is_empty()).then(|| part.clone().viewed(View::Range(own))));
            start = end;
        }
    }
    kept
}
