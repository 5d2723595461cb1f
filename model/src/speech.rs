//! What the router and the shards must know of a model that reads audio.

use crate::model::Model;
use crate::spec::{FeedForward, Layer, MatrixSlot, View};

#[derive(Clone, Copy, Debug)]
pub struct SpeechShape {
    pub mel_bins: usize,
    /// The encoder's positions, which every window of a recording fills.
    pub positions: usize,
    pub decoder_layers: usize,
    pub decoder_heads: usize,
}

impl Model {
    /// It is `None` for a model that reads text.
    pub fn speech(&self) -> Option<SpeechShape> {
        let network = &self.spec.network;
        Some(SpeechShape {
            mel_bins: network.encoder.as_ref()?.embedding.stem.as_ref()?.mel_bins,
            positions: self.input_positions()?,
            decoder_layers: network.main.layers.len(),
            decoder_heads: network.main.heads().num_heads,
        })
    }

    /// Whether the slot is multiplied only by whole windows of audio, in the encoder or for cross-attention's keys and
    /// values. Then arithmetic is all that counts, and not the bytes that are read.
    pub(crate) fn multiplies_windows(&self, slot: &MatrixSlot) -> bool {
        let (network, name) = (&self.spec.network, &slot.parts[0].name);
        let Some(encoder) = network.encoder.as_ref().filter(|it| it.embedding.stem.is_some()) else { return false };
        let of_encoder = encoder.layers.iter().flat_map(|layer| {
            let dense = if let FeedForward::Dense(dense) = &layer.feed_forward.body { Some(dense) } else { None };
            let attention = layer.attention().into_iter().flat_map(|attention| [&attention.input, &attention.output]);
            attention.chain(dense.into_iter().flat_map(|dense| [&dense.up, &dense.down]))
        });
        let mut all = of_encoder.chain(network.main.layers.iter().filter_map(Layer::source_projection));
        all.any(|linear| linear.weights.parts[0].name == *name)
    }

    /// Which of the whole model's heads is the first in this shard's part of cross-attention.
    pub fn first_cross_head(&self) -> usize {
        let cross = self.spec.network.main.layers.iter().find_map(|layer| layer.cross_attention.as_ref());
        cross.map_or(0, |cross| match &cross.body.queries.weights.parts[0].views[..] {
            [.., View::Range(rows)] => rows.start / cross.body.scores.heads.head_dim,
            _ => 0,
        })
    }
}
