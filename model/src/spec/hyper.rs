//! Hyper-connections: the residual is several streams, which each sublayer reads and writes through learned gates.

use penstock_ops::Norm;

use super::ngrams::NgramEmbedding;
use super::slots::Linear;

pub struct HyperConnections<M, V> {
    /// The number of streams. Each starts as the embedding.
    pub count: usize,
    /// One for each sublayer in turn, in place of its norm, and a last one in place of the final norm.
    pub connections: Vec<Connection<M, V>>,
}

pub struct Connection<M, V> {
    /// It is added to the streams first.
    pub ngrams: Option<NgramEmbedding<M, V>>,
    /// It normalizes each stream, and divides by their number. So does everything that reads it, in transformers.
    pub norm: Norm<V>,
    /// From the normalized streams, through SiLU and then a sigmoid, these give each value's weight in the mix.
    pub down: Linear<M, V>,
    pub up: Linear<M, V>,
    /// Twice its sigmoid is each stream's share of the sublayer's output.
    pub inject: Option<Linear<M, V>>,
}

impl<M, V> Connection<M, V> {
    pub fn projections(&self) -> impl Iterator<Item = &Linear<M, V>> {
        let of_ngrams = self.ngrams.iter().flat_map(|ngrams| [&ngrams.key, &ngrams.value]);
        [&self.down, &self.up].into_iter().chain(&self.inject).chain(of_ngrams)
    }
}
