//! A job's part in placing recurrent states.

use penstock_protocol::StateSlot;

use super::{Goal, Job};
use crate::kv_cache::KvCacheManager;
use crate::sequence::Sequence;
use crate::state_pool::beam_slots;

impl Job {
    /// Each slot, once for each reference that the job has to it.
    pub(crate) fn slots(&self) -> impl Iterator<Item = StateSlot> {
        self.sequences.iter().flat_map(Sequence::slots)
    }

    pub(crate) fn sequence_count(&self) -> usize {
        self.sequences.len()
    }

    /// The most slots that it and the jobs that it forks into can use in one step.
    pub(crate) fn peak_slots(&self) -> usize {
        match &self.goal {
            Goal::Choices(choices) => choices.len() + usize::from(choices.len() > 1),
            Goal::Beams(search) => beam_slots(search.width()),
        }
    }

    /// Its sequences that have an entry in `step`, in the order of those.
    pub(crate) fn sequences_in(&mut self, step: u64) -> impl Iterator<Item = &mut Sequence> {
        self.sequences.iter_mut().filter(move |sequence| sequence.last_step == step)
    }

    /// Lets resumed beams start from the first one's state, once that has come to where they part.
    pub(crate) fn fork_state_if_due(&mut self, kv: &mut KvCacheManager) {
        if let [first, others @ ..] = &mut self.sequences[..]
            && self.fork_at.take_if(|&mut position| position == first.computed).is_some()
        {
            others.iter_mut().for_each(|beam| beam.share_state(first, kv));
        }
    }
}
