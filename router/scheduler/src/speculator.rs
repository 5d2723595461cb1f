//! Speculative decoding: a small step's spare rows verify proposals for each sequence's next tokens.
//!
//! Drafts are added last, to a step that is whole without them, and take only free blocks. A draft's tokens join the
//! sequence only once they are accepted, so a rejected token never enters the prefix cache.

use penstock_protocol::Step;

use crate::job::Job;
use crate::kv_cache::KvCacheManager;
use crate::speculation::{AcceptanceStats, COMPUTE_BOUND_ROWS, Proposal, Speculation, size_drafts};

/// A draft needs the newest token, so no step is planned ahead while a draft has this chance of being accepted.
const WORTH_WAITING: f32 = 0.4;

#[derive(Default)]
pub(crate) struct Speculator {
    settings: Speculation,
    pub(crate) stats: AcceptanceStats,
    /// A step's proposals, and the index of each one's job. Both are empty between steps, and kept for their memory.
    proposals: Vec<Proposal>,
    jobs: Vec<usize>,
}

impl Speculator {
    pub(crate) fn new(settings: Speculation) -> Self {
        assert!(settings.tokens <= Speculation::MOST_TOKENS, "no draft can be that long");
        Self { settings, ..Self::default() }
    }

    /// Whether the next step should wait for the tokens in flight, so that it can have drafts.
    pub(crate) fn is_worth_waiting(&self, running: &mut [Job]) -> bool {
        let has_room = self.settings.tokens > 0 && running.len() < COMPUTE_BOUND_ROWS;
        has_room && running.iter_mut().any(|job| job.next_draft_chance(&self.settings) >= WORTH_WAITING)
    }

    /// No other step may be in flight.
    pub(crate) fn add_drafts(&mut self, running: &mut [Job], kv: &mut KvCacheManager, step: &mut Step) {
        let entries = step.entries.iter().map(|entry| entry.tokens.len());
        let rows: usize = entries.chain(step.sources.iter().map(|source| source.tokens.len())).sum();
        if self.settings.tokens == 0 || rows >= COMPUTE_BOUND_ROWS {
            return;
        }
        for (index, job) in running.iter_mut().enumerate() {
            if let Some(proposal) = job.propose(&self.settings, &self.stats, kv, step) {
                self.jobs.push(index);
                self.proposals.push(proposal);
            }
        }
        let longest = step.entries.iter().map(|entry| entry.position).max().unwrap_or(0);
        size_drafts(&self.settings.at_length(longest), &mut self.stats, rows, &mut self.proposals);
        for (index, proposal) in self.jobs.drain(..).zip(self.proposals.drain(..)) {
            running[index].add_draft(&proposal, kv, step);
        }
    }
}
