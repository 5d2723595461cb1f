//! Fills the steps of a model that has only an encoder. Requests take turns, a passage at a time, so that a long list
//! does not keep a short one waiting.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use penstock_protocol::{PoolingInput, StepFailure, Vectors};

use crate::suspects::Suspects;
use crate::{Load, RequestId};

/// A vector for each of a request's passages, or why one of them has none.
pub type Encoded = Result<Vec<Vec<f32>>, StepFailure>;

pub struct Packer {
    step_tokens: usize,
    jobs: HashMap<RequestId, Job>,
    /// The requests that have passages left to send.
    turns: VecDeque<RequestId>,
    /// Whose each passage of the step in flight is.
    in_flight: Vec<RequestId>,
    suspects: Suspects,
}

struct Job {
    passages: Vec<PoolingInput>,
    sent: usize,
    vectors: Vec<Vec<f32>>,
}

impl Packer {
    /// A passage cannot be split, so a step's first may overrun `step_tokens`.
    pub fn new(step_tokens: usize) -> Self {
        let (jobs, turns, in_flight) = Default::default();
        Self { step_tokens, jobs, turns, in_flight, suspects: Suspects::cleared_by(1) }
    }

    pub fn submit(&mut self, id: RequestId, passages: Vec<PoolingInput>) {
        assert!(!passages.is_empty(), "it has nothing to encode");
        self.jobs.insert(id, Job { passages, sent: 0, vectors: Vec::new() });
        self.turns.push_back(id);
    }

    pub fn cancel(&mut self, id: RequestId) {
        if self.jobs.remove(&id).is_some() {
            self.turns.retain(|&other| other != id);
        }
    }

    /// The next step, which is empty if there is nothing to do. The last one must have been absorbed.
    pub fn plan(&mut self) -> Vec<&PoolingInput> {
        assert!(self.in_flight.is_empty(), "a step is in flight already");
        let suspect = self.suspects.on_trial(|id| self.jobs.contains_key(&id));
        let (mut chosen, mut tokens) = (Vec::new(), 0);
        while let Some(turn) = self.turns.iter().position(|&id| suspect.is_none_or(|suspect| id == suspect)) {
            let id = self.turns[turn];
            let job = self.jobs.get_mut(&id).expect("a turn is a job's");
            tokens += job.passages[job.sent].tokens.len();
            if tokens > self.step_tokens && !chosen.is_empty() {
                break;
            }
            chosen.push((id, job.sent));
            job.sent += 1;
            self.turns.remove(turn);
            self.turns.extend((job.sent < job.passages.len()).then_some(id));
        }
        self.in_flight.extend(chosen.iter().map(|&(id, _)| id));
        chosen.into_iter().map(|(id, index)| &self.jobs[&id].passages[index]).collect()
    }

    /// Takes in the step's result, and returns the requests that have ended.
    pub fn absorb(&mut self, vectors: Vectors) -> Vec<(RequestId, Encoded)> {
        assert_eq!(vectors.len(), self.in_flight.len(), "the output belongs to another step");
        let mut ended = Vec::new();
        for (id, vector) in take(&mut self.in_flight).into_iter().zip(vectors) {
            self.suspects.note_answer(id);
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            match vector.map(|vector| job.vectors.push(vector)) {
                Ok(()) if job.vectors.len() < job.passages.len() => continue,
                result => ended.push((id, result.map(|()| take(&mut job.vectors)))),
            }
            self.cancel(id);
        }
        ended
    }

    /// As [`Scheduler::restart`](crate::Scheduler::restart).
    pub fn restart(&mut self) -> Option<RequestId> {
        let mut present = take(&mut self.in_flight);
        present.sort_unstable();
        present.dedup();
        for id in present.iter().rev() {
            let Some(job) = self.jobs.get_mut(id) else { continue };
            if job.sent == job.passages.len() {
                self.turns.push_front(*id);
            }
            job.sent = job.vectors.len();
        }
        self.suspects.accuse(&present).inspect(|&culprit| self.cancel(culprit))
    }

    /// As [`Scheduler::suspects`](crate::Scheduler::suspects).
    pub fn suspects(&self, id: RequestId) -> bool {
        self.suspects.has(id)
    }

    pub fn load(&self) -> Load {
        let waiting = self.turns.iter().filter(|id| self.jobs[id].sent == 0).count();
        Load { waiting, running: self.jobs.len() - waiting, ..Load::default() }
    }
}
