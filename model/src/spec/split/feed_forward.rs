//! An MLP, and each expert of an MoE, is split by its intermediate size.

use std::ops::Range;

use penstock_ops::Fusion;

use super::cut::{Rank, cut, split_inputs, split_outputs};
use crate::spec::feed_forward::{Dense, FeedForward};
use crate::spec::slots::{MatrixSlot, VectorSlot, View};

pub(super) fn split_feed_forward(feed_forward: &mut FeedForward<MatrixSlot, VectorSlot>, rank: Rank) {
    match feed_forward {
        FeedForward::Absent => {}
        FeedForward::Dense(Dense { up, down }) => {
            let intermediate_size = down.weights.inputs();
            split_outputs(up, &up_rows(&up.weights, intermediate_size, rank));
            split_inputs(down, rank.share(intermediate_size), rank);
        }
        // Every shard has a part of every expert, so the load is even whichever experts are chosen.
        FeedForward::Moe(moe) => moe.experts.iter_mut().for_each(|[up, down]| {
            let intermediate_size = down.inputs();
            up.parts = cut(&up.parts, &up_rows(up, intermediate_size, rank));
            down.parts.iter_mut().for_each(|part| part.views.push(View::Columns(rank.share(intermediate_size))));
        }),
    }
}

/// The shard's rows of an up projection. Of a gated one it takes the same rows in both halves.
fn up_rows(up: &MatrixSlot, intermediate_size: usize, rank: Rank) -> Vec<Range<usize>> {
    let (own, halves) = (rank.share(intermediate_size), if up.fusion == Fusion::Gated { 2 } else { 1 });
    (0..halves).map(|half| half * intermediate_size + own.start..half * intermediate_size + own.end).collect()
}
