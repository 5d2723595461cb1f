//! Per-layer n-gram embeddings: tables that are looked up by a hash of a token and of the tokens before it.

use std::ops::Range;

use penstock_ops::{Convolution, Norm};
use penstock_protocol::Token;

use super::slots::Linear;

/// The most tokens in an n-gram.
pub const MAX_NGRAM: usize = 16;

/// The rows that a token looks up give a value, and a key for each residual stream. A stream gains the value as far as
/// it matches its key, and a convolution of that.
pub struct NgramEmbedding<M, V> {
    pub hash: NgramHash,
    /// One for each head. They are saved as one, which would take twice its memory to load as one.
    pub tables: Vec<M>,
    /// This shard's rows of each table.
    pub held: Vec<Range<u32>>,
    pub key: Linear<M, V>,
    pub value: Linear<M, V>,
    pub key_norm: Norm<V>,
    pub query_norm: Norm<V>,
    pub convolution_norm: Norm<V>,
    pub convolution: Convolution<V>,
}

#[derive(Clone)]
pub struct NgramHash {
    /// The module that saves these numbers, without the base prefix.
    pub module: String,
    /// One for each token of the longest n-gram, newest first.
    pub multipliers: Vec<i64>,
    /// The rows that each head uses: equally many heads for 2-grams, for 3-grams and so on.
    pub sizes: Vec<u32>,
    /// No n-gram reaches back past this token, which also stands in for those that an n-gram lacks.
    pub eos: Token,
}

impl NgramHash {
    /// The row of each head's table for `token`. `earlier` gives the tokens before it, newest first.
    pub fn rows(&self, token: Token, earlier: impl Iterator<Item = Token>) -> impl Iterator<Item = u32> {
        let earlier = earlier.take_while(|&token| token != self.eos).chain(std::iter::repeat(self.eos));
        let terms = [token].into_iter().chain(earlier).zip(&self.multipliers);
        let hashes = terms.scan(0, |hash, (token, multiplier)| {
            *hash ^= i64::from(token).wrapping_mul(*multiplier);
            Some(*hash)
        });
        let sizes = self.sizes.chunks(self.sizes.len() / (self.multipliers.len() - 1));
        hashes
            .skip(1)
            .zip(sizes)
            .flat_map(|(hash, sizes)| sizes.iter().map(move |&size| hash.rem_euclid(size.into()) as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ngram_stops_at_the_end_of_the_text_before() {
        let hash = NgramHash { module: String::new(), multipliers: vec![3, 5, 7], sizes: vec![101, 103], eos: 2 };
        let rows = |token, earlier: &[Token]| Vec::from_iter(hash.rows(token, earlier.iter().copied()));
        assert_eq!(rows(10, &[20, 30, 40]), [(30 ^ 100) % 101, (30 ^ 100 ^ 210) % 103]);
        assert_eq!(rows(10, &[2, 30]), [30 ^ 10, 30 ^ 10 ^ 14]);
        assert_eq!(rows(10, &[]), rows(10, &[2, 30]));
        assert_eq!(rows(2, &[20]), [6 ^ 100, (6 ^ 100 ^ 14) % 103]);
    }
}
