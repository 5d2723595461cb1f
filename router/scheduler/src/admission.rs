//! Spends a step's token budget, in the turns that [`Shares`] gives: on prefill chunks, on pooling inputs, and on admitting
//! the jobs that wait.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use penstock_protocol::{Entry, Step};

use crate::block_pool::BlockHash;
use crate::job::Job;
use crate::kv_cache::KvCacheManager;
use crate::needs::Needs;
use crate::preemption::{Shortage, Victim, victims};
use crate::shares::{Claim, Owner, Place, Shares, WHOLE};
use crate::{RequestId, Scheduler};

/// In one step, room is sought for at most this many jobs that do not fit as it is. Each search reads the whole batch.
const MOST_SEARCHES: usize = 16;

/// What the running jobs take up, besides blocks.
#[derive(Default)]
struct Batch {
    sequences: usize,
    peak_slots: usize,
    jobs_of: HashMap<RequestId, usize>,
}

impl Batch {
    fn add(&mut self, job: &Job) {
        (self.sequences, self.peak_slots) = (self.sequences + job.width(), self.peak_slots + job.peak_slots());
        *self.jobs_of.entry(job.id).or_default() += 1;
    }

    fn remove(&mut self, job: &Job) {
        (self.sequences, self.peak_slots) = (self.sequences - job.width(), self.peak_slots - job.peak_slots());
        if let Some(count) = self.jobs_of.remove(&job.id).filter(|&count| count > 1) {
            self.jobs_of.insert(job.id, count - 1);
        }
    }
}

struct Turns<'a> {
    scheduler: &'a mut Scheduler,
    step: &'a mut Step,
    /// Whether a step is in flight. No job can be preempted then.
    is_ahead: bool,
    /// Whether more jobs may start in this step.
    admits: bool,
    budget: usize,
    batch: Batch,
    /// The running jobs that have had no turn yet, by the block that each fills next.
    filling: HashMap<BlockHash, usize>,
    /// The owners and sizes of the jobs that had their turn and found no room.
    blocked: Vec<(Owner, u64)>,
    searches: usize,
    victims: Option<Vec<Victim>>,
    /// The waiting jobs that have started, in order.
    admitted: Vec<usize>,
    pooled: Vec<Entry>,
}

impl Scheduler {
    /// Leaves each prefill chunk with its job, and returns the entries of the pooling inputs. The jobs that it preempts
    /// are left among the running ones. If a request is `isolated`, only that one may start.
    pub(crate) fn spend_budget(&mut self, step: &mut Step, isolated: Option<RequestId>, is_ahead: bool) -> Vec<Entry> {
        self.wants_preemption = false;
        let is_prefilling = |job: &Job| job.prefill_left() > 0;
        if self.waiting.is_empty() && self.pooling.is_empty() && !self.running.iter().any(is_prefilling) {
            self.shares = Shares::default();
            return Vec::new();
        }
        let mut turns = Turns {
            budget: self.limits.prefill_tokens,
            scheduler: self,
            step,
            is_ahead,
            admits: true,
            batch: Batch::default(),
            filling: HashMap::new(),
            blocked: Vec::new(),
            searches: 0,
            victims: None,
            admitted: Vec::new(),
            pooled: Vec::new(),
        };
        turns.collect_claims(isolated);
        while let Some(claim) = turns.scheduler.shares.head().filter(|_| turns.budget > 0) {
            match claim.place {
                Place::Running(index) => {
                    let tokens = turns.prefill(index);
                    turns.scheduler.shares.serve(tokens, None);
                }
                Place::Waiting(index) => turns.admit(index),
                Place::Pooling(index) => turns.pool(index),
            }
        }
        let Turns { admitted, pooled, .. } = turns;
        if !admitted.is_empty() {
            // A job may read blocks that one admitted before it fills in this step, so they keep that order.
            let mut waiting: Vec<Option<Job>> = self.waiting.drain(..).map(Some).collect();
            self.running.extend(admitted.into_iter().filter_map(|index| waiting[index].take()));
            self.waiting = VecDeque::from_iter(waiting.into_iter().flatten());
        }
        pooled
    }
}

impl Turns<'_> {
    fn collect_claims(&mut self, isolated: Option<RequestId>) {
        let Scheduler { shares, running, waiting, pooling, limits, kv, poison, .. } = self.scheduler;
        let may_start = |id: RequestId| isolated.is_none_or(|isolated| isolated == id);
        shares.begin();
        for (index, job) in running.iter().enumerate() {
            let claim = Claim { place: Place::Running(index), id: job.id, tokens: job.prefill_left() };
            shares.note(job.owner, job.size(limits), (claim.tokens > 0).then_some(claim));
            if !waiting.is_empty() {
                self.batch.add(job);
                self.filling.extend(job.next_block(kv).filter(|_| claim.tokens > 0).map(|hash| (hash, index)));
            }
        }
        for (index, job) in waiting.iter_mut().enumerate() {
            let is_ready = !job.awaits_masks();
            let claim = Claim { place: Place::Waiting(index), id: job.id, tokens: job.queued_tokens() };
            shares.note(job.owner, 0, (is_ready && may_start(job.id)).then_some(claim));
        }
        for (index, job) in pooling.iter().enumerate() {
            // A request that was running at a crash goes first, so that a poison request is found in few crashes.
            let tokens = job.next_tokens().map(|tokens| if poison.suspects(job.id) { 0 } else { tokens });
            let claim = tokens.map(|tokens| Claim { place: Place::Pooling(index), id: job.id, tokens });
            shares.note(job.owner, 0, claim.filter(|_| may_start(job.id)));
        }
        shares.order(limits.prefill_tokens);
    }

    /// Gives a running job its chunk, unless it has one or has been preempted. Returns the chunk's length.
    fn prefill(&mut self, index: usize) -> usize {
        let Scheduler { running, kv, .. } = self.scheduler;
        let job = &mut running[index];
        if job.is_running() && job.chunk.is_none() { chunk(job, kv, &mut self.budget, self.step) } else { 0 }
    }

    fn pool(&mut self, index: usize) {
        let Scheduler { pooling, kv, shares, limits, .. } = self.scheduler;
        let job = &mut pooling[index];
        let tokens = job.next_tokens().expect("it has claimed an input");
        // An input cannot be split, so a step's first may overrun the budget. A later one is the next step's first.
        if tokens <= self.budget || self.budget == limits.prefill_tokens {
            self.pooled.push(job.schedule(kv));
            shares.serve(tokens, job.next_tokens());
        }
        self.budget = self.budget.saturating_sub(tokens);
    }

    fn admit(&mut self, index: usize) {
        let Scheduler { waiting, kv, shares, limits, .. } = self.scheduler;
        let job = &mut waiting[index];
        let (owner, size) = (job.owner, job.size(limits));
        if !self.admits {
            return shares.pass_key();
        }
        if let Some((ahead, _)) = self.blocked.iter().find(|&&blocked| !may_overtake((owner, size), blocked, shares)) {
            return if ahead.key == owner.key { shares.pass_call() } else { shares.pass_key() };
        }
        let needs = job.needs(kv);
        // A source cannot be split, so a step's first may overrun the budget.
        if needs.source_tokens > self.budget && !self.step.sources.is_empty() {
            self.admits = false;
            return;
        }
        // If a running job is about to compute the same tokens, it gets this turn, so that they are computed once.
        if let Some(leader) = needs.first_missing.and_then(|hash| self.filling.remove(&hash)) {
            let (tokens, left) = (self.prefill(leader), self.scheduler.waiting[index].queued_tokens());
            return self.scheduler.shares.serve(tokens, Some(left));
        }
        let Some(needs) = self.make_room(index, size, needs) else {
            self.blocked.push((owner, size));
            let shares = &mut self.scheduler.shares;
            // No other call of its key may overtake a call that holds nothing.
            return if shares.held_by_call(owner) == 0 { shares.pass_key() } else { shares.pass_call() };
        };
        let Scheduler { waiting, kv, shares, .. } = self.scheduler;
        let (job, source_tokens) = (&mut waiting[index], needs.source_tokens);
        job.admit(needs, kv, &mut self.budget, self.step);
        shares.serve(source_tokens + chunk(job, kv, &mut self.budget, self.step), None);
        shares.hold(owner, size as i64);
        self.batch.add(job);
        self.admitted.push(index);
    }

    fn shortage(&self, job: &Job, needs: &Needs) -> Shortage {
        let (Scheduler { limits, kv, .. }, batch) = (&*self.scheduler, &self.batch);
        // A job waits for the slots that its forks will need. Choices that outnumber all slots run alone, and take turns.
        let peak_slots = (batch.peak_slots + job.peak_slots()).saturating_sub(kv.states.batch_slots());
        Shortage {
            requests: usize::from(batch.jobs_of.len() >= limits.requests && !batch.jobs_of.contains_key(&job.id)),
            sequences: (batch.sequences + job.width()).saturating_sub(limits.sequences),
            peak_slots: if kv.states.is_used() { peak_slots.min(batch.peak_slots) } else { 0 },
            slots: kv.states.missing(needs.slots),
            blocks: needs.blocks.saturating_sub(kv.pool.free_blocks()),
        }
    }

    /// Returns what a waiting job `needs` once that is free. Jobs are preempted for it only if that lets it start.
    fn make_room(&mut self, index: usize, size: u64, needs: Needs) -> Option<Needs> {
        let shortage = self.shortage(&self.scheduler.waiting[index], &needs);
        if shortage.is_none() {
            return Some(needs);
        }
        self.searches += 1;
        self.admits = self.searches < MOST_SEARCHES;
        let Scheduler { running, waiting, kv, shares, limits, preemptions, wants_preemption, .. } = self.scheduler;
        let is_willing = |victim: &&Victim| {
            let job = &running[victim.index];
            job.is_running() && job.chunk.is_none() && victim.yields_to(job, &waiting[index], size, shares)
        };
        let willing = self.victims.get_or_insert_with(|| victims(running, limits)).iter().filter(is_willing);
        let willing = willing.map(|victim| victim.index).collect();
        let chosen = shortage.cover(willing, running, &self.batch.jobs_of, needs.hits(), kv)?;
        if self.is_ahead {
            *wants_preemption = true;
            return None;
        }
        for victim in chosen {
            let job = &mut running[victim];
            shares.hold(job.owner, -(job.size(limits) as i64));
            self.batch.remove(job);
            job.preempt(kv, self.step);
            *preemptions += 1;
        }
        let needs = waiting[index].needs(kv);
        self.shortage(&self.scheduler.waiting[index], &needs).is_none().then_some(needs)
    }
}

/// Schedules a job's prefill chunk, and returns its length, with the tokens that encoding its images counts for.
fn chunk(job: &mut Job, kv: &mut KvCacheManager, budget: &mut usize, step: &mut Step) -> usize {
    let before = *budget;
    job.schedule(kv, budget, step);
    let tokens: usize = job.chunk.insert(take(&mut step.entries)).iter().map(|entry| entry.tokens.len()).sum();
    tokens.max(before - *budget)
}

/// Whether a job may start although one whose turn came first is `blocked`. Room that is freed is otherwise kept for that
/// one, or a large job would never start. Each job is given as its owner and its size.
fn may_overtake((owner, size): (Owner, u64), (blocked, blocked_size): (Owner, u64), shares: &Shares) -> bool {
    shares.rivals([owner, blocked]).is_some_and(|[own, rival]| {
        // The blocked job would still fit if every key started one job as small as this.
        let leaves_room =
            owner.key != blocked.key && own.held == 0 && size * shares.keys() as u64 + blocked_size <= WHOLE;
        leaves_room || own.outranks(size, rival, rival.held)
    })
}
