//! The settings of sparse attention, in which an indexer selects the keys that each query reads.

use crate::block::BLOCK_TOKENS;

/// Positions form *groups* of `ratio`, and each finished group has one *index key* in the KV cache. A query sees the
/// `top_k` groups whose index keys score best, and its own group if that is unfinished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SparseIndex {
    /// The size of an index key, and of each of the indexer's query heads.
    pub dim: usize,
    pub ratio: usize,
    pub top_k: usize,
}

impl SparseIndex {
    /// A selection lists its groups as float32 numbers, which are exact up to here.
    pub const MAX_GROUPS: usize = 1 << 24;

    /// The most index keys in a block.
    pub fn keys_per_block(self) -> usize {
        BLOCK_TOKENS.div_ceil(self.ratio)
    }

    /// The number of groups that end at or before `position`.
    pub fn finished(self, position: usize) -> usize {
        (position + 1) / self.ratio
    }

    /// The group whose last position this is.
    pub fn ending_at(self, position: usize) -> Option<usize> {
        (position + 1).is_multiple_of(self.ratio).then_some(position / self.ratio)
    }

    /// Which entry of a block table has a group's index key, and which of that block's keys it is. It lies with the
    /// group's last position, so a block never depends on later tokens and can be shared as any other.
    #[inline(always)]
    pub fn place(self, group: usize) -> (usize, usize) {
        let last = (group + 1) * self.ratio - 1;
        (last / BLOCK_TOKENS, last % BLOCK_TOKENS / self.ratio)
    }

    /// The number of keys that a query at `position` sees.
    pub fn seen(self, position: usize) -> usize {
        self.top_k.min(self.finished(position)) * self.ratio + (position + 1) % self.ratio
    }

    /// The positions that a query at `position` sees, given its row of a selection.
    pub fn positions(self, position: usize, selected: &[f32]) -> impl Iterator<Item = usize> {
        let (finished, ratio) = (self.finished(position), self.ratio);
        let starts = selected[..self.top_k.min(finished)].iter().map(move |&group| group as usize * ratio);
        starts.flat_map(move |start| start..start + ratio).chain(finished * ratio..=position)
    }
}
