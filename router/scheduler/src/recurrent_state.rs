//! A sequence's recurrent state, and the places where snapshots of it are kept.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use penstock_protocol::{StateSlot, StateSpan};

use crate::block_pool::BlockHash;
use crate::state_pool::{SPACED_PER_DOUBLING, StatePool, Worth};

#[derive(Clone, Default)]
pub(crate) struct RecurrentState {
    /// The state after the computed tokens. There is none before the first, nor for a model without recurrent layers.
    pub(crate) slot: Option<StateSlot>,
    /// The state after each token of the draft in flight.
    drafted: VecDeque<StateSlot>,
    pub(crate) prompt_len: usize,
    /// Most beams are dropped, so their outputs get only the spaced snapshots.
    is_beam: bool,
    /// How many of its blocks the KV cache had when it started. Another sequence has parted from it there.
    pub(crate) junction: usize,
}

/// A snapshot that an entry could store in passing.
pub(crate) struct Candidate {
    pub(crate) entry: usize,
    pub(crate) row: usize,
    pub(crate) hash: BlockHash,
    pub(crate) worth: Worth,
}

impl RecurrentState {
    pub(crate) fn new(prompt_len: usize, is_beam: bool) -> Self {
        Self { prompt_len, is_beam, ..Self::default() }
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = StateSlot> {
        self.slot.into_iter().chain(self.drafted.iter().copied())
    }

    /// The last boundary that the same prompt could resume from, and the one before if a chat template might rewrite
    /// the tokens between that one and the prompt's end.
    pub(crate) fn prompt_ends(&self, size: usize) -> RangeInclusive<usize> {
        self.prompt_len.saturating_sub(margin(size)) / size..=(self.prompt_len - 1) / size
    }

    /// What a snapshot after so many `blocks` of `size` tokens would be worth to a sequence of `len` tokens, if anything.
    pub(crate) fn worth(&self, pool: &StatePool, blocks: usize, size: usize, len: usize) -> Option<Worth> {
        let is_near_end = (blocks + 1) * size + margin(size) > len;
        if pool.max_snapshots == 0 {
            None
        } else if blocks == self.junction || self.prompt_ends(size).contains(&blocks) {
            Some(Worth::Prompt)
        } else if blocks * size >= self.prompt_len && is_near_end && !self.is_beam {
            Some(Worth::Output)
        } else {
            // The pool keeps only the last few spaced snapshots, so the earlier ones would be stored for nothing.
            let doublings = (pool.max_spaced / SPACED_PER_DOUBLING).min(u32::BITS as usize);
            spaced(blocks).filter(|_| blocks * size > len >> doublings)
        }
    }

    /// Takes up to `count` slots for a draft, adds them to `span` and returns how many tokens they allow.
    pub(crate) fn reserve(&mut self, pool: &mut StatePool, count: usize, span: &mut StateSpan) -> usize {
        if !pool.is_used() {
            return count;
        }
        self.drafted.extend((0..count).map_while(|_| pool.allocate_for_draft()));
        span.stores.extend((1..).zip(self.drafted.iter().copied()));
        self.drafted.len()
    }

    /// Moves on to the state after the draft's next token.
    pub(crate) fn accept(&mut self, pool: &mut StatePool) {
        if let Some(older) = self.drafted.pop_front().and_then(|next| self.slot.replace(next)) {
            pool.release(older);
        }
    }

    pub(crate) fn drop_draft(&mut self, pool: &mut StatePool) {
        self.drafted.drain(..).for_each(|slot| pool.release(slot));
    }

    pub(crate) fn release(&mut self, pool: &mut StatePool) {
        self.drop_draft(pool);
        self.slot.take().into_iter().for_each(|slot| pool.release(slot));
    }
}

/// A chat's next turn may differ in so many of the last tokens of a prompt or of an output.
pub(crate) fn margin(block_tokens: usize) -> usize {
    block_tokens / 2
}

/// Snapshots after 1 to 8 blocks, then 10, 12, 14, 16, 20 and so on, leave no gap of more than a fifth of a length.
pub(crate) fn spaced(blocks: usize) -> Option<Worth> {
    (blocks > 0 && blocks.ilog2() <= blocks.trailing_zeros() + 2).then_some(Worth::Spaced(blocks))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spaced_snapshots_cover_four_fifths_of_any_length_and_are_few() {
        let places = Vec::from_iter((0..=1 << 14).filter(|&blocks| spaced(blocks).is_some()));
        assert!(places.windows(2).all(|pair| pair[1] == pair[0] + 1 || 5 * pair[0] >= 4 * pair[1]), "{places:?}");
        assert_eq!((places[0], places.len()), (1, 52));
    }
}
