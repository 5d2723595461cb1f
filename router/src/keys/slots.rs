//! The slots among a model's concurrent requests (`--max-concurrent-requests`), and how they are shared.
//!
//! Whoever asks gets a free slot, so none is held back. A running request is never cut short either. So when the slots are
//! all taken, a request that is within its fair share gets one over the limit, and those past theirs are refused until the
//! total is under the limit again.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use penstock_scheduler::Owner;
use tokio::sync::oneshot;

use super::call::{Call, Open};
use crate::error::Error;

pub(crate) struct SlotPool(Mutex<State>);

struct State {
    limit: usize,
    taken: usize,
    keys: HashMap<u64, Holder>,
    /// The calls that wait for slots, oldest first. Each one's requests are served in order.
    waiting: BTreeMap<u64, VecDeque<Waiter>>,
}

#[derive(Default)]
struct Holder {
    weight: usize,
    taken: usize,
    calls: HashMap<u64, usize>,
}

struct Waiter {
    call: Call,
    count: usize,
    grant: oneshot::Sender<Slots>,
}

/// Slots that a call has taken. Dropping it frees them.
pub(crate) struct Slots {
    pool: Arc<SlotPool>,
    owner: Owner,
    count: usize,
    open: Arc<Open>,
}

impl State {
    /// Whether the owner would still be within its max-min fair share with `count` more. It would if the slots sufficed
    /// when no other call of its key kept more than it has, and no other key more than its own for its weight.
    fn is_within_share(&self, owner: Owner, count: usize) -> bool {
        let Some(holder) = self.keys.get(&owner.key) else { return true };
        let by_call = holder.calls.get(&owner.call).unwrap_or(&0) + count;
        let others = holder.calls.iter().filter(|(call, _)| **call != owner.call);
        let by_key = by_call + others.map(|(_, &taken)| taken.min(by_call)).sum::<usize>();
        let others = self.keys.iter().filter(|(key, _)| **key != owner.key);
        let kept = others.map(|(_, other)| other.taken.min(by_key * other.weight / usize::from(owner.weight.get())));
        by_key + kept.sum::<usize>() <= self.limit
    }

    fn admits(&self, owner: Owner, count: usize) -> bool {
        let holds = self.keys.get(&owner.key).map(|holder| holder.calls.contains_key(&owner.call));
        // Past twice the limit, only a key or a call that has nothing gets anything, and only one slot.
        let is_bounded = self.taken + count <= self.limit.saturating_mul(2) || count == 1 && holds != Some(true);
        self.taken + count <= self.limit || is_bounded && self.is_within_share(owner, count)
    }

    /// A call that has waited may start as soon as one slot is free, or small ones would keep a large one out forever.
    fn admits_waiter(&self, owner: Owner, count: usize) -> bool {
        let holds = self.keys.get(&owner.key).is_some_and(|holder| holder.calls.contains_key(&owner.call));
        self.admits(owner, count) || !holds && self.taken < self.limit
    }

    fn take(&mut self, pool: &Arc<SlotPool>, call: &Call, count: usize) -> Slots {
        let owner = call.owner();
        let holder = self.keys.entry(owner.key).or_default();
        *holder.calls.entry(owner.call).or_default() += count;
        (holder.weight, holder.taken) = (owner.weight.get().into(), holder.taken + count);
        self.taken += count;
        Slots { pool: pool.clone(), owner, count, open: call.keep_open() }
    }

    fn free(&mut self, owner: Owner, count: usize) {
        let mut holder = self.keys.remove(&owner.key).expect("the key has slots");
        (self.taken, holder.taken) = (self.taken - count, holder.taken - count);
        if let Some(taken) = holder.calls.remove(&owner.call).filter(|&taken| taken > count) {
            holder.calls.insert(owner.call, taken - count);
        }
        self.keys.extend((holder.taken > 0).then_some((owner.key, holder)));
    }

    /// Takes slots for the waiters that may have them now.
    fn serve_waiters(&mut self, pool: &Arc<SlotPool>) -> Vec<(oneshot::Sender<Slots>, Slots)> {
        let (mut waiting, mut granted) = (std::mem::take(&mut self.waiting), Vec::new());
        waiting.retain(|_, queue| {
            while let Some(Waiter { call, count, grant }) = queue.pop_front() {
                if grant.is_closed() {
                    continue;
                }
                if !self.admits_waiter(call.owner(), count) {
                    queue.push_front(Waiter { call, count, grant });
                    break;
                }
                granted.push((grant, self.take(pool, &call, count)));
            }
            !queue.is_empty()
        });
        self.waiting = waiting;
        granted
    }
}

impl SlotPool {
    pub(crate) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { limit, taken: 0, keys: HashMap::new(), waiting: BTreeMap::new() })))
    }

    /// Takes `count` slots or none. `count` must be from 1 to the limit.
    pub(crate) fn try_take(self: &Arc<Self>, call: &Call, count: usize) -> Result<Slots, Error> {
        let mut state = self.0.lock();
        state.admits(call.owner(), count).then(|| state.take(self, call, count)).ok_or(Error::Overloaded)
    }

    /// Waits for `count` slots, behind the call's earlier requests.
    pub(crate) async fn take(self: &Arc<Self>, call: &Call, count: usize) -> Result<Slots, Error> {
        let (owner, (grant, granted)) = (call.owner(), oneshot::channel());
        {
            let mut state = self.0.lock();
            if !state.waiting.contains_key(&owner.call) && state.admits_waiter(owner, count) {
                return Ok(state.take(self, call, count));
            }
            state.waiting.entry(owner.call).or_default().push_back(Waiter { call: call.clone(), count, grant });
        }
        granted.await.or(Err(Error::Incomplete))
    }
}

impl Slots {
    /// Moves `count` of the slots to a value of their own, if there are that many.
    pub(crate) fn split(&mut self, count: usize) -> Option<Self> {
        self.count = self.count.checked_sub(count)?;
        Some(Self { pool: self.pool.clone(), owner: self.owner, count, open: self.open.clone() })
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        if self.count == 0 {
            return;
        }
        let mut state = self.pool.0.lock();
        state.free(self.owner, self.count);
        let granted = state.serve_waiters(&self.pool);
        // Slots that nobody takes are dropped in turn, which needs the lock.
        drop(state);
        granted.into_iter().for_each(|(grant, slots)| _ = grant.send(slots));
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_call_with_many_prompts_leaves_room_for_as_many_plain_ones_as_the_limit_allows() {
        let (pool, plain) = (SlotPool::new(8), || Call::new(None));
        let large = pool.try_take(&plain(), 8).unwrap();
        assert!(pool.try_take(&plain(), 5).is_err());
        let small = Vec::from_iter(std::iter::from_fn(|| pool.try_take(&plain(), 1).ok()));
        assert_eq!(small.len(), 7);
        drop((large, small));
        let state = pool.0.lock();
        assert_eq!((state.taken, state.keys.len()), (0, 0));
    }

    #[test]
    fn waiters_are_served_in_order_and_one_that_has_left_takes_nothing() {
        let (pool, call) = (SlotPool::new(2), Call::default());
        let mut both = pool.try_take(&call, 2).unwrap();
        let [mut gone, mut first, mut second] = [(); 3].map(|()| Box::pin(pool.take(&call, 1)));
        assert!([&mut gone, &mut first, &mut second].into_iter().all(|it| it.now_or_never().is_none()));
        drop((gone, both.split(1)));
        let held = first.now_or_never();
        assert!(held.is_some() && (&mut second).now_or_never().is_none());
        drop(held);
        assert!(second.now_or_never().is_some());
    }
}
