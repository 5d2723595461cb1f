//! The recurrent states of a draft model. It keeps one for each token of a draft, so that it can go on from the last
//! that is accepted.

use penstock_protocol::{StateSlot, StateSpan};

/// One sequence's states.
#[derive(Default)]
pub(super) struct DraftStates {
    /// The first slot takes the state after up to `settled` tokens, and each further one that after one more.
    slots: Vec<StateSlot>,
    settled: usize,
}

impl DraftStates {
    /// Takes its part of the `free` slots, which so many `askers` share, to draft up to `most` tokens after `settled`
    /// ones. Returns how many tokens they allow.
    pub(super) fn reserve(&mut self, free: &mut Vec<StateSlot>, askers: usize, settled: usize, most: usize) -> usize {
        self.settled = settled;
        let taken = most.saturating_sub(self.slots.len()).min(free.len().div_ceil(askers));
        self.slots.extend(free.drain(free.len() - taken..).rev());
        self.slots.len().min(most)
    }

    /// Keeps only the state after `read` tokens, and returns that number. It is zero if the state was not kept.
    pub(super) fn rewind(&mut self, free: &mut Vec<StateSlot>, read: usize) -> usize {
        let kept = read.checked_sub(self.settled).filter(|&index| index < self.slots.len());
        let slot = kept.map(|index| self.slots.remove(index));
        free.extend(self.slots.drain(..).rev());
        self.slots.extend(slot);
        self.settled = kept.map_or(0, |_| read);
        self.settled
    }

    pub(super) fn release(self, free: &mut Vec<StateSlot>) {
        free.extend(self.slots);
    }

    /// Fills in the `span` of the tokens from `position` to `end`. Without slots it stays empty.
    pub(super) fn place(&self, position: usize, end: usize, span: &mut StateSpan) {
        let after = |len: usize| self.slots.get(len.saturating_sub(self.settled)).copied();
        span.from = after(position).filter(|_| position > 0);
        span.stores.clear();
        span.stores.extend(after(end).map(|slot| (end - position - 1, slot)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_goes_on_from_the_state_of_its_last_accepted_token() {
        let (mut free, mut states) = (vec![2, 1, 0], DraftStates::default());
        let place = |states: &DraftStates, position, end| {
            let mut span = StateSpan::default();
            states.place(position, end, &mut span);
            (span.from, span.stores[0])
        };
        assert_eq!(states.reserve(&mut free, 1, 10, 7), 3);
        let spans = [(0, 9), (9, 10), (10, 11), (11, 12)].map(|(position, end)| place(&states, position, end));
        assert_eq!(spans, [(None, (8, 0)), (Some(0), (0, 0)), (Some(0), (0, 1)), (Some(1), (0, 2))]);
        assert_eq!((states.rewind(&mut free, 11), free.len()), (11, 2));
        assert_eq!((states.reserve(&mut free, 1, 12, 1), place(&states, 11, 12)), (1, (Some(1), (0, 1))));
        assert_eq!((states.rewind(&mut free, 11), free.len()), (0, 3));
    }

    #[test]
    fn the_first_drafts_of_a_step_leave_slots_for_the_last() {
        let mut free = Vec::from_iter(0..10);
        assert_eq!([4, 3, 2, 1].map(|askers| DraftStates::default().reserve(&mut free, askers, 5, 7)), [3, 3, 2, 2]);
    }
}
