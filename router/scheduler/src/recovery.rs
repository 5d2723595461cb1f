//! How the scheduler goes on with new shards or another KV cache. It treats either as a preemption of everything.

use std::collections::HashSet;

use crate::encoder_cache::EncoderCache;
use crate::job::Job;
use crate::kv_cache::KvCacheManager;
use crate::shares::Shares;
use crate::{RequestId, Scheduler};

impl Scheduler {
    /// Forgets the steps in flight and the whole KV cache. Every request goes on as if nothing had happened, except the
    /// one that is returned: it has been found to crash the shards, and is cancelled.
    pub fn restart(&mut self) -> Option<RequestId> {
        let pooling = self.pooling.iter().filter(|job| !job.in_flight.is_empty()).map(|job| job.id);
        let running = distinct(self.running.iter().map(|job| job.id).chain(pooling));
        self.requeue(|_, _| true);
        self.pooling.iter_mut().for_each(|job| job.in_flight.clear());
        self.shares = Shares::default();
        self.kv.pool.clear();
        self.kv.states.clear();
        self.kv.images.iter_mut().for_each(EncoderCache::clear);
        self.kv.changes.clear();
        self.absorbed = self.planned;
        self.speculator.lose_steps();
        self.poison.note_crash(&running).inspect(|&id| self.cancel(id, None))
    }

    /// How many blocks have been used since the KV cache was last empty, and how many there are.
    pub fn cache_blocks(&self) -> (usize, usize) {
        (self.kv.pool.touched_blocks(), self.limits.blocks)
    }

    /// Changes the number of `blocks`, to no fewer than it was made with. No step may be in flight. If more have been
    /// used, or if it `empties` the KV cache anyway, it preempts everything and returns true.
    pub fn resize_cache(&mut self, blocks: usize, empties: bool) -> bool {
        let empties = empties || self.kv.pool.touched_blocks() > blocks;
        if empties {
            self.preemptions += self.running.len() as u64;
            self.requeue(|_, _| true);
            self.kv.pool.clear();
            self.kv.states.clear();
        }
        (self.limits.blocks, self.kv.pool.capacity) = (blocks, blocks);
        empties
    }

    /// Whether the request was running at a crash, and has made little progress since.
    pub fn suspects(&self, id: RequestId) -> bool {
        self.poison.suspects(id)
    }

    /// If a request must run alone, stops all others and returns it.
    pub(crate) fn isolate(&mut self) -> Option<RequestId> {
        if !self.poison.suspects_any() {
            return None;
        }
        let generating = self.running.iter().chain(&self.waiting).map(|job| job.id);
        let unfinished: HashSet<RequestId> = generating.chain(self.pooling.iter().map(|job| job.id)).collect();
        let isolated = self.poison.isolated(|id| unfinished.contains(&id))?;
        self.requeue(|job, _| job.id != isolated);
        Some(isolated)
    }

    /// Credits the requests that `step` brings a token. Call it before the step is absorbed.
    pub(crate) fn note_answers(&mut self, step: u64) {
        if self.poison.suspects_any() {
            let answered = distinct(self.running.iter().filter(|job| job.is_answered_by(step)).map(|job| job.id));
            answered.into_iter().for_each(|id| self.poison.note_answer(id));
        }
    }

    /// Sends running jobs back to the head of the queue.
    pub(crate) fn requeue(&mut self, is_chosen: impl Fn(&Job, &KvCacheManager) -> bool) {
        let chosen: Vec<Job> = self.running.extract_if(.., |job| is_chosen(job, &self.kv)).collect();
        for mut job in chosen.into_iter().rev() {
            job.drop_placeholder();
            job.release(&mut self.kv);
            self.waiting.push_front(job);
        }
    }
}

/// The ids in order, each once.
fn distinct(ids: impl Iterator<Item = RequestId>) -> Vec<RequestId> {
    let mut ids: Vec<RequestId> = ids.collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}
