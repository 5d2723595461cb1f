//! Which recurrent state each sequence of a step starts from, and where its states are stored.

use std::collections::HashMap;
use std::ops::Range;

use crate::revision::Revision;

/// The rows of a buffer, split into spans that each continue one recurrent state. It is to the state cache what a
/// [`Batch`](crate::Batch) is to the KV cache.
///
/// One form serves decoding in place, copy on write after a fork, snapshots within a chunk, and a state for each draft
/// token.
#[derive(Clone, Debug, Default)]
pub struct StateBatch {
    spans: Vec<StateSpan>,
    /// For each row, the slot that takes the state after it.
    stores: Vec<Option<u32>>,
    /// The slots that it names, and whether each is stored to.
    named: HashMap<u32, bool>,
    slots_needed: usize,
    revision: Revision,
}

#[derive(Clone, Debug)]
pub struct StateSpan {
    pub rows: Range<usize>,
    /// Without a slot, it starts from zeros.
    pub from: Option<u32>,
}

/// The size of a state cache. A slot holds one sequence's float32 state for all recurrent layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateCacheShape {
    pub slots: usize,
    pub slot_len: usize,
}

/// Where an operation keeps its state: from `offset` on, in each slot of the `cache`.
pub struct States<'a, C> {
    pub batch: &'a StateBatch,
    pub cache: &'a mut C,
    pub offset: usize,
}

impl StateBatch {
    /// The size of the smallest cache that has all its slots.
    pub(crate) fn slots_needed(&self) -> usize {
        self.slots_needed
    }

    pub fn clear(&mut self) {
        self.spans.clear();
        self.stores.clear();
        self.named.clear();
        self.slots_needed = 0;
        self.revision = Revision::next();
    }

    /// Starts the next `rows` rows from the state in the slot `from`. Each of `stores` has one of these rows, counted
    /// from the first, and the slot that takes the state after it.
    ///
    /// # Panics
    /// Spans run side by side, so a slot that is stored to must be stored to once, and be read by no other span.
    pub fn push(&mut self, rows: usize, from: Option<u32>, stores: impl IntoIterator<Item = (usize, u32)>) {
        assert!(rows > 0, "a span needs rows");
        assert!(from.is_none_or(|slot| self.named.get(&slot) != Some(&true)), "another span stores to {from:?}");
        let first = self.rows();
        self.stores.resize(first + rows, None);
        for (row, slot) in stores {
            assert!(self.named.insert(slot, true).is_none(), "state slot {slot} is stored to while it is in use");
            assert!(self.stores[first + row].replace(slot).is_none(), "row {row} stores its state twice");
            self.slots_needed = self.slots_needed.max(slot as usize + 1);
        }
        if let Some(slot) = from {
            self.named.entry(slot).or_insert(false);
            self.slots_needed = self.slots_needed.max(slot as usize + 1);
        }
        self.spans.push(StateSpan { rows: first..first + rows, from });
        self.revision = Revision::next();
    }

    pub(crate) fn revision(&self) -> Revision {
        self.revision
    }

    pub fn rows(&self) -> usize {
        self.stores.len()
    }

    pub fn spans(&self) -> &[StateSpan] {
        &self.spans
    }

    /// For each row, the slot that takes the state after it.
    pub fn stores(&self) -> &[Option<u32>] {
        &self.stores
    }
}

impl<C> States<'_, C> {
    /// Panics unless there are these `rows`, and a cache of this `shape` has their states of `len` values.
    pub(crate) fn check(&self, rows: usize, shape: StateCacheShape, len: usize) {
        assert_eq!(self.batch.rows(), rows, "the state batch has other rows");
        assert!(self.batch.slots_needed <= shape.slots, "the batch names a state slot that the cache lacks");
        assert!(self.offset + len <= shape.slot_len, "a state lies outside its slot");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_share_only_slots_that_none_stores_to() {
        let is_taken = |spans: &[(Option<u32>, &[u32])]| {
            let push = || {
                let mut batch = StateBatch::default();
                spans.iter().for_each(|&(from, stores)| batch.push(2, from, stores.iter().copied().enumerate()));
            };
            std::panic::catch_unwind(push).is_ok()
        };
        assert!(is_taken(&[(Some(0), &[0]), (Some(1), &[2, 3]), (Some(1), &[]), (None, &[4])]));
        assert!(!is_taken(&[(Some(0), &[0]), (Some(0), &[1])]));
        assert!(!is_taken(&[(Some(0), &[1]), (Some(0), &[0])]));
        assert!(!is_taken(&[(None, &[1]), (None, &[1])]));
    }
}
