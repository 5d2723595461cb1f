//! A KV cache on the device: the paged one that the router manages, or a scratch one for texts that are computed whole.

use penstock_kernels::{BLOCK_TOKENS, Backend, KvCacheShape, Result};
use penstock_model::Model;
use penstock_model::spec::Heads;

/// A scratch cache has a spare block for each of this many texts, since each may leave its last block nearly empty.
const TEXTS_PER_PASS: usize = 128;

pub(super) struct KvCache<B: Backend> {
    pub(super) data: B::KvCache,
    pub(super) shape: KvCacheShape,
}

impl<B: Backend> KvCache<B> {
    pub(super) fn new(backend: &B, shape: KvCacheShape) -> Result<Self> {
        Ok(Self { data: backend.kv_cache(shape)?, shape })
    }

    /// A cache for one layer of a step with at most this many `tokens`. Nothing is decoded after texts that are
    /// computed whole, so each layer can overwrite the keys and values of the one before.
    pub(super) fn scratch(backend: &B, model: &Model, heads: Heads, tokens: usize) -> Result<Self> {
        Self::new(backend, model.cache_shape(heads, 1, tokens.div_ceil(BLOCK_TOKENS) + tokens.min(TEXTS_PER_PASS)))
    }

    /// How many of the first texts of these `lengths` fit in a scratch cache together.
    pub(super) fn fitting(&self, lengths: impl Iterator<Item = usize>) -> usize {
        let mut blocks = 0;
        let fitting = lengths.take_while(|length| {
            blocks += length.div_ceil(BLOCK_TOKENS);
            blocks <= self.shape.blocks
        });
        fitting.count().max(1)
    }
}
