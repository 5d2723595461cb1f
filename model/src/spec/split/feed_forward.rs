//! An MLP, and each expert of an MoE, is split by its intermediate size.

use std::ops::Range;

use penstock_ops::Fusion;

use super::cut::{Rank, cut, split_inputs, split_outputs};
use crate::spec::feed_forward::{Dense, FeedForward, Moe};
use crate::spec::slots::{MatrixSlot, VectorSlot, View};

pub(super) fn split_feed_forward(feed_forward: &mut FeedForward<MatrixSlot, VectorSlot>, rank: Rank) {
    match feed_forward {
        FeedForward::Absent => {}
        FeedForward::Dense(dense) => split_dense(dense, rank),
        FeedForward::Moe(moe) => split_moe(moe, rank),
    }
}

pub(super) fn split_dense(Dense { up, down, factors }: &mut Dense<MatrixSlot, VectorSlot>, rank: Rank) {
    let intermediate_size = down.weights.inputs();
    split_outputs(up, &up_rows(&up.weights, intermediate_size, rank));
    split_inputs(down, rank.share(intermediate_size), rank);
    if let Some((row, width)) = factors {
        row.parts[0].views.push(View::Columns(rank.share(intermediate_size)));
        *width = row.inputs();
    }
}

/// Every shard has a part of every expert, so the load is even whichever experts are chosen.
fn split_moe(moe: &mut Moe<MatrixSlot, VectorSlot>, rank: Rank) {
    let intermediate_size = moe.experts[0][1].inputs();
    let own_rows = up_rows(&moe.experts[0][0], intermediate_size, rank);
    for [up, down] in &mut moe.experts {
        up.parts = cut(&up.parts, &own_rows);
        down.parts.iter_mut().for_each(|part| part.views.push(View::Columns(rank.share(intermediate_size))));
    }
    for part in moe.biases[0].iter_mut().flat_map(|biases| &mut biases.0) {
        // A bias is one projection's, or a row for each expert.
        if part.shape.len() == 1 {
            part.views.push(View::Range(rank.share(intermediate_size)));
        } else {
            let own = own_rows.iter().cloned().flatten().map(|row| row as u32).collect();
            part.views.extend([View::Transposed, View::Rows(own), View::Transposed]);
        }
    }
    moe.shared.iter_mut().for_each(|shared| split_dense(shared, rank));
    // A bias must be in the sum of the shards' outputs once. Each shard projects its own part out of the latent space.
    if rank.index > 0 {
        moe.biases[1] = None;
        moe.latent.iter_mut().for_each(|[_, out_of]| out_of.bias = None);
    }
}

/// The shard's rows of an up projection. Of a gated one it takes the same rows in both halves.
fn up_rows(up: &MatrixSlot, intermediate_size: usize, rank: Rank) -> Vec<Range<usize>> {
    let (own, halves) = (rank.share(intermediate_size), if up.fusion == Fusion::Gated { 2 } else { 1 });
    (0..halves).map(|half| half * intermediate_size + own.start..half * intermediate_size + own.end).collect()
}
