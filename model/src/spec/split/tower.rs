//! A vision tower's layers are split as a decoder's are. Its embeddings and projectors are whole on every shard.

use super::attention::split_self_attention;
use super::cut::{Rank, split_outputs};
use super::feed_forward::split_dense;
use crate::spec::slots::{MatrixSlot, VectorSlot};
use crate::spec::tower::Tower;

impl Tower<MatrixSlot, VectorSlot> {
    /// Keeps only what shard `index` of `of` holds. A tower never limits the number of shards: it stays whole instead.
    pub(crate) fn split(&mut self, index: usize, of: usize) {
        let (rank, inner) = (Rank { index, of }, self.layers[0].mlp.body.down.weights.inputs());
        self.is_split = (2..=self.heads().num_heads.min(inner)).contains(&of);
        for layer in self.layers.iter_mut().filter(|_| self.is_split) {
            split_self_attention(&mut layer.attention.body, rank);
            split_dense(&mut layer.mlp.body, rank);
            if let Some(clipping) = &mut layer.clipping {
                split_outputs(&mut clipping.gate, &[rank.share(inner)]);
                clipping.inner = rank.share(inner).len();
            }
        }
    }
}
