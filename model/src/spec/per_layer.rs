//! Gemma 4's per-layer embeddings (PLE), which give each layer an input of its own for a token.

use std::ops::Range;

use penstock_ops::Norm;
use penstock_protocol::Token;

use super::feed_forward::Dense;
use super::layer::Sublayer;

/// A layer's input is a row of a table, plus a normalized projection of the token's embedding.
pub struct PerLayerInputs<M, V> {
    /// The size of one layer's input.
    pub width: usize,
    /// The table is about as large as the rest of the model, so it is loaded in pieces of this many layers.
    pub layers_per_piece: usize,
    pub pieces: Vec<PerLayerPiece<M>>,
    /// This shard's slice of the vocabulary.
    pub held: Range<Token>,
    /// It multiplies the table's rows.
    pub scale: f32,
    pub norm: Norm<V>,
    /// Each layer ends with one of these MLPs, whose activations its input multiplies. They are too small to be worth
    /// an all-reduce, so every shard has them whole.
    pub sublayers: Vec<Sublayer<Dense<M, V>, V>>,
}

/// Both have the inputs of its layers side by side.
pub struct PerLayerPiece<M> {
    pub table: M,
    pub projection: M,
}

impl<M, V> PerLayerInputs<M, V> {
    /// The piece that starts at a layer, with the width of its inputs.
    pub fn piece_from(&self, layer: usize) -> Option<(&PerLayerPiece<M>, usize)> {
        let layers = self.layers_per_piece.min(self.sublayers.len() - layer);
        let piece = &self.pieces[layer / self.layers_per_piece];
        layer.is_multiple_of(self.layers_per_piece).then_some((piece, layers * self.width))
    }

    /// Where a layer's input is, among those of its piece.
    pub fn columns(&self, layer: usize) -> Range<usize> {
        let start = layer % self.layers_per_piece * self.width;
        start..start + self.width
    }

    /// The matrices that a layer multiplies by for its input.
    pub fn matrices(&self, layer: usize) -> impl Iterator<Item = &M> {
        let Dense { up, down, .. } = &self.sublayers[layer].body;
        [&up.weights, &down.weights].into_iter().chain(self.piece_from(layer).map(|(piece, _)| &piece.projection))
    }
}
