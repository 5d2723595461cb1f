//! Attention is split by heads.

use std::ops::Range;

use super::cut::{Rank, cut, split_inputs, split_outputs};
use crate::spec::attention::{CrossAttention, Heads, SelfAttention};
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

pub(super) fn split_self_attention(own: &mut SelfAttention<MatrixSlot, VectorSlot>, all: Heads, rank: Rank) {
    let [queries, kv_heads] = rank.heads(all);
    let [keys, values] = [0, all.num_kv_heads].map(|before| outputs(all, &kv_heads, all.num_heads + before));
    split_outputs(&mut own.input, &[outputs(all, &queries, 0), keys, values]);
    split_inputs(&mut own.output, outputs(all, &queries, 0), rank);
    own.scores.heads = queries.len();
    own.scores.bias.iter_mut().for_each(|bias| bias.table.0 = cut(&bias.table.0, std::slice::from_ref(&queries)));
}

pub(super) fn split_cross_attention(cross: &mut CrossAttention<MatrixSlot, VectorSlot>, all: Heads, rank: Rank) {
    let [queries, kv_heads] = rank.heads(all);
    split_outputs(&mut cross.queries, &[outputs(all, &queries, 0)]);
    split_outputs(&mut cross.source, &[0, all.num_kv_heads].map(|before| outputs(all, &kv_heads, before)));
    split_inputs(&mut cross.output, outputs(all, &queries, 0), rank);
    cross.scores.heads = queries.len();
}

/// The outputs of some `heads`, in a fused projection that has `before` other heads first.
fn outputs(all: Heads, heads: &Range<usize>, before: usize) -> Range<usize> {
    (before + heads.start) * all.head_dim..(before + heads.end) * all.head_dim
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heads(num_heads: usize, num_kv_heads: usize, of: usize) -> Vec<[Range<usize>; 2]> {
        (0..of).map(|index| Rank { index, of }.heads(Heads { num_heads, num_kv_heads, head_dim: 1 })).collect()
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
