//! Gives a step's entries their slots for recurrent state.
//!
//! That waits until the step's sequences are settled. So it is known which slots several of them read, snapshots take
//! only the slots that no request needs, and no entry can start from a snapshot that its own step stores.

use std::cmp::Reverse;

use penstock_protocol::Step;

use crate::job::Job;
use crate::kv_cache::KvCacheManager;
use crate::recurrent_state::Candidate;

/// The step's entries are those of the `running` jobs, in their order.
pub(crate) fn place(running: &mut [Job], kv: &mut KvCacheManager, step: &mut Step) {
    if !kv.states.is_used() {
        return;
    }
    kv.states.begin_step();
    let mut candidates = Vec::new();
    // Prompts go first. A decode token could take the last blank slot for a snapshot, and a prompt would then have to
    // evict one that is worth more.
    for is_prefill in [true, false] {
        let sequences = running.iter_mut().flat_map(|job| job.sequences_in(step.number));
        for (sequence, (index, entry)) in sequences.zip(step.entries.iter_mut().enumerate()) {
            if is_prefill == (entry.tokens.len() > 1) {
                sequence.place_state(kv, (index, entry), &mut candidates);
            }
        }
    }
    running.iter_mut().for_each(|job| job.fork_state_if_due(kv));
    candidates.sort_by_key(|candidate| Reverse(candidate.worth));
    for Candidate { entry, row, hash, worth } in candidates {
        if !kv.states.renew(hash, worth)
            && let Some(slot) = kv.states.allocate_snapshot(worth)
        {
            kv.states.keep(slot, hash, worth);
            kv.states.pin(slot);
            let stores = &mut step.entries[entry].state.stores;
            stores.insert(stores.partition_point(|&(other, _)| other < row), (row, slot));
        }
    }
}
