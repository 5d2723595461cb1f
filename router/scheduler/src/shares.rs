//! Whose turn it is to spend the token budget: weighted fair queuing among API keys, and again among each key's calls.
//!
//! Each flow has a virtual time, which grows with the tokens that it is served, divided by its weight. The turn goes to
//! the flow that would have the least virtual time once its next prompt is prefilled. So a short prompt passes a long
//! one, prompts of one length keep their order, and a prompt is finished before the next is begun.
//!
//! Only a flow that waits for something is charged, and one that begins to wait starts from the queue's clock. So an idle
//! flow banks no credit, and using capacity that nobody else wants runs up no debt.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::num::NonZeroU16;

use crate::RequestId;

/// The size of a job that fills the batch or the KV cache.
pub(crate) const WHOLE: u64 = 1 << 30;
/// The virtual time that one token takes at a weight of 1.
const TOKEN: u64 = 1 << 20;
/// A shorter prompt counts as this long, so that a few tokens do not change the order of a queue.
const LEAST_TOKENS: usize = 32;

/// Whose share a request draws on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// The API key. A server without keys has one for everybody.
    pub key: u64,
    pub weight: NonZeroU16,
    /// The client's call. All the prompts of one HTTP request have the same, and together get one request's share.
    pub call: u64,
}

impl Owner {
    /// A call to a server without keys.
    pub fn anonymous(call: u64) -> Self {
        Self { key: 0, weight: NonZeroU16::MIN, call }
    }
}

/// A job's index in one of the scheduler's lists.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Running(usize),
    Waiting(usize),
    Pooling(usize),
}

/// A job's wish for some of the token budget.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) place: Place,
    /// Between equal claims, the older request goes first.
    pub(crate) id: RequestId,
    pub(crate) tokens: usize,
}

/// How a key stands among the keys, or a call among those of its key.
#[derive(Clone, Copy)]
pub(crate) struct Standing {
    /// The [sizes](crate::job::Job::size) of its running jobs, added up.
    pub(crate) held: u64,
    pub(crate) weight: u64,
    pub(crate) virtual_time: u64,
    /// Whether it has been served more tokens than its share.
    pub(crate) is_ahead: bool,
}

/// Claims in the order of their turns. They are collected anew for each step, while the virtual times last.
trait Queue: Default {
    fn reset(&mut self);
    /// Call it once all claims are in. None counts for more than `longest` tokens.
    fn order(&mut self, longest: usize);
    fn head(&self) -> Option<Claim>;
    /// Charges `tokens` for the head. It stays, if it goes on to claim so many `next` tokens.
    fn serve(&mut self, tokens: usize, next: Option<usize>);
    /// Drops the claims of jobs that are not running.
    fn drop_waiting(&mut self);
}

/// The jobs of one call go in order.
impl Queue for VecDeque<Claim> {
    fn reset(&mut self) {
        self.clear();
    }

    fn order(&mut self, _: usize) {}

    fn head(&self) -> Option<Claim> {
        self.front().copied()
    }

    fn serve(&mut self, _: usize, next: Option<usize>) {
        if let Some((claim, tokens)) = self.pop_front().zip(next) {
            self.push_front(Claim { tokens, ..claim });
        }
    }

    fn drop_waiting(&mut self) {
        self.retain(|claim| !matches!(claim.place, Place::Waiting(_)));
    }
}

#[derive(Default)]
struct Flow<Q> {
    claims: Q,
    weight: u64,
    virtual_time: u64,
    held: u64,
    /// Whether it has a job in this step, running or not.
    is_present: bool,
    /// Whether it had a claim when this step began. Until the claims are ordered, that is the last step.
    is_backlogged: bool,
}

impl<Q: Queue> Flow<Q> {
    /// Its virtual time once its first claim is served, and that claim's request.
    fn finish(&self, longest: usize) -> Option<(u64, RequestId)> {
        let Claim { tokens, id, .. } = self.claims.head()?;
        // A claim of no tokens is a preempted job's, which goes before all that have yet to start.
        let tokens = if tokens == 0 { 0 } else { tokens.max(LEAST_TOKENS).min(longest) };
        Some((self.virtual_time + tokens as u64 * TOKEN / self.weight, id))
    }
}

#[derive(Default)]
struct FairQueue<Q> {
    flows: HashMap<u64, Flow<Q>>,
    turns: BinaryHeap<Reverse<((u64, RequestId), u64)>>,
    /// The virtual time that each backlogged flow would have, if every token were split among them.
    clock: u64,
    /// The weights of the backlogged flows, added up.
    weights: u64,
    longest: usize,
}

impl<Q: Queue> FairQueue<Q> {
    fn enter(&mut self, id: u64, weight: u64) -> &mut Flow<Q> {
        let flow = self.flows.entry(id).or_default();
        (flow.weight, flow.is_present) = (weight, true);
        flow
    }

    fn charge(&mut self, id: u64, tokens: usize) -> Option<&mut Q> {
        let flow = self.flows.get_mut(&id).filter(|flow| flow.is_backlogged)?;
        flow.virtual_time += tokens as u64 * TOKEN / flow.weight;
        self.clock += tokens as u64 * TOKEN / self.weights;
        Some(&mut flow.claims)
    }

    /// Charges the flow whose turn it is, and lets `change` work on its claims.
    fn take_turn(&mut self, tokens: usize, change: impl FnOnce(&mut Q)) {
        let Some(Reverse((_, id))) = self.turns.pop() else { return };
        self.charge(id, tokens).map(change);
        self.turns.extend(self.flows[&id].finish(self.longest).map(|finish| Reverse((finish, id))));
    }

    fn rank(&mut self) {
        let turn = |(&id, flow): (&u64, &Flow<Q>)| Some(Reverse((flow.finish(self.longest)?, id)));
        self.turns.clear();
        self.turns.extend(self.flows.iter().filter_map(turn));
    }

    fn standing(&self, id: u64) -> Standing {
        let Flow { held, weight, virtual_time, .. } = self.flows[&id];
        Standing { held, weight, virtual_time, is_ahead: virtual_time > self.clock }
    }
}

impl<Q: Queue> Queue for FairQueue<Q> {
    fn reset(&mut self) {
        for flow in self.flows.values_mut() {
            (flow.held, flow.is_present) = (0, false);
            flow.claims.reset();
        }
    }

    fn order(&mut self, longest: usize) {
        self.longest = longest;
        self.flows.retain(|_, flow| flow.is_present);
        self.flows.values_mut().for_each(|flow| flow.claims.order(usize::MAX));
        // A newcomer starts no earlier than all that have been waiting, and no later than just behind the first of them.
        let waited = self.flows.values().filter(|flow| flow.is_backlogged);
        let spans = waited.filter_map(|flow| Some((flow.virtual_time, flow.finish(longest)?.0)));
        if let Some((start, finish)) = spans.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1))) {
            self.clock = self.clock.clamp(start, finish);
        }
        self.weights = 0;
        for flow in self.flows.values_mut() {
            let has_claim = flow.claims.head().is_some();
            if !(flow.is_backlogged && has_claim) {
                flow.virtual_time = flow.virtual_time.max(self.clock);
            }
            flow.is_backlogged = has_claim;
            self.weights += if has_claim { flow.weight } else { 0 };
        }
        self.rank();
    }

    fn head(&self) -> Option<Claim> {
        self.turns.peek().and_then(|Reverse((_, id))| self.flows[id].claims.head())
    }

    fn serve(&mut self, tokens: usize, next: Option<usize>) {
        self.take_turn(tokens, |claims| claims.serve(tokens, next));
    }

    fn drop_waiting(&mut self) {
        self.flows.values_mut().for_each(|flow| flow.claims.drop_waiting());
        self.rank();
    }
}

/// For each step: [`Shares::begin`], note every job, [`Shares::order`], and then serve the claims in turn.
#[derive(Default)]
pub(crate) struct Shares(FairQueue<FairQueue<VecDeque<Claim>>>);

impl Shares {
    pub(crate) fn begin(&mut self) {
        self.0.reset();
    }

    /// Notes a job, with the size that it holds and its claim.
    pub(crate) fn note(&mut self, owner: Owner, held: u64, claim: Option<Claim>) {
        let key = self.0.enter(owner.key, owner.weight.get().into());
        let call = key.claims.enter(owner.call, 1);
        call.claims.extend(claim);
        call.held += held;
        key.held += held;
    }

    /// Keys take turns at least once in each `budget`, however long their prompts are.
    pub(crate) fn order(&mut self, budget: usize) {
        self.0.order(budget);
    }

    /// The claim whose turn it is.
    pub(crate) fn head(&self) -> Option<Claim> {
        self.0.head()
    }

    /// Charges `tokens` for the head. It stays, if it goes on to claim so many `next` tokens.
    pub(crate) fn serve(&mut self, tokens: usize, next: Option<usize>) {
        self.0.serve(tokens, next);
    }

    /// Passes over the jobs of the head's call that are not running, for this step.
    pub(crate) fn pass_call(&mut self) {
        self.0.take_turn(0, |calls| calls.take_turn(0, Queue::drop_waiting));
    }

    /// Passes over the jobs of the head's key that are not running, for this step.
    pub(crate) fn pass_key(&mut self) {
        self.0.take_turn(0, Queue::drop_waiting);
    }

    /// Charges for tokens that need no turn, as decode tokens do not.
    pub(crate) fn charge(&mut self, owner: Owner, tokens: usize) {
        self.0.charge(owner.key, tokens).map(|calls| calls.charge(owner.call, tokens));
    }

    /// Notes that a job of this size has started, or has stopped if it is negative.
    pub(crate) fn hold(&mut self, owner: Owner, size: i64) {
        let key = self.0.flows.get_mut(&owner.key).expect("every job has been noted");
        let call = key.claims.flows.get_mut(&owner.call).expect("every job has been noted");
        (key.held, call.held) = (key.held.saturating_add_signed(size), call.held.saturating_add_signed(size));
    }

    /// How two owners stand against each other: as keys, or as calls if they have one key. A call has no rival in itself.
    pub(crate) fn rivals(&self, owners: [Owner; 2]) -> Option<[Standing; 2]> {
        match owners {
            [a, b] if a.key != b.key => Some(owners.map(|owner| self.0.standing(owner.key))),
            [a, b] if a.call != b.call => Some(owners.map(|owner| self.0.flows[&a.key].claims.standing(owner.call))),
            _ => None,
        }
    }

    /// What the owner's call holds.
    pub(crate) fn held_by_call(&self, owner: Owner) -> u64 {
        self.0.flows[&owner.key].claims.flows[&owner.call].held
    }

    /// How many keys have a job.
    pub(crate) fn keys(&self) -> usize {
        self.0.flows.len()
    }
}

impl Standing {
    /// Whether it deserves room for a job of this `size` more than a `rival` does who is left with `kept`. It does if it
    /// then holds no more than the rival, by weight, and has not had more tokens than its share. A flow that holds nothing
    /// needs only the first of those, or the second and no greater size.
    pub(crate) fn outranks(self, size: u64, rival: Standing, kept: u64) -> bool {
        let holds_less = (self.held + size).saturating_mul(rival.weight) <= kept.saturating_mul(self.weight);
        match self.held {
            0 => holds_less || !self.is_ahead && size <= kept,
            _ => holds_less && !self.is_ahead,
        }
    }
}
