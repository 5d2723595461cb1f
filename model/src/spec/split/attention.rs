//! Attention is split by heads.

use std::ops::Range;

use penstock_ops::{Attention, Heads};

use super::cut::{Rank, cut, split_inputs, split_outputs};
use crate::spec::attention::{CrossAttention, SelfAttention, SideOrigin};
use crate::spec::heads::{NormSpan, OutputGate};
use crate::spec::slots::{MatrixSlot, VectorSlot};

impl Rank {
    /// The shard's query heads and KV heads. It takes whole GQA groups, or a part of one if shards outnumber the
    /// groups.
    pub(super) fn heads(self, Heads { num_heads, num_kv_heads, .. }: Heads) -> [Range<usize>; 2] {
        let group = num_heads / num_kv_heads;
        if self.of <= num_kv_heads {
            let own = self.share(num_kv_heads);
            return [own.start * group..own.end * group, own];
        }
        let head_of = |index: usize| index * num_kv_heads / self.of;
        let (head, with_it) = (head_of(self.index), |index: &usize| head_of(*index) == head_of(self.index));
        let among = Rank { index: (0..self.index).filter(with_it).count(), of: (0..self.of).filter(with_it).count() };
        let own = among.share(group);
        [head * group + own.start..head * group + own.end, head..head + 1]
    }
}

/// The heads that shard `index` of `of` has.
pub(crate) fn shard_heads(all: Heads, index: usize, of: usize) -> Heads {
    let [queries, kv_heads] = Rank { index, of }.heads(all);
    Heads { num_heads: queries.len(), num_kv_heads: kv_heads.len(), ..all }
}

pub(super) fn split_self_attention(own: &mut SelfAttention<MatrixSlot, VectorSlot>, rank: Rank) {
    let all = own.heads();
    let [queries, _] = rank.heads(all);
    let output_size = own.output.weights.inputs() / all.num_heads;
    if let Some(latent) = &mut own.latent {
        // Every shard computes and caches the whole latent.
        let query_size = latent.queries.weights.outputs() / all.num_heads;
        split_outputs(&mut latent.queries, &[outputs(&queries, query_size, 0)]);
        for by_head in [&mut latent.keys, &mut latent.values] {
            *by_head = by_head[queries.clone()].to_vec();
        }
    } else {
        // A layer that shares its keys and values has no rows for them to cut.
        split_outputs(&mut own.input, &qkv_outputs(all, rank));
    }
    split_inputs(&mut own.output, outputs(&queries, output_size, 0), rank);
    split_norms_and_gate(own, all, rank);
    if let Some(side) = &mut own.side {
        if let SideOrigin::Source(linear) = &mut side.origin {
            split_outputs(linear, &kv_outputs(all, &rank.heads(all)[1], 0));
        }
        split_scores(&mut side.scores, rank);
    }
    split_scores(&mut own.scores, rank);
}

fn split_norms_and_gate(own: &mut SelfAttention<MatrixSlot, VectorSlot>, all: Heads, rank: Rank) {
    let [queries, kv_heads] = rank.heads(all);
    if let Some(OutputGate { linear, .. }) = &mut own.gate {
        let each = linear.weights.outputs() / all.num_heads;
        split_outputs(linear, std::slice::from_ref(&(queries.start * each..queries.end * each)));
    }
    if own.norm_span == NormSpan::Projection && rank.of > 1 {
        for (norm, heads) in own.head_norms.iter_mut().flatten().zip([&queries, &kv_heads]) {
            norm.weight.0 = cut(&norm.weight.0, &[outputs(heads, all.head_dim, 0)]);
        }
        let copies = (0..rank.of).filter(|&index| Rank { index, ..rank }.heads(all)[1] == kv_heads).count();
        let counts = [all.num_heads, all.num_kv_heads * copies];
        own.norm_span = NormSpan::AcrossShards(counts.map(|heads| ((heads * all.head_dim) as f32).recip()));
    }
}

pub(super) fn split_cross_attention(cross: &mut CrossAttention<MatrixSlot, VectorSlot>, rank: Rank) {
    let all = cross.scores.heads;
    let [queries, kv_heads] = rank.heads(all);
    split_outputs(&mut cross.queries, &[outputs(&queries, all.head_dim, 0)]);
    split_outputs(&mut cross.source, &kv_outputs(all, &kv_heads, 0));
    split_inputs(&mut cross.output, outputs(&queries, all.value_dim, 0), rank);
    split_scores(&mut cross.scores, rank);
}

fn split_scores(scores: &mut Attention<VectorSlot>, rank: Rank) {
    let [queries, _] = rank.heads(scores.heads);
    scores.heads = shard_heads(scores.heads, rank.index, rank.of);
    let (table, slopes) =
        (scores.bias.as_mut().map(|it| &mut it.table), scores.alibi.as_mut().map(|it| &mut it.slopes));
    for by_head in [table, slopes, scores.sinks.as_mut()].into_iter().flatten() {
        by_head.0 = cut(&by_head.0, std::slice::from_ref(&queries));
    }
}

/// The shard's outputs of a fused QKV projection.
pub(super) fn qkv_outputs(all: Heads, rank: Rank) -> [Range<usize>; 3] {
    let [queries, kv_heads] = rank.heads(all);
    let [keys, values] = kv_outputs(all, &kv_heads, all.num_heads * all.head_dim);
    [outputs(&queries, all.head_dim, 0), keys, values]
}

/// The outputs of some `heads` of this `size`, in a fused projection that has `before` other outputs first.
fn outputs(heads: &Range<usize>, size: usize, before: usize) -> Range<usize> {
    before + heads.start * size..before + heads.end * size
}

/// As [`outputs`], for the keys and for the values that follow all of them.
fn kv_outputs(all: Heads, heads: &Range<usize>, before: usize) -> [Range<usize>; 2] {
    [outputs(heads, all.head_dim, before), outputs(heads, all.value_dim, before + all.num_kv_heads * all.head_dim)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heads(num_heads: usize, num_kv_heads: usize, of: usize) -> Vec<[Range<usize>; 2]> {
        (0..of).map(|index| Rank { index, of }.heads(Heads::new(num_heads, num_kv_heads, 1))).collect()
    }

    #[test]
    fn heads_go_by_whole_groups_and_key_heads_are_repeated_when_shards_outnumber_them() {
        assert_eq!(heads(9, 3, 2), [[0..3, 0..1], [3..9, 1..3]]);
        assert_eq!(heads(9, 3, 4), [[0..1, 0..1], [1..3, 0..1], [3..6, 1..2], [6..9, 2..3]]);
    }

    #[test]
    fn every_query_head_has_one_shard_and_every_shard_a_query_head() {
        for (num_kv_heads, group) in (1..9).flat_map(|num_kv_heads| (1..9).map(move |group| (num_kv_heads, group))) {
            for of in 1..=num_kv_heads * group {
                let shards = heads(num_kv_heads * group, num_kv_heads, of);
                assert!(shards.iter().flat_map(|[queries, _]| queries.clone()).eq(0..num_kv_heads * group));
                assert!(
                    shards.iter().all(|[queries, own]| !queries.is_empty() && own.contains(&(queries.start / group)))
                );
            }
        }
    }
}
