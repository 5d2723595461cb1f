//! Tensor parallelism: one shard's part of a spec, for any family.
//!
//! As in Megatron-LM, the QKV and up projections are column-parallel and the output and down projections are
//! row-parallel, so one all-reduce sums a sublayer's output. The embedding and the `lm_head` are split by vocabulary.

use std::ops::Range;

use penstock_ops::Fusion;

use super::{Dense, FeedForward, Heads, Layer, Linear, MatrixSlot, ModelSpec, Part, Stack, VectorSlot, View};

#[derive(Clone, Copy)]
struct Rank {
    index: usize,
    of: usize,
}

impl Rank {
    fn share(self, total: usize) -> Range<usize> {
        total * self.index / self.of..total * (self.index + 1) / self.of
    }

    /// The shard's query heads and KV heads. It takes whole GQA groups, or a part of one if shards outnumber the
    /// groups.
    fn heads(self, Heads { num_heads, num_kv_heads, .. }: Heads) -> [Range<usize>; 2] {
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

impl ModelSpec {
    /// With more shards than this, one would get no head, no feed-forward column or no token.
    pub fn max_shards(&self) -> usize {
        let intermediate_size = |layer: &Layer<MatrixSlot, VectorSlot>| match &layer.feed_forward.body {
            FeedForward::Dense(dense) => dense.down.weights.inputs(),
            FeedForward::Moe(moe) => moe.experts[0][1].inputs(),
        };
        let sizes = self.network.stacks().flat_map(|stack| {
            stack.layers.iter().map(intermediate_size).chain([stack.heads.num_heads, stack.embedding.tokens.outputs()])
        });
        sizes.min().unwrap_or(1)
    }

    /// Keeps only what shard `index` of `of` holds.
    pub fn split(&mut self, index: usize, of: usize) {
        assert!(index < of && of <= self.max_shards(), "there is no shard {index} of {of}");
        let (rank, network) = (Rank { index, of }, &mut self.network);
        network.encoder.iter_mut().chain([&mut network.main]).for_each(|stack| split_stack(stack, rank));
        // A pooler is small, and stays whole.
        let Some(head) = network.head.tokens_mut() else { return };
        let vocab_size = head.weights.outputs();
        split_outputs(head, &[rank.share(vocab_size)]);
        network.logit_widths = (0..of).map(|index| Rank { index, of }.share(vocab_size).len()).collect();
    }
}

fn split_stack(stack: &mut Stack<MatrixSlot, VectorSlot>, rank: Rank) {
    let tokens = rank.share(stack.embedding.tokens.outputs());
    stack.embedding.tokens.parts = cut(&stack.embedding.tokens.parts, std::slice::from_ref(&tokens));
    stack.embedding.held = tokens.start as u32..tokens.end as u32;

    let (all, [queries, kv_heads]) = (stack.heads, rank.heads(stack.heads));
    stack.heads = Heads { num_heads: queries.len(), num_kv_heads: kv_heads.len(), ..all };
    // These are the outputs of some heads, in a fused projection that has `before` other heads first.
    let values = |heads: &Range<usize>, before: usize| {
        (before + heads.start) * all.head_dim..(before + heads.end) * all.head_dim
    };
    for layer in &mut stack.layers {
        let own = &mut layer.attention.body;
        split_outputs(
            &mut own.input,
            &[
                values(&queries, 0),
                values(&kv_heads, all.num_heads),
                values(&kv_heads, all.num_heads + all.num_kv_heads),
            ],
        );
        split_inputs(&mut own.output, values(&queries, 0), rank);
        own.scores.heads = queries.len();
        own.scores.bias.iter_mut().for_each(|bias| bias.table.0 = cut(&bias.table.0, std::slice::from_ref(&queries)));
        if let Some(cross) = layer.cross_attention.as_mut().map(|sublayer| &mut sublayer.body) {
            split_outputs(&mut cross.queries, &[values(&queries, 0)]);
            split_outputs(&mut cross.source, &[values(&kv_heads, 0), values(&kv_heads, all.num_kv_heads)]);
            split_inputs(&mut cross.output, values(&queries, 0), rank);
            cross.scores.heads = queries.len();
        }
        match &mut layer.feed_forward.body {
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
}

/// The shard's rows of an up projection. Of a gated one it takes the same rows in both halves.
fn up_rows(up: &MatrixSlot, intermediate_size: usize, rank: Rank) -> Vec<Range<usize>> {
    let (own, halves) = (rank.share(intermediate_size), if up.fusion == Fusion::Gated { 2 } else { 1 });
    (0..halves).map(|half| half * intermediate_size + own.start..half * intermediate_size + own.end).collect()
}

fn split_outputs(linear: &mut Linear<MatrixSlot, VectorSlot>, outputs: &[Range<usize>]) {
    linear.weights.parts = cut(&linear.weights.parts, outputs);
    if let Some(bias) = &mut linear.bias {
        // BART saves its logits' bias as one row.
        let is_a_row = |part: &&mut Part| part.shape.len() == 2;
        bias.0.iter_mut().filter(is_a_row).for_each(|part| part.views.push(View::Transposed));
        bias.0 = cut(&bias.0, outputs);
    }
}

/// The bias must be in the sum once, so only the first shard keeps it.
fn split_inputs(linear: &mut Linear<MatrixSlot, VectorSlot>, inputs: Range<usize>, rank: Rank) {
    linear.weights.parts.iter_mut().for_each(|part| part.views.push(View::Columns(inputs.clone())));
    linear.bias.take_if(|_| rank.index > 0);
}

/// Slices `parts` to the `wanted` rows, which are counted through all of them.
fn cut(parts: &[Part], wanted: &[Range<usize>]) -> Vec<Part> {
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
