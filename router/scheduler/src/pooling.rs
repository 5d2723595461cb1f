//! Requests to classify or embed. An input is computed whole in one step and keeps nothing in the KV cache, so these
//! jobs need no admission and are never preempted.

use std::collections::VecDeque;
use std::mem::take;

use penstock_protocol::{Entry, PoolingInput, SequenceId};

use crate::kv_cache::KvCacheManager;
use crate::outcomes::Outcomes;
use crate::{Event, Owner, RequestId};

pub(crate) struct PoolingJob {
    pub(crate) id: RequestId,
    pub(crate) owner: Owner,
    inputs: Vec<PoolingInput>,
    /// The vectors of the first inputs.
    vectors: Vec<Vec<f32>>,
    /// The entries of the inputs after those, in the steps in flight.
    pub(crate) in_flight: VecDeque<SequenceId>,
}

impl PoolingJob {
    pub(crate) fn new(id: RequestId, owner: Owner, inputs: Vec<PoolingInput>) -> Self {
        assert!(!inputs.is_empty(), "it has nothing to pool");
        Self { id, owner, inputs, vectors: Vec::new(), in_flight: VecDeque::new() }
    }

    /// How many of its inputs are answered or in flight.
    pub(crate) fn scheduled(&self) -> usize {
        self.vectors.len() + self.in_flight.len()
    }

    /// The length of its next input, if one is left to schedule.
    pub(crate) fn next_tokens(&self) -> Option<usize> {
        self.inputs.get(self.scheduled()).map(|input| input.tokens.len())
    }

    /// The entry for its next input.
    pub(crate) fn schedule(&mut self, kv: &mut KvCacheManager) -> Entry {
        let entry = Entry::pooling(kv.new_id(), self.inputs[self.scheduled()].clone());
        self.in_flight.push_back(entry.sequence);
        entry
    }

    /// Takes its outcomes of a step, and returns the event that ends the request if there is one.
    pub(crate) fn absorb(&mut self, outcomes: &mut Outcomes) -> Option<Event> {
        while let Some(outcome) = self.in_flight.front().and_then(|&sequence| outcomes.take(sequence)) {
            self.in_flight.pop_front();
            match outcome {
                Ok(outcome) => self.vectors.push(outcome.pooled),
                Err(failure) => return Some(Event::Failed(failure.into())),
            }
        }
        (self.vectors.len() == self.inputs.len()).then(|| Event::Pooled(take(&mut self.vectors)))
    }
}
