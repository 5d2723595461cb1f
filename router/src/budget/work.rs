//! The queue for the memory and the processor time of work that a request needs done.
//!
//! Small and large pieces have a lane each, so that a small one never waits for a large one, and
//! grammars have two more. Within a lane the keys take
//! turns, and a key's smaller pieces go first, though never past one that has waited for as much work as it is itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use metrics::Gauge;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::held::KeyId;

/// The largest piece that counts as small. It is about what tokenizing 128 KiB takes.
const SMALL_WORK: usize = 32 << 20;
/// The allocator is trimmed after so much work. A piece below the second size does not count, since the next reuses its
/// memory.
const TRIM_EVERY: usize = 64 << 20;
const WORTH_TRIMMING: usize = 4 << 20;

/// What a piece of work is, which decides its lane.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    /// Work on texts, media or replies, whose time follows from its size.
    Text,
    /// A grammar's first attempt. Nothing tells how long a grammar takes, so it must not be in the way of other work.
    QuickGrammar,
    SlowGrammar,
}

pub(super) struct WorkQueue {
    /// The lanes for small and large work, and for quick and slow grammars.
    lanes: Mutex<[Lane; 4]>,
    bytes: Gauge,
    waiting: Gauge,
    /// The bytes of all the work that has ended and is worth trimming. It wraps around.
    freed: AtomicUsize,
    pub(super) much_is_freed: Notify,
}

#[derive(Default)]
struct Lane {
    capacity: usize,
    most_running: usize,
    used: usize,
    running: usize,
    /// The bytes of all the work that it has started, which is its clock.
    served: u64,
    /// The clock after the last turn of each key that is waiting.
    last_turns: HashMap<KeyId, u64>,
    waiters: Vec<Waiter>,
}

struct Waiter {
    key: KeyId,
    bytes: usize,
    /// The clock when it came, plus its own bytes.
    due: u64,
    wake: oneshot::Sender<Work>,
}

/// The right to compute with some memory. Whoever has it must wait for nothing that a client or the model decides.
pub(crate) struct Work {
    queue: Arc<WorkQueue>,
    lane: usize,
    bytes: usize,
}

impl Lane {
    /// A piece that is larger than the lane runs alone. Its size is only an upper bound, so it is not refused.
    fn has_room(&self, bytes: usize) -> bool {
        self.running == 0 || self.running < self.most_running && self.used + bytes <= self.capacity
    }

    fn start(&mut self, bytes: usize) {
        self.used += bytes;
        self.running += 1;
        self.served += bytes as u64;
    }

    fn end(&mut self, bytes: usize) {
        self.used -= bytes;
        self.running -= 1;
    }

    /// Starts the work whose turn it is, if there is room for it.
    fn start_next(&mut self) -> Option<Waiter> {
        self.waiters.retain(|waiter| !waiter.wake.is_closed());
        let rank = |waiter: &Waiter| (self.last_turns.get(&waiter.key).copied(), waiter.due);
        let Some((index, next)) = self.waiters.iter().enumerate().min_by_key(|(_, waiter)| rank(waiter)) else {
            self.last_turns.clear();
            return None;
        };
        let next = self.has_room(next.bytes).then(|| self.waiters.remove(index))?;
        self.start(next.bytes);
        match self.waiters.iter().any(|other| other.key == next.key) {
            true => self.last_turns.insert(next.key, self.served),
            false => self.last_turns.remove(&next.key),
        };
        Some(next)
    }
}

impl WorkQueue {
    pub(super) fn new(capacity: usize, workers: usize, bytes: Gauge, waiting: Gauge) -> Self {
        let (small, quick, slow) =
            ((capacity / 4).min(4 * SMALL_WORK), (capacity / 4).min(2 * SMALL_WORK), capacity / 8);
        let lane = |capacity, most_running| Lane { capacity, most_running, ..Lane::default() };
        let queue = Self {
            lanes: Mutex::new([
                lane(small, usize::MAX),
                lane(capacity - small - quick - slow, workers),
                lane(quick, usize::MAX),
                lane(slow, workers),
            ]),
            bytes,
            waiting,
            freed: 0.into(),
            much_is_freed: Notify::new(),
        };
        queue.dispatch_all(|_| {});
        queue
    }

    /// The lane for `bytes`, and how many of them it counts.
    fn place(lanes: &[Lane; 4], kind: Kind, bytes: usize) -> (usize, usize) {
        let lane = match kind {
            Kind::Text => usize::from(bytes > SMALL_WORK.min(lanes[0].capacity / 2)),
            Kind::QuickGrammar => 2,
            Kind::SlowGrammar => 3,
        };
        (lane, bytes.min(lanes[lane].capacity))
    }

    /// Waits for a turn. A request that goes on from `earlier` work keeps that one's turn if it can, and is otherwise its
    /// key's next in that lane. So requests are not all begun, each with its memory, before one is finished.
    pub(super) async fn enter(
        self: &Arc<Self>,
        key: KeyId,
        kind: Kind,
        bytes: usize,
        mut earlier: Option<Work>,
    ) -> Work {
        if let Some(work) = earlier.take_if(|work| work.try_resize(kind, bytes)) {
            return work;
        }
        let (wake, woken) = oneshot::channel();
        self.dispatch(|lanes| {
            let (lane, bytes) = Self::place(lanes, kind, bytes);
            let goes_on = earlier.as_ref().is_some_and(|work| work.lane == lane);
            let due = if goes_on { 0 } else { lanes[lane].served + bytes as u64 };
            lanes[lane].waiters.push(Waiter { key, bytes, due, wake });
        });
        drop(earlier);
        woken.await.expect("the queue keeps a waiter until its turn")
    }

    /// Makes a `change`, and wakes those who then have room.
    fn dispatch(self: &Arc<Self>, change: impl FnOnce(&mut [Lane; 4])) {
        for (lane, Waiter { bytes, wake, .. }) in self.dispatch_all(change) {
            // If the waiter has just left, this drops its work, which takes the lock again.
            _ = wake.send(Work { queue: self.clone(), lane, bytes });
        }
    }

    fn dispatch_all(&self, change: impl FnOnce(&mut [Lane; 4])) -> Vec<(usize, Waiter)> {
        let (mut lanes, mut started) = (self.lanes.lock(), Vec::new());
        change(&mut lanes);
        for (index, lane) in lanes.iter_mut().enumerate() {
            started.extend(std::iter::from_fn(|| lane.start_next()).map(|waiter| (index, waiter)));
        }
        self.bytes.set(lanes.iter().map(|lane| lane.used as f64).sum::<f64>());
        self.waiting.set(lanes.iter().map(|lane| lane.waiters.len() as f64).sum::<f64>());
        started
    }
}

impl Work {
    pub(super) fn covers(&self, bytes: usize) -> bool {
        bytes <= self.bytes
    }

    /// Changes its size if that needs no waiting. It keeps its turn within its lane, and passes nobody in the other.
    fn try_resize(&mut self, kind: Kind, bytes: usize) -> bool {
        let mut fits = false;
        self.queue.clone().dispatch(|lanes| {
            let (lane, bytes) = WorkQueue::place(lanes, kind, bytes);
            lanes[self.lane].end(self.bytes);
            fits = lanes[lane].has_room(bytes) && (lane == self.lane || lanes[lane].waiters.is_empty());
            if fits {
                (self.lane, self.bytes) = (lane, bytes);
            }
            lanes[self.lane].start(self.bytes);
        });
        fits
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.queue.dispatch(|lanes| lanes[self.lane].end(self.bytes));
        if self.bytes >= WORTH_TRIMMING
            && self.queue.freed.fetch_add(self.bytes, Ordering::Relaxed) % TRIM_EVERY + self.bytes >= TRIM_EVERY
        {
            self.queue.much_is_freed.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::LocalBoxFuture;

    use super::*;

    const MIB: usize = 1 << 20;

    fn queue(workers: usize) -> Arc<WorkQueue> {
        Arc::new(WorkQueue::new(660 * MIB, workers, Gauge::noop(), Gauge::noop()))
    }

    fn waiter(queue: &Arc<WorkQueue>, key: u8, mib: usize) -> LocalBoxFuture<'_, Work> {
        let mut entering = queue.enter([key; 32], Kind::Text, mib * MIB, None).boxed_local();
        assert!((&mut entering).now_or_never().is_none(), "it did not have to wait");
        entering
    }

    #[test]
    fn small_work_passes_large_work_and_work_beyond_the_budget_runs_alone() {
        let queue = queue(2);
        let huge = queue.enter([0; 32], Kind::Text, 9000 * MIB, None).now_or_never().unwrap();
        let (left, mut large) = (waiter(&queue, 0, 40), waiter(&queue, 0, 50));
        let mut small = queue.enter([0; 32], Kind::Text, MIB, None).now_or_never().unwrap();
        assert!(small.try_resize(Kind::Text, 30 * MIB) && !small.try_resize(Kind::Text, 40 * MIB));
        drop((left, huge, small));
        assert!((&mut large).now_or_never().is_some());
        assert!(queue.lanes.lock().iter().all(|lane| lane.used == 0 && lane.running == 0 && lane.waiters.is_empty()));
    }

    #[test]
    fn a_request_that_has_begun_goes_on_before_another_begins() {
        let queue = queue(2);
        let [first, second] = [0, 1].map(|_| queue.enter([0; 32], Kind::Text, 100 * MIB, None).now_or_never());
        let (mut third, mut going_on) =
            (waiter(&queue, 0, 100), queue.enter([0; 32], Kind::Text, 300 * MIB, second).boxed_local());
        assert!((&mut going_on).now_or_never().is_none() && (&mut third).now_or_never().is_none());
        drop(first);
        let running = going_on.now_or_never();
        assert!(running.is_some() && third.now_or_never().is_none());
    }

    #[test]
    fn grammars_are_in_the_way_of_no_text() {
        let queue = queue(2);
        let enter = |kind, mib: usize| queue.enter([0; 32], kind, mib * MIB, None).now_or_never();
        let quick = Vec::from_iter(std::iter::from_fn(|| enter(Kind::QuickGrammar, 16)));
        let slow = Vec::from_iter(std::iter::from_fn(|| enter(Kind::SlowGrammar, 256)));
        assert_eq!((quick.len(), slow.len()), (4, 1));
        assert!(enter(Kind::Text, 32).is_some() && enter(Kind::Text, 300).is_some());
    }

    #[test]
    fn keys_take_turns_and_a_keys_smaller_work_goes_first() {
        let queue = queue(1);
        let mut running = queue.enter([0; 32], Kind::Text, 100 * MIB, None).now_or_never();
        let sent = [(1, 300), (1, 100), (1, 100), (1, 100), (2, 200), (2, 200)];
        let mut waiting: Vec<_> = sent.iter().map(|&(key, mib)| ((key, mib), waiter(&queue, key, mib))).collect();
        let mut order = Vec::new();
        while running.take().is_some() {
            waiting.retain_mut(|(name, entering)| {
                let Some(work) = entering.now_or_never() else { return true };
                order.push(*name);
                running = Some(work);
                false
            });
        }
        assert_eq!(order, [(1, 100), (2, 200), (1, 100), (2, 200), (1, 100), (1, 300)]);
    }
}
