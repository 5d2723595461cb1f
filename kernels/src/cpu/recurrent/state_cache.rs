//! The slots of recurrent state. Each operation lays out its own part of a slot.

use crate::cpu::memory::{Region, Shared};
use crate::cpu::simd::MAX_LANES;
use crate::{Result, StateBatch, StateCacheShape, States};

pub struct StateCache {
    values: Region<f32>,
    shape: StateCacheShape,
    /// The slots from this one on have never been named by a batch.
    used: usize,
    /// How many values, from the first on, need no [`StateCache::prefault`].
    faulted: usize,
}

impl StateCache {
    pub(crate) fn new(shape: StateCacheShape) -> Result<Self> {
        Ok(Self { values: Region::new(shape.slots.saturating_mul(Self::stride(shape)))?, shape, used: 0, faulted: 0 })
    }

    /// Touches a little of the slots that are next in line, and returns whether there was any left.
    pub(crate) fn prefault(&mut self) -> bool {
        // A request takes a slot for itself, and leaves about three snapshots.
        const SLOTS_AHEAD: usize = 4;
        const PAGE: usize = 4096 / size_of::<f32>();
        const PAGES_A_TURN: usize = 512;
        let stride = Self::stride(self.shape);
        let start = self.faulted.max(self.used * stride);
        let end = self.values.len().min((self.used + SLOTS_AHEAD) * stride).min(start + PAGES_A_TURN * PAGE);
        self.values[start..end].iter_mut().step_by(PAGE).for_each(|value| *value = 0.0);
        self.faulted = end;
        start < end
    }

    /// Each slot starts on a cache line.
    fn stride(shape: StateCacheShape) -> usize {
        shape.slot_len.next_multiple_of(MAX_LANES)
    }
}

/// One operation's states, which the tasks of a job use at once.
pub(super) struct SharedStates<'a> {
    pub(super) batch: &'a StateBatch,
    values: Shared<'a, f32>,
    stride: usize,
    offset: usize,
}

impl<'a> SharedStates<'a> {
    /// For an operation on these `rows`, whose state has `len` values.
    pub(super) fn new(states: States<'a, StateCache>, rows: usize, len: usize) -> Self {
        states.check(rows, states.cache.shape, len);
        let States { batch, cache, offset } = states;
        cache.used = cache.used.max(batch.slots_needed());
        Self { batch, stride: StateCache::stride(cache.shape), values: Shared::new(&mut cache.values), offset }
    }

    /// Points to `len` values of a slot's state. Several spans may read one slot, so it gives no reference.
    #[inline(always)]
    pub(super) fn part(&self, slot: u32, start: usize, len: usize) -> *mut f32 {
        self.values.pointer(slot as usize * self.stride + self.offset + start, len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefaulting_keeps_a_few_slots_ahead_and_leaves_those_in_use_alone() {
        let slot_len = 3 << 18;
        let (mut cache, mut batch) =
            (StateCache::new(StateCacheShape { slots: 7, slot_len }).unwrap(), StateBatch::default());
        cache.values.fill(1.0);
        for (slot, ahead) in [(1, 6), (4, 7)] {
            batch.clear();
            batch.push(1, None, [(0, slot)]);
            SharedStates::new(States { batch: &batch, cache: &mut cache, offset: 0 }, 1, slot_len);
            while cache.prefault() {}
            assert_eq!(cache.faulted, ahead * slot_len);
        }
        assert_eq!(cache.values.iter().position(|&value| value == 0.0), Some(2 * slot_len));
    }
}
