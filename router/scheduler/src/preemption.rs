//! Which running jobs give way, when one must grow or a waiting one deserves their room.
//!
//! Room is sequences, places in the batch, state slots and KV cache blocks. It is taken from the key that holds the most
//! for its weight, there from the call that holds the most, and there from the newest job. So a call's first job goes
//! only after the later jobs of all its key's calls, and the oldest job of all goes last, which keeps the batch moving.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use penstock_protocol::Block;

use crate::job::Job;
use crate::kv_cache::KvCacheManager;
use crate::shares::Shares;
use crate::{Limits, RequestId};

/// A running job, and what its owner keeps if it and all that are before it in the order are preempted.
#[derive(Clone, Copy)]
pub(crate) struct Victim {
    pub(crate) index: usize,
    size: u64,
    kept_by_call: u64,
    kept_by_key: u64,
}

/// The running jobs, in the order in which they give way.
pub(crate) fn victims(running: &[Job], limits: &Limits) -> Vec<Victim> {
    fn add<K: std::hash::Hash + Eq>(sums: &mut HashMap<K, u64>, to: K, size: u64) -> u64 {
        let sum = sums.entry(to).or_default();
        std::mem::replace(sum, *sum + size)
    }
    let (mut calls, mut keys) = (HashMap::with_capacity(running.len()), HashMap::new());
    let victim = |(index, job): (usize, &Job)| {
        let size = job.size(limits);
        Victim { index, size, kept_by_call: add(&mut calls, (job.owner.key, job.owner.call), size), kept_by_key: 0 }
    };
    let mut victims: Vec<Victim> = running.iter().enumerate().filter(|(_, job)| job.is_running()).map(victim).collect();
    victims.sort_by_key(|victim| victim.kept_by_call);
    for victim in &mut victims {
        victim.kept_by_key = add(&mut keys, running[victim.index].owner.key, victim.size);
    }
    let by_weight = |victim: &Victim| victim.kept_by_key.div_ceil(running[victim.index].owner.weight.get().into());
    victims.sort_by_cached_key(|victim| Reverse((by_weight(victim), victim.index)));
    victims
}

impl Victim {
    /// Whether its `job` must make room for a `claimant` of this `size`.
    ///
    /// It must if the claimant outranks what its owner would keep, and then it cannot take the room back. Where room cannot
    /// be divided so, as one place or a wide search cannot, it is shared over time: a job that has had its time slice gives
    /// way to a key that holds nothing. Within a key only a call of several sequences does, and only to a far smaller one,
    /// since plain requests that took turns would all end later.
    pub(crate) fn yields_to(&self, job: &Job, claimant: &Job, size: u64, shares: &Shares) -> bool {
        let Some([own, rival]) = shares.rivals([claimant.owner, job.owner]) else { return false };
        let (kept, is_due) = match claimant.owner.key == job.owner.key {
            true => (self.kept_by_call, (job.width() > 1 || rival.held > self.size) && 2 * size <= rival.held),
            false => (self.kept_by_key, own.virtual_time <= rival.virtual_time),
        };
        match job.has_had_time_slice() {
            true => own.outranks(size, rival, kept) || own.held == 0 && is_due,
            // A small difference is left to even out as jobs end, which wastes no work.
            false => own.outranks(size, rival, if own.held == 0 { kept } else { kept / 2 }),
        }
    }
}

/// What must be freed before a job can start.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Shortage {
    pub(crate) requests: usize,
    pub(crate) sequences: usize,
    /// State slots, counting those that forks will need.
    pub(crate) peak_slots: usize,
    /// State slots for the next step.
    pub(crate) slots: usize,
    pub(crate) blocks: usize,
}

impl Shortage {
    pub(crate) fn is_none(&self) -> bool {
        *self == Self::default()
    }

    /// The first of the `willing` jobs that together make it good, or none if all of them would not. `jobs_of` counts each
    /// request's running jobs. Freeing one of the claimant's own cache `hits` gains it nothing.
    pub(crate) fn cover(
        mut self,
        mut willing: Vec<usize>,
        running: &[Job],
        jobs_of: &HashMap<RequestId, usize>,
        hits: impl Iterator<Item = Block>,
        kv: &KvCacheManager,
    ) -> Option<Vec<usize>> {
        let mut least = 0;
        if self.requests > 0 {
            // A request leaves the batch only with its last choice.
            let mut taken: HashMap<RequestId, usize> = HashMap::new();
            let id = willing.iter().map(|&index| running[index].id).find(|id| {
                let taken = taken.entry(*id).or_default();
                *taken += 1;
                *taken == jobs_of[id]
            })?;
            willing.sort_by_key(|&index| running[index].id != id);
            (self.requests, least) = (0, jobs_of[&id]);
        }
        let hits: HashSet<Block> = if self.blocks > 0 && !willing.is_empty() { hits.collect() } else { HashSet::new() };
        let mut released: HashMap<Block, usize> = HashMap::new();
        for (count, job) in (1..).zip(willing.iter().map(|&index| &running[index])) {
            self.sequences = self.sequences.saturating_sub(job.width());
            self.peak_slots = self.peak_slots.saturating_sub(job.peak_slots());
            self.slots = self.slots.saturating_sub(job.sequence_count());
            for block in job.blocks().filter(|block| !hits.contains(block)) {
                if self.blocks == 0 {
                    break;
                }
                let references = released.entry(block).or_default();
                *references += 1;
                self.blocks -= usize::from(*references == kv.pool.ref_count(block));
            }
            if count >= least && self.is_none() {
                willing.truncate(count);
                return Some(willing);
            }
        }
        None
    }
}
