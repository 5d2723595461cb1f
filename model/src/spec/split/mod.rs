//! Tensor parallelism: one shard's part of a spec, for any family.
//!
//! As in Megatron-LM, the QKV and up projections are column-parallel and the output and down projections are
//! row-parallel, so one all-reduce sums a sublayer's output. The embedding and the `lm_head` are split by vocabulary.

mod attention;
mod cut;
mod feed_forward;
mod recurrent;
mod tower;

pub(crate) use self::attention::shard_heads;
use self::attention::{qkv_outputs, split_cross_attention, split_self_attention};
use self::cut::{Rank, cut, split_outputs};
use self::feed_forward::split_feed_forward;
use self::recurrent::split_recurrent;
use super::feed_forward::FeedForward;
use super::fill::Editor;
use super::layer::{Layer, Mixer};
use super::network::{ModelSpec, Network, Stack};
use super::slots::{MatrixSlot, Part, VectorSlot};

impl ModelSpec {
    /// With more shards than this, one would get no head, no feed-forward column or no token.
    pub fn max_shards(&self) -> usize {
        let intermediate_size = |layer: &Layer<MatrixSlot, VectorSlot>| match &layer.feed_forward.body {
            FeedForward::Dense(dense) => dense.down.weights.inputs(),
            FeedForward::Moe(moe) => moe.least_intermediate_size(),
            FeedForward::Absent => usize::MAX,
        };
        let sizes = self.network.stacks().flat_map(|stack| {
            let heads = stack.attentions().map(|attention| attention.heads().num_heads);
            stack.layers.iter().map(intermediate_size).chain(heads).chain([stack.embedding.tokens.outputs()])
        });
        let sizes = sizes.chain(self.network.main.ngrams().flat_map(|ngrams| &ngrams.tables).map(MatrixSlot::outputs));
        sizes.chain(self.network.main.recurrents().map(|recurrent| recurrent.max_shards())).min().unwrap_or(1)
    }

    /// Keeps only what shard `index` of `of` holds.
    pub fn split(&mut self, index: usize, of: usize) {
        assert!(index < of && of <= self.max_shards(), "there is no shard {index} of {of}");
        self.network.split(Rank { index, of });
    }
}

impl Network<MatrixSlot, VectorSlot> {
    /// A copy of what shard `index` of `of` holds.
    pub(crate) fn of_shard(&self, index: usize, of: usize) -> Self {
        let Ok(mut copy) = self.fill(&mut Editor(|_: &mut Part| {}));
        copy.split(Rank { index, of });
        copy
    }

    fn split(&mut self, rank: Rank) {
        self.encoder.iter_mut().chain([&mut self.main]).for_each(|stack| split_stack(stack, rank));
        // A pooler is small, and stays whole.
        let Some(head) = self.head.tokens_mut() else { return };
        let vocab_size = head.weights.outputs();
        split_outputs(head, &[rank.share(vocab_size)]);
        self.logit_widths = (0..rank.of).map(|index| Rank { index, ..rank }.share(vocab_size).len()).collect();
    }
}

fn split_stack(stack: &mut Stack<MatrixSlot, VectorSlot>, rank: Rank) {
    let tokens = rank.share(stack.embedding.tokens.outputs());
    stack.embedding.tokens.parts = cut(&stack.embedding.tokens.parts, std::slice::from_ref(&tokens));
    stack.embedding.held = tokens.start as u32..tokens.end as u32;
    if let Some(inputs) = &mut stack.embedding.per_layer {
        inputs.pieces.iter_mut().for_each(|it| it.table.parts = cut(&it.table.parts, std::slice::from_ref(&tokens)));
        inputs.held = stack.embedding.held.clone();
    }

    let heads = stack.heads();
    if let Some(features) = stack.embedding.features.as_mut().filter(|features| features.projection.is_none()) {
        features.embedding_projection.parts = cut(&features.embedding_projection.parts, &qkv_outputs(heads, rank));
    }

    let connections = stack.hyper.iter_mut().flat_map(|hyper| &mut hyper.connections);
    for ngrams in connections.flat_map(|connection| &mut connection.ngrams) {
        for (table, held) in ngrams.tables.iter_mut().zip(&mut ngrams.held) {
            let rows = rank.share(table.outputs());
            *held = rows.start as u32..rows.end as u32;
            table.parts = cut(&table.parts, &[rows]);
        }
    }

    for layer in &mut stack.layers {
        match &mut layer.mixer.body {
            Mixer::Attention(attention) => split_self_attention(attention, rank),
            Mixer::Recurrent(recurrent) => split_recurrent(recurrent, rank),
            Mixer::Absent => {}
        }
        layer.cross_attention.iter_mut().for_each(|cross| split_cross_attention(&mut cross.body, rank));
        split_feed_forward(&mut layer.feed_forward.body, rank);
    }
}
