//! The pool of refcounted slots for recurrent state, which is also the prefix cache of such states.
//!
//! A state cannot be rewound, so a sequence can resume only where one was kept. A *snapshot* is a slot that can be found
//! by the hash of the whole blocks of tokens that led to it. It stays until its slot is needed for something worth more.

use std::collections::{BTreeSet, HashMap};

use penstock_protocol::StateSlot;

use crate::block_pool::BlockHash;

/// What each admission adds to the clock that snapshots age by.
const TICKS_PER_ADMISSION: usize = 24;

/// One slot in so many is kept from running sequences, so that a busy server still has a prefix cache.
const SLOTS_PER_RESERVED: usize = 3;
/// Storing a state to memory that was never touched costs as much as prefilling dozens of tokens. So the spaced
/// snapshots, which are seldom resumed from, get about this much of it.
const SPACED_BYTES: usize = 64 << 20;
/// So many spaced snapshots lie between a length and its double. A prompt may store that many however large they are.
pub(crate) const SPACED_PER_DOUBLING: usize = 4;

/// The most slots that a search needs in a step. Each beam stores to one, and up to half of them can be forked, each
/// from a slot that its children only read.
pub(crate) fn beam_slots(width: usize) -> usize {
    width + width / 2
}

/// How likely a snapshot is to be resumed from, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Worth {
    /// One of those that are spread over a sequence in case it is edited, after this many blocks.
    Spaced(usize),
    /// It is near the end of an output so far, where a chat goes on if its template keeps the reply.
    Output,
    /// It is near the end of a prompt, or where two prompts have been seen to part.
    Prompt,
}

#[derive(Clone, Copy)]
struct Snapshot {
    hash: BlockHash,
    worth: Worth,
    /// The snapshot that expires first is evicted first. None is evicted before its slot is needed.
    expiry: u64,
}

#[derive(Clone, Copy, Default)]
struct Record {
    ref_count: usize,
    snapshot: Option<Snapshot>,
}

impl Record {
    fn is_spaced(&self) -> bool {
        matches!(self.snapshot, Some(Snapshot { worth: Worth::Spaced(_), .. }))
    }
}

#[derive(Default)]
pub(crate) struct StatePool {
    /// It is zero for a model without recurrent layers.
    capacity: usize,
    /// With more snapshots than this, a new one takes the place of an old one.
    pub(crate) max_snapshots: usize,
    /// With more spaced snapshots than this, one of them is evicted rather than a slot touched for the first time.
    pub(crate) max_spaced: usize,
    /// The running sequences, each of which has or will need a slot of its own.
    pub(crate) sequences: usize,
    /// The slots handed out so far. The others have never been touched, so they cost no memory.
    records: Vec<Record>,
    /// The free slots that are not snapshots.
    blank: Vec<StateSlot>,
    /// The free slots that are snapshots, by their expiry.
    evictable: BTreeSet<(u64, StateSlot)>,
    index: HashMap<BlockHash, StateSlot>,
    /// How many slots have several references.
    shared: usize,
    /// The slots that the step being planned reads or stores, and that no sequence holds after it.
    pinned: Vec<StateSlot>,
    /// How many more slots that step may take for snapshots and drafts.
    optional: usize,
    clock: u64,
}

impl StatePool {
    pub(crate) fn new(capacity: usize, slot_bytes: usize) -> Self {
        let max_spaced = (SPACED_BYTES / slot_bytes.max(1)).max(SPACED_PER_DOUBLING);
        Self { capacity, max_snapshots: capacity, max_spaced, ..Self::default() }
    }

    pub(crate) fn clear(&mut self) {
        let Self { capacity, max_snapshots, max_spaced, .. } = *self;
        *self = Self { capacity, max_snapshots, max_spaced, ..Self::default() };
    }

    /// The slots that requests are admitted to.
    pub(crate) fn batch_slots(&self) -> usize {
        self.capacity - (self.capacity / SLOTS_PER_RESERVED).min(self.max_snapshots)
    }

    pub(crate) fn is_used(&self) -> bool {
        self.capacity > 0
    }

    /// Whether every running sequence, and so many `more`, could store its state in one step. No sequence can store
    /// to a shared slot, since the others read it.
    pub(crate) fn has_room(&self, more: usize) -> bool {
        self.missing(more) == 0
    }

    /// How many slots it lacks to have room for so many `more`.
    pub(crate) fn missing(&self, more: usize) -> usize {
        if self.is_used() { (self.sequences + self.shared + more).saturating_sub(self.capacity) } else { 0 }
    }

    pub(crate) fn slots_in_use(&self) -> usize {
        self.records.len() - self.blank.len() - self.evictable.len()
    }

    pub(crate) fn snapshots(&self) -> usize {
        self.index.len()
    }

    pub(crate) fn ref_count(&self, slot: StateSlot) -> usize {
        self.records[slot as usize].ref_count
    }

    pub(crate) fn find(&self, hash: BlockHash) -> Option<StateSlot> {
        self.index.get(&hash).copied()
    }

    pub(crate) fn note_admission(&mut self) {
        self.clock += TICKS_PER_ADMISSION as u64;
    }

    /// When a snapshot that is made or used now expires. A request leaves about three likely ones, so those last for a
    /// third as many requests as there are slots. A spaced one lasts the longer, the more tokens it would spare.
    fn expiry(&self, worth: Worth) -> u64 {
        let turnover = self.max_snapshots * TICKS_PER_ADMISSION;
        let lifetime = match worth {
            Worth::Prompt => turnover / 3,
            Worth::Output => turnover / 4,
            Worth::Spaced(blocks) => (turnover / 8).min(blocks.saturating_mul(TICKS_PER_ADMISSION) / 4),
        };
        self.clock + lifetime as u64
    }

    /// Call it once the step's sequences are settled, and before any slot is allocated for them.
    pub(crate) fn begin_step(&mut self) {
        self.optional = self.capacity - self.sequences - self.shared;
    }

    /// Takes over a reference to `slot`, so that nothing else is stored to it in the step being planned.
    pub(crate) fn pin(&mut self, slot: StateSlot) {
        self.pinned.push(slot);
    }

    pub(crate) fn end_step(&mut self) {
        while let Some(slot) = self.pinned.pop() {
            self.release(slot);
        }
    }

    /// The slot that a sequence stores its state to, in place of the one that it starts `from`. That is the same slot,
    /// unless others share it or it is a snapshot that there is room to keep (copy on write).
    pub(crate) fn successor(&mut self, from: Option<StateSlot>) -> StateSlot {
        let to = match from.map(|slot| (slot, self.records[slot as usize])) {
            Some((own, Record { ref_count: 1, snapshot: None })) => return own,
            Some((own, Record { ref_count: 1, snapshot: Some(snapshot) })) => {
                let Some(other) = self.allocate_optional(snapshot.expiry, true) else {
                    self.forget(own);
                    return own;
                };
                other
            }
            _ => {
                // A sequence may leave its own slot as a snapshot, so the limit on those must hold here too.
                let is_over_limit = self.blank.is_empty() && self.index.len() > self.max_snapshots;
                let slot = is_over_limit.then(|| self.evict(u64::MAX)).flatten().or_else(|| self.take_unused());
                slot.or_else(|| self.evict(u64::MAX)).expect("each sequence is sure of a slot")
            }
        };
        self.pinned.extend(from);
        to
    }

    /// A slot for a new snapshot, unless all hold something that is worth more.
    pub(crate) fn allocate_snapshot(&mut self, worth: Worth) -> Option<StateSlot> {
        if matches!(worth, Worth::Spaced(_)) && self.has_untouched() && self.has_spaced(self.max_spaced) {
            let left = self.optional.checked_sub(1)?;
            return self.evict_spaced(self.expiry(worth)).inspect(|_| self.optional = left);
        }
        self.allocate_optional(self.expiry(worth), true)
    }

    /// A slot for the state after a draft token. It evicts no likely snapshot that is still fresh.
    pub(crate) fn allocate_for_draft(&mut self) -> Option<StateSlot> {
        self.allocate_optional(self.expiry(Worth::Spaced(usize::MAX)), false)
    }

    fn allocate_optional(&mut self, expiry: u64, adds_snapshot: bool) -> Option<StateSlot> {
        let left = self.optional.checked_sub(1)?;
        let may_grow = !adds_snapshot || self.index.len() <= self.max_snapshots;
        let slot = may_grow.then(|| self.take_unused()).flatten().or_else(|| self.evict(expiry))?;
        self.optional = left;
        Some(slot)
    }

    fn take_unused(&mut self) -> Option<StateSlot> {
        if self.blank.is_empty() && self.has_untouched() {
            if self.has_spaced(self.max_spaced + 1)
                && let Some(slot) = self.evict_spaced(u64::MAX)
            {
                return Some(slot);
            }
            self.blank.push(self.records.len() as StateSlot);
            self.records.push(Record::default());
        }
        self.blank.pop().inspect(|&slot| self.records[slot as usize].ref_count = 1)
    }

    fn has_untouched(&self) -> bool {
        self.records.len() < self.capacity
    }

    /// Whether at least `count` of the snapshots are spaced ones.
    fn has_spaced(&self, count: usize) -> bool {
        self.index.len() >= count && self.records.iter().filter(|record| record.is_spaced()).count() >= count
    }

    /// As [`StatePool::evict`], among the spaced snapshots.
    fn evict_spaced(&mut self, expiry: u64) -> Option<StateSlot> {
        let mut due = self.evictable.range(..=(expiry, StateSlot::MAX)).map(|&(_, slot)| slot);
        due.find(|&slot| self.records[slot as usize].is_spaced()).map(|slot| self.take_snapshot(slot))
    }

    /// Takes the slot of the free snapshot that expires first, if that is no later than `expiry`.
    fn evict(&mut self, expiry: u64) -> Option<StateSlot> {
        let &(_, slot) = self.evictable.first().filter(|(first, _)| *first <= expiry)?;
        Some(self.take_snapshot(slot))
    }

    fn take_snapshot(&mut self, slot: StateSlot) -> StateSlot {
        self.retain(slot);
        self.forget(slot);
        slot
    }

    /// Adds a reference to a slot that is in use or a snapshot.
    pub(crate) fn retain(&mut self, slot: StateSlot) {
        let record = &mut self.records[slot as usize];
        if let Record { ref_count: 0, snapshot: Some(snapshot) } = record {
            self.evictable.remove(&(snapshot.expiry, slot));
        }
        record.ref_count += 1;
        self.shared += usize::from(record.ref_count == 2);
    }

    pub(crate) fn release(&mut self, slot: StateSlot) {
        let record = &mut self.records[slot as usize];
        record.ref_count -= 1;
        self.shared -= usize::from(record.ref_count == 1);
        match record {
            Record { ref_count: 0, snapshot: None } => self.blank.push(slot),
            Record { ref_count: 0, snapshot: Some(snapshot) } => _ = self.evictable.insert((snapshot.expiry, slot)),
            _ => {}
        }
    }

    /// Makes a snapshot of a slot that is in use, or renews the one that `hash` has already.
    pub(crate) fn keep(&mut self, slot: StateSlot, hash: BlockHash, worth: Worth) {
        if !self.renew(hash, worth) {
            self.index.insert(hash, slot);
            self.records[slot as usize].snapshot = Some(Snapshot { hash, worth, expiry: self.expiry(worth) });
        }
    }

    /// Makes the snapshot of `hash` last as long as a new one of this `worth`, and returns whether there is one.
    pub(crate) fn renew(&mut self, hash: BlockHash, worth: Worth) -> bool {
        let expiry = self.expiry(worth);
        self.revise(hash, |old| Some(Snapshot { hash, worth: worth.max(old.worth), expiry: expiry.max(old.expiry) }))
    }

    /// Makes the snapshot of `hash` last for a request that is likely to resume from it after so many `admissions`.
    pub(crate) fn hold(&mut self, hash: BlockHash, admissions: usize) {
        let expiry = self.expiry(Worth::Prompt) + ((admissions + 1) * TICKS_PER_ADMISSION) as u64;
        self.revise(hash, |old| Some(Snapshot { hash, worth: Worth::Prompt, expiry: expiry.max(old.expiry) }));
    }

    /// Notes that a request resumes from the snapshot of `hash`, which ends any [`StatePool::hold`].
    pub(crate) fn note_hit(&mut self, hash: BlockHash) {
        let expiry = self.expiry(Worth::Prompt);
        self.revise(hash, |_| Some(Snapshot { hash, worth: Worth::Prompt, expiry }));
    }

    /// Notes that the snapshot of `hash` is no longer near the end of its output, and has this other `worth` or none.
    pub(crate) fn supersede(&mut self, hash: BlockHash, worth: Option<Worth>) {
        let lowered = worth.map(|worth| Snapshot { hash, worth, expiry: self.expiry(worth) });
        self.revise(hash, |old| if old.worth == Worth::Output { lowered } else { Some(old) });
    }

    fn revise(&mut self, hash: BlockHash, change: impl FnOnce(Snapshot) -> Option<Snapshot>) -> bool {
        let Some(slot) = self.find(hash) else { return false };
        self.retain(slot);
        match self.records[slot as usize].snapshot.and_then(change) {
            Some(snapshot) => self.records[slot as usize].snapshot = Some(snapshot),
            None => self.forget(slot),
        }
        self.release(slot);
        true
    }

    /// Makes a slot that is in use a snapshot no longer.
    pub(crate) fn forget(&mut self, slot: StateSlot) {
        if let Some(snapshot) = self.records[slot as usize].snapshot.take() {
            self.index.remove(&snapshot.hash);
        }
    }

    /// Checks the pool's records against the running `sequences`, and against `held`, which lists each slot once for
    /// each reference to it.
    pub(crate) fn audit(&self, sequences: usize, held: impl Iterator<Item = StateSlot>) -> Result<(), String> {
        let mut ref_counts = vec![0; self.records.len()];
        held.for_each(|slot| ref_counts[slot as usize] += 1);
        for (slot, (record, &ref_count)) in (0..).zip(self.records.iter().zip(&ref_counts)) {
            let is_listed = match record.snapshot {
                Some(Snapshot { hash, expiry, .. }) => {
                    self.find(hash) == Some(slot) && self.evictable.contains(&(expiry, slot)) == (ref_count == 0)
                }
                None => self.blank.contains(&slot) == (ref_count == 0),
            };
            if record.ref_count != ref_count || !is_listed {
                return Err(format!("slot {slot} has {ref_count} holders, and its records say otherwise"));
            }
        }
        let with_more_than = |holders: usize| ref_counts.iter().filter(|&&count| count > holders).count();
        let snapshots = self.records.iter().filter(|record| record.snapshot.is_some()).count();
        let found = [self.sequences, self.slots_in_use(), self.shared, self.snapshots()];
        let expected = [sequences, with_more_than(0), with_more_than(1), snapshots];
        if found != expected {
            return Err(format!("the slots' [sequences, in use, shared, snapshots] are {found:?}, not {expected:?}"));
        }
        Ok(())
    }
}
