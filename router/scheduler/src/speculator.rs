//! Speculative decoding: a small step's spare rows verify proposals for each sequence's next tokens.
//!
//! Drafts are added last, to a step that is whole without them, and take only free blocks. A draft's tokens join the
//! sequence only once they are accepted, so a rejected token never enters the prefix cache.

use std::collections::VecDeque;
use std::time::Duration;

use penstock_protocol::Step;

use crate::job::Job;
use crate::kv_cache::KvCacheManager;
use crate::speculation::{
    AcceptanceStats, COMPUTE_BOUND_ROWS, CostModel, Proposal, Proposer, Speculation, StepShape, size_drafts,
};

/// A draft needs the newest token, so no step is planned ahead while a draft has this chance of being accepted.
const WORTH_WAITING: f32 = 0.4;

#[derive(Default)]
pub(crate) struct Speculator {
    costs: CostModel,
    /// The shapes of the steps in flight, oldest first. Only a small step that decodes and drafts has one.
    in_flight: VecDeque<Option<StepShape>>,
    pub(crate) stats: AcceptanceStats,
    /// A step's proposals, and the index of each one's job. Both are empty between steps, and kept for their memory.
    proposals: Vec<Proposal>,
    jobs: Vec<usize>,
}

impl Speculator {
    pub(crate) fn new(settings: Speculation) -> Self {
        assert!(settings.tokens <= Speculation::MOST_TOKENS, "no draft can be that long");
        Self { costs: CostModel::new(settings), ..Self::default() }
    }

    /// Whether the next step should wait for the tokens in flight, so that it can have drafts.
    pub(crate) fn is_worth_waiting(&self, running: &mut [Job]) -> bool {
        let settings = &self.costs.settings;
        let has_room = settings.tokens > 0 && running.len() < COMPUTE_BOUND_ROWS;
        has_room && running.iter_mut().any(|job| job.next_draft_chance(settings) >= WORTH_WAITING)
    }

    /// Takes every step that is planned. One that `is_ahead` of a step in flight gets no drafts.
    pub(crate) fn add_drafts(&mut self, running: &mut [Job], kv: &mut KvCacheManager, step: &mut Step, is_ahead: bool) {
        let (settings, entries) = (self.costs.settings, step.entries.iter().map(|entry| entry.tokens.len()));
        let rows: usize = entries.chain(step.sources.iter().map(|source| source.tokens.len())).sum();
        if settings.tokens == 0 || rows >= COMPUTE_BOUND_ROWS || !step.encodes.is_empty() {
            return self.in_flight.push_back(None);
        }
        let length = step.entries.iter().map(|entry| entry.position).max().unwrap_or(0);
        let mut shape = StepShape { sequences: rows, length, ..StepShape::default() };
        let mut only_decodes = rows == step.entries.len();
        if !is_ahead && !self.costs.needs_plain_step() {
            for (index, job) in running.iter_mut().enumerate() {
                if let Some(proposal) = job.propose(&settings, &self.stats, kv, step) {
                    self.jobs.push(index);
                    self.proposals.push(proposal);
                }
            }
            size_drafts(&settings.at_length(length), &mut self.stats, rows, &mut self.proposals);
        }
        for (index, proposal) in self.jobs.drain(..).zip(self.proposals.drain(..)) {
            let count = running[index].add_draft(&proposal, kv, step);
            shape.drafted += count;
            if count > 0 && proposal.proposer == Proposer::Model {
                (shape.rounds, shape.model_sequences) = (shape.rounds.max(count), shape.model_sequences + 1);
                only_decodes &= !proposal.has_backlog();
            }
        }
        self.in_flight.push_back(only_decodes.then_some(shape));
    }

    /// Notes that the oldest step in flight has ended, with so many `drafted` tokens.
    pub(crate) fn end_step(&mut self, drafted: usize, took: Duration) {
        // The draft model may have given less than it was asked for.
        let shape = self.in_flight.pop_front().flatten().filter(|shape| shape.drafted == drafted);
        self.costs.observe(shape, took.as_secs_f32());
    }

    /// Notes that the steps in flight will never end.
    pub(crate) fn lose_steps(&mut self) {
        self.in_flight.clear();
    }
}
