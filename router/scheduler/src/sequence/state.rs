//! How a sequence takes its recurrent state through a step, and leaves snapshots of it.

use penstock_protocol::{Entry, StateSlot};

use super::Sequence;
use crate::kv_cache::KvCacheManager;
use crate::recurrent_state::{Candidate, margin, spaced};
use crate::state_pool::Worth;

impl Sequence {
    pub(crate) fn slots(&self) -> impl Iterator<Item = StateSlot> {
        self.state.slots()
    }

    /// Whether it has computed tokens, and no recurrent state for them.
    pub(crate) fn lacks_state(&self, kv: &KvCacheManager) -> bool {
        kv.states.is_used() && self.computed > 0 && self.state.slot.is_none()
    }

    /// Starts from the state of `other`, which has computed the same tokens.
    pub(crate) fn share_state(&mut self, other: &Sequence, kv: &mut KvCacheManager) {
        self.state.slot = other.state.slot.inspect(|&slot| kv.states.retain(slot));
    }

    /// Keeps the snapshot that it would resume from while so many other `admissions` go first.
    pub(crate) fn hold_snapshot(&mut self, kv: &mut KvCacheManager, admissions: usize) {
        let prefix = self.find_prefix(kv, self.tokens.len() - 1);
        kv.states.hold(self.hashes[prefix.len], admissions);
    }

    fn worth(&self, kv: &KvCacheManager, blocks: usize) -> Option<Worth> {
        self.state.worth(&kv.states, blocks, kv.layout.block_tokens, self.tokens.len())
    }

    /// Says where its `entry`, the `index`th of the step, takes the state from and leaves it. Adds the snapshots that the
    /// entry passes to `candidates`.
    pub(crate) fn place_state(
        &mut self,
        kv: &mut KvCacheManager,
        (index, entry): (usize, &mut Entry),
        candidates: &mut Vec<Candidate>,
    ) {
        let (size, to) = (kv.layout.block_tokens, kv.states.successor(self.state.slot));
        entry.state.from = self.state.slot.replace(to);
        entry.state.stores.push((entry.tokens.len() - 1, to));
        for blocks in entry.position / size + 1..self.computed.div_ceil(size) {
            let row = blocks * size - 1 - entry.position;
            let candidate = |worth| Candidate { entry: index, row, hash: self.hashes[blocks], worth };
            candidates.extend(self.worth(kv, blocks).map(candidate));
        }
        self.keep_state(kv);
    }

    /// Makes a snapshot of its own state, if that is at a boundary worth one and the tokens up to there are known.
    fn keep_state(&self, kv: &mut KvCacheManager) {
        let size = kv.layout.block_tokens;
        if let Some(slot) = self.state.slot
            && self.computed.is_multiple_of(size)
            && self.computed <= self.known().len()
            && let Some(worth) = self.worth(kv, self.computed / size)
        {
            kv.states.keep(slot, self.hashes[self.computed / size], worth);
        }
    }

    /// Updates its snapshots for a new output token. Those of its prompt must not expire during a long output, nor
    /// give way to later prompts: with more chats than slots, each would then be gone just before its next turn.
    pub(super) fn tend_snapshots(&mut self, kv: &mut KvCacheManager) {
        let (size, len) = (kv.layout.block_tokens, self.tokens.len());
        self.extend_hashes(size);
        self.keep_state(kv);
        let has_passed_block = len % size == margin(size) && len >= size;
        if has_passed_block {
            let behind = len / size - 1;
            kv.states.supersede(self.hashes[behind], spaced(behind));
        }
        if has_passed_block || len == self.state.prompt_len + 1 {
            let (states, ends) = (&mut kv.states, self.state.prompt_ends(size));
            // If its end found no slot, the place where it parted from an earlier prompt is the next best.
            let has_end = ends.clone().any(|blocks| states.find(self.hashes[blocks]).is_some());
            for blocks in if has_end { ends } else { self.state.junction..=self.state.junction } {
                states.hold(self.hashes[blocks], states.sequences);
            }
        }
    }
}
