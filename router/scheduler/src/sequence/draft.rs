//! The KV cache blocks and the state slots of a draft (lookahead slots), which lie past a sequence's tokens for one step.

use penstock_protocol::{Block, Entry, Token};

use super::Sequence;
use crate::kv_cache::KvCacheManager;

impl Sequence {
    fn newest_blocks(&self, kv: &KvCacheManager) -> impl Iterator<Item = Block> + use<'_> {
        let index = (self.tokens.len() - 1) / kv.layout.block_tokens;
        self.tables.iter().map(move |table| table.blocks[index])
    }

    /// Allocates free blocks and slots for up to `count` tokens past its last, and adds them to its `entry`. Returns how
    /// many tokens fit.
    pub(crate) fn reserve(&mut self, kv: &mut KvCacheManager, count: usize, entry: &mut Entry) -> usize {
        let (len, held) = (self.tokens.len(), self.tables[0].blocks.len());
        let count = count.min((held + kv.pool.free_blocks() / self.tables.len()) * kv.layout.block_tokens - len);
        let count = self.state.reserve(&mut kv.states, count, &mut entry.state);
        for (table, edit) in self.tables.iter_mut().zip(&mut entry.tables) {
            table.blocks.resize_with(kv.blocks_for(len + count), || kv.pool.allocate());
            table.sent = table.blocks.len();
            edit.append.extend(&table.blocks[held..]);
        }
        count
    }

    /// Adds an accepted draft token, whose keys and values are in the KV cache already.
    pub(crate) fn accept(&mut self, kv: &mut KvCacheManager, token: Token) {
        self.computed += 1;
        self.state.accept(&mut kv.states);
        self.append_token(kv, token);
    }

    /// Frees the blocks and the slots past its tokens.
    pub(crate) fn trim(&mut self, kv: &mut KvCacheManager) {
        self.state.drop_draft(&mut kv.states);
        let len = kv.blocks_for(self.tokens.len());
        for table in &mut self.tables {
            table.blocks.drain(len..).for_each(|block| kv.pool.release(block));
            table.sent = table.sent.min(len);
        }
    }

    /// Undoes a step that computed its newest token and a draft. A recurrent state cannot be rewound, so it is lost.
    pub(crate) fn roll_back(&mut self, kv: &mut KvCacheManager) {
        self.newest_blocks(kv).for_each(|block| kv.pool.uncache(block));
        self.state.slot.into_iter().for_each(|slot| kv.states.forget(slot));
        self.state.release(&mut kv.states);
        self.computed -= 1;
        self.trim(kv);
    }
}
