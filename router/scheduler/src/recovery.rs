//! How the scheduler goes on with new shards. To it, their death is a preemption of everything.

use std::collections::HashSet;

use crate::job::Job;
use crate::sequence::Books;
use crate::{RequestId, Scheduler};

/// More than one, since a fault may lie in decoding alone, and a resumed request's first answer comes of a prefill.
pub(crate) const ANSWERS_THAT_CLEAR: u8 = 4;

impl Scheduler {
    /// Forgets the steps in flight and all that was cached. Every request goes on as if nothing had happened, but for
    /// the one that is returned: it has been found to kill the shards, and is cancelled.
    pub fn restart(&mut self) -> Option<RequestId> {
        let present = distinct(self.running.iter());
        self.set_aside(|_, _| true);
        self.books.pool.clear();
        self.books.changes.clear();
        self.absorbed = self.planned;
        self.suspects.accuse(&present).inspect(|&culprit| self.cancel(culprit, None))
    }

    /// Whether it was running at a death, and has not come far since.
    pub fn suspects(&self, id: RequestId) -> bool {
        self.suspects.has(id)
    }

    /// If a suspect is to be tried, puts it first and stops all others.
    pub(crate) fn isolate_suspect(&mut self) -> Option<RequestId> {
        if self.suspects.is_empty() {
            return None;
        }
        let unfinished: HashSet<RequestId> = self.running.iter().chain(&self.waiting).map(|job| job.id).collect();
        let suspect = self.suspects.on_trial(|id| unfinished.contains(&id))?;
        self.set_aside(|job, _| job.id != suspect);
        self.waiting.make_contiguous().sort_by_key(|job| (job.id != suspect, job.id));
        Some(suspect)
    }

    /// Before `step` is absorbed.
    pub(crate) fn note_answers(&mut self, step: u64) {
        if !self.suspects.is_empty() {
            let answered = distinct(self.running.iter().filter(|job| job.is_answered_by(step)));
            answered.into_iter().for_each(|id| self.suspects.note_answer(id));
        }
    }

    /// Sends running jobs back to the head of the queue.
    pub(crate) fn set_aside(&mut self, is_chosen: impl Fn(&Job, &Books) -> bool) {
        let chosen: Vec<Job> = self.running.extract_if(.., |job| is_chosen(job, &self.books)).collect();
        for mut job in chosen.into_iter().rev() {
            job.retract_token();
            job.release(&mut self.books);
            self.waiting.push_front(job);
        }
    }
}

fn distinct<'a>(jobs: impl Iterator<Item = &'a Job>) -> Vec<RequestId> {
    let mut ids: Vec<RequestId> = jobs.map(|job| job.id).collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}
