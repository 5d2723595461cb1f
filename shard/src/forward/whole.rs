//! What a stack needs to read texts whole, be they a decoder's sources or passages to classify or embed.

use penstock_kernels::{BLOCK_TOKENS, Backend, Batch, Input, Result};
use penstock_model::Model;
use penstock_model::spec::{Heads, Stack};
use penstock_protocol::{Block, Token};

use super::Rows;

/// Texts that are sure to be encoded in one pass. Each may leave a block nearly empty.
const TEXTS_A_PASS: usize = 128;

/// One layer's keys and values: a layer is done with them before the next begins.
pub(super) struct Scratch<B: Backend> {
    pub(super) cache: B::KvCache,
    blocks: usize,
}

impl<B: Backend> Scratch<B> {
    /// For a step of at most this many `tokens`.
    pub(super) fn new(backend: &B, model: &Model, heads: Heads, tokens: usize) -> Result<Self> {
        let blocks = tokens.div_ceil(BLOCK_TOKENS) + tokens.min(TEXTS_A_PASS);
        Ok(Self { cache: backend.kv_cache(model.cache_shape(heads, 1, blocks))?, blocks })
    }

    /// How many of the first texts of these `lengths` go through one pass.
    pub(super) fn fitting(&self, lengths: impl Iterator<Item = usize>) -> usize {
        let mut blocks = 0;
        let fitting = lengths.take_while(|length| {
            blocks += length.div_ceil(BLOCK_TOKENS);
            blocks <= self.blocks
        });
        fitting.count().max(1)
    }
}

impl Rows {
    /// Of `texts` that each see only themselves, in the blocks of a [`Scratch`].
    pub(super) fn of_whole<'a, M, V>(stack: &Stack<M, V>, texts: impl Iterator<Item = &'a [Token]>) -> Self {
        let (mut rows, mut own, mut blocks) = (Rows::default(), Batch::default(), 0..);
        let pad = stack.embedding.positions.as_ref().and_then(|positions| positions.pad);
        for tokens in texts {
            let table: Vec<Block> = blocks.by_ref().take(tokens.len().div_ceil(BLOCK_TOKENS)).collect();
            rows.tokens.extend(tokens.iter().copied().map(Input::Token));
            let counted = tokens.iter().map(|&token| u32::from(Some(token) != pad));
            rows.positions.extend(counted.scan(0, |next, step| Some(std::mem::replace(next, *next + step))));
            rows.lengths.resize(rows.tokens.len(), tokens.len());
            own.push(tokens.len(), 0, tokens.len(), &table);
        }
        rows.own = vec![own];
        rows
    }
}
