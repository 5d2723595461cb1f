//! What admitting a job would take.

use penstock_protocol::Block;

use crate::block_pool::{BlockHash, BlockKey};
use crate::sequence::Prefix;

/// What a waiting job would take if it were admitted now. It is good until either pool changes.
pub(crate) struct Needs {
    /// Free blocks, for the source and for the known tokens.
    pub(crate) blocks: usize,
    pub(crate) slots: usize,
    /// The length of the source, unless that is cached.
    pub(crate) source_tokens: usize,
    /// The hash of the first whole block that the prefix cache lacks, unless the job could not use it.
    pub(crate) first_missing: Option<BlockHash>,
    pub(crate) source_keys: Vec<BlockKey>,
    pub(crate) encoded: Option<Vec<Block>>,
    pub(crate) prefix: Prefix,
    /// The block that each sequence starts from.
    pub(crate) starts: Vec<usize>,
}

impl Needs {
    /// The blocks that it finds in the prefix cache.
    pub(crate) fn hits(&self) -> impl Iterator<Item = Block> {
        self.prefix.blocks().chain(self.encoded.iter().flatten().copied())
    }
}
