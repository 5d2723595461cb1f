//! The state of the KV cache that all sequences share. Each sequence keeps its own block tables.

use penstock_protocol::{AttentionType, CacheLayout, CacheSize, Change, Entry, ImageLimits, SequenceId};

use crate::block_pool::BlockPool;
use crate::encoder_cache::EncoderCache;
use crate::state_pool::StatePool;

pub(crate) struct KvCacheManager {
    pub(crate) layout: CacheLayout,
    /// The longest chunk of a prefill.
    pub(crate) chunk: usize,
    pub(crate) pool: BlockPool,
    pub(crate) states: StatePool,
    /// Only a model that reads images has one.
    pub(crate) images: Option<EncoderCache>,
    /// The sequences opened, forked and closed since the last step. The next step tells the shards of them.
    pub(crate) changes: Vec<Change>,
    /// The entries of a step that has been sent, kept so that the next step reuses their allocations.
    pub(crate) spare_entries: Vec<Entry>,
    last_id: SequenceId,
}

impl KvCacheManager {
    pub(crate) fn new(
        layout: CacheLayout,
        size: CacheSize,
        slot_bytes: usize,
        chunk: usize,
        images: Option<ImageLimits>,
    ) -> Self {
        let (pool, states) = (BlockPool::new(size.blocks), StatePool::new(size.slots, slot_bytes));
        let images = images.map(EncoderCache::new);
        Self { layout, chunk, pool, states, images, changes: Vec::new(), spare_entries: Vec::new(), last_id: 0 }
    }

    pub(crate) fn new_id(&mut self) -> SequenceId {
        self.last_id += 1;
        self.last_id
    }

    pub(crate) fn blocks_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.layout.block_tokens)
    }

    /// How long the block table of `group` must be for a sequence with so many `tokens`. A sliding window's reaches
    /// only up to position `window_end`, so that a long prompt never holds much more than its window.
    pub(crate) fn table_len(&self, group: usize, tokens: usize, window_end: usize) -> usize {
        self.blocks_for(if self.layout.groups[group] == AttentionType::Full { tokens } else { tokens.min(window_end) })
    }

    /// The index of the first block of `group` that the token at `position` attends to.
    pub(crate) fn first_read(&self, group: usize, position: usize) -> usize {
        match self.layout.groups[group] {
            AttentionType::Full => 0,
            AttentionType::SlidingWindow(size) => (position + 1).saturating_sub(size) / self.layout.block_tokens,
        }
    }
}
