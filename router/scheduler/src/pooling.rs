//! Requests to classify or embed. An input is computed whole in one step and keeps nothing in the KV cache, so these
//! jobs need no admission and are never preempted.

use std::collections::VecDeque;
use std::mem::take;

use penstock_protocol::{Entry, PoolingInput, SequenceId, Step};

use crate::kv_cache::KvCacheManager;
use crate::outcomes::Outcomes;
use crate::{Event, RequestId};

pub(crate) struct PoolingJob {
    pub(crate) id: RequestId,
    inputs: Vec<PoolingInput>,
    /// The vectors of the first inputs.
    vectors: Vec<Vec<f32>>,
    /// The entries of the inputs after those, in the steps in flight.
    pub(crate) in_flight: VecDeque<SequenceId>,
}

impl PoolingJob {
    pub(crate) fn new(id: RequestId, inputs: Vec<PoolingInput>) -> Self {
        assert!(!inputs.is_empty(), "it has nothing to pool");
        Self { id, inputs, vectors: Vec::new(), in_flight: VecDeque::new() }
    }

    /// How many of its inputs are answered or in flight.
    pub(crate) fn scheduled(&self) -> usize {
        self.vectors.len() + self.in_flight.len()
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

/// Fills the `budget` round robin, one input at a time, so that a long list does not keep a short one waiting. If a
/// request is `isolated`, only that one is scheduled.
pub(crate) fn schedule(
    jobs: &mut VecDeque<PoolingJob>,
    isolated: Option<RequestId>,
    kv: &mut KvCacheManager,
    budget: &mut usize,
    step: &mut Step,
) {
    let mut skipped = 0;
    while skipped < jobs.len() {
        let job = &mut jobs[0];
        match job.inputs.get(job.scheduled()).filter(|_| isolated.is_none_or(|id| id == job.id)) {
            None => skipped += 1,
            // An input cannot be split, so a step's first may overrun the budget.
            Some(input) if input.tokens.len() > *budget && !step.is_empty() => return,
            Some(input) => {
                let sequence = kv.new_id();
                *budget = budget.saturating_sub(input.tokens.len());
                step.entries.push(Entry::pooling(sequence, input.clone()));
                job.in_flight.push_back(sequence);
                skipped = 0;
            }
        }
        jobs.rotate_left(1);
    }
}
