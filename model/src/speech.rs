//! What the router and the shards must know of a model that reads audio.

use crate::model::Model;
use crate::spec::View;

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

    /// Which of the whole model's heads is the first in this shard's part of cross-attention.
    pub fn first_cross_head(&self) -> usize {
        let cross = self.spec.network.main.layers.iter().find_map(|layer| layer.cross_attention.as_ref());
        cross.map_or(0, |cross| match &cross.body.queries.weights.parts[0].views[..] {
            [.., View::Range(rows)] => rows.start / cross.body.scores.heads.head_dim,
            _ => 0,
        })
    }
}
