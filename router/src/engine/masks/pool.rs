//! The threads, and each request's queue of tasks for them.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// Slow requests get one at a time, so a request that is just turning slow still leaves one for the others.
const THREADS: usize = 3;
/// A step waits this long for its masks beyond its own usual time, and a little more for each.
const PATIENCE: Duration = Duration::from_millis(25);
const PATIENCE_PER_MASK: Duration = Duration::from_micros(200);
/// It waits this long for what only serves its drafts.
const DRAFT_PATIENCE: Duration = Duration::from_millis(5);
/// A request whose masks take less than this for a step is never slow.
const QUICK: Duration = Duration::from_millis(4);
/// A request's time for a step's masks is averaged over about this many steps.
const STEPS_AVERAGED: u32 = 4;

/// Its threads end when it is dropped.
pub(in crate::engine) struct MaskPool(Arc<Threads>);

#[derive(Default)]
struct Threads {
    /// Each call's queue, by its number.
    queues: Mutex<HashMap<u64, Weak<Queue>>>,
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    /// The queues that have a task and no thread, in the order of their turns.
    turns: VecDeque<Arc<Queue>>,
    is_slow_running: bool,
    is_closed: bool,
    /// How long the last step took, without its wait for masks.
    step_time: Duration,
    /// When the step loop began to ask for masks, and how many tasks it has added since.
    asking: Option<(Instant, u32)>,
}

/// The tasks of one call, with all its prompts. They run one at a time and in order.
pub(super) struct Queue {
    threads: Arc<Threads>,
    tasks: Mutex<Tasks>,
    /// Each of the call's sequences has a clone, so its count is one more than theirs.
    pub(super) sequences: Arc<()>,
    is_slow: AtomicBool,
    /// Whether the step loop may be asleep until a mask of this request is ready.
    is_awaited: AtomicBool,
    wake: Box<dyn Fn() + Send + Sync>,
}

#[derive(Default)]
struct Tasks {
    waiting: VecDeque<Task>,
    /// Whether the queue is among the turns, or on a thread.
    is_active: bool,
    /// The time that its latest masks took, for [`STEPS_AVERAGED`] steps.
    load: Duration,
    running_since: Option<Instant>,
}

pub(super) struct Task {
    pub(super) run: Box<dyn FnOnce() + Send>,
    /// If it computes a sequence's next mask, how many sequences the request has.
    pub(super) one_of: Option<u32>,
}

impl MaskPool {
    pub(in crate::engine) fn spawn() -> io::Result<Self> {
        let pool = Self(Arc::default());
        for _ in 0..THREADS {
            let threads = pool.0.clone();
            std::thread::Builder::new().name("masks".into()).spawn(move || threads.serve())?;
        }
        Ok(pool)
    }

    /// The queue of a `call`. `wake` is called when a mask is ready that a sequence has sat out for.
    pub(super) fn queue(&self, call: u64, wake: Box<dyn Fn() + Send + Sync>) -> Arc<Queue> {
        let mut queues = self.0.queues.lock();
        queues.get(&call).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (threads, tasks, sequences) = (self.0.clone(), Mutex::default(), Arc::default());
            let queue =
                Arc::new(Queue { threads, tasks, sequences, is_slow: false.into(), is_awaited: false.into(), wake });
            queues.retain(|_, queue| queue.strong_count() > 0);
            queues.insert(call, Arc::downgrade(&queue));
            queue
        })
    }

    /// Starts the time for which a step waits for masks.
    pub(in crate::engine) fn begin_asking(&self, step_time: Duration) {
        let mut state = self.0.state.lock();
        (state.step_time, state.asking) = (step_time, Some((Instant::now(), 0)));
    }
}

impl Drop for MaskPool {
    fn drop(&mut self) {
        self.0.state.lock().is_closed = true;
        self.0.has_work.notify_all();
    }
}

impl Threads {
    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            let first_slow = (!state.is_slow_running && !state.turns.is_empty()).then_some(0);
            let next = state.turns.iter().position(|queue| !queue.is_slow()).or(first_slow);
            let Some(queue) = next.and_then(|index| state.turns.remove(index)) else {
                if state.is_closed {
                    return;
                }
                self.has_work.wait(&mut state);
                continue;
            };
            let (is_slow, limit) = (queue.is_slow(), state.step_time.max(QUICK));
            let takes_the_slow_turn = is_slow && !std::mem::replace(&mut state.is_slow_running, true);
            drop(state);
            let has_more = queue.run_next(limit);
            state = self.state.lock();
            state.is_slow_running &= !takes_the_slow_turn;
            state.turns.extend(has_more.then_some(queue));
            if state.turns.len() > 1 {
                self.has_work.notify_one();
            }
        }
    }
}

impl Queue {
    pub(super) fn is_slow(&self) -> bool {
        self.is_slow.load(Ordering::Relaxed)
    }

    /// Call it before looking whether the mask is ready, so that none can become ready unnoticed.
    pub(super) fn ask_to_be_woken(&self) {
        self.is_awaited.store(true, Ordering::SeqCst);
    }

    /// Notes that a step has given up on one of its masks. That makes it slow only if its own task is the cause.
    pub(super) fn note_late(&self) {
        let limit = self.threads.state.lock().step_time.max(QUICK);
        let mut tasks = self.tasks.lock();
        if tasks.running_since.is_some_and(|began| began.elapsed() > limit) {
            tasks.load = tasks.load.max(2 * STEPS_AVERAGED * limit);
            self.is_slow.store(true, Ordering::Relaxed);
        }
    }

    /// How much longer the step may wait for a mask that it needs, or for one that only serves a draft.
    pub(super) fn patience(&self, is_needed: bool) -> Duration {
        let state = self.threads.state.lock();
        let Some((began, tasks)) = state.asking else { return Duration::ZERO };
        let patience = if is_needed { state.step_time + PATIENCE + PATIENCE_PER_MASK * tasks } else { DRAFT_PATIENCE };
        patience.saturating_sub(began.elapsed())
    }

    pub(super) fn push(self: &Arc<Self>, task: Task) {
        let mut tasks = self.tasks.lock();
        tasks.waiting.push_back(task);
        let was_active = std::mem::replace(&mut tasks.is_active, true);
        drop(tasks);
        let mut state = self.threads.state.lock();
        state.asking.iter_mut().for_each(|(_, count)| *count = count.saturating_add(1));
        if !was_active {
            state.turns.push_back(self.clone());
            self.threads.has_work.notify_one();
        }
    }

    /// Returns whether it has another task. It is slow while a step's masks take longer than `limit`.
    fn run_next(&self, limit: Duration) -> bool {
        let (mut tasks, began) = (self.tasks.lock(), Instant::now());
        tasks.running_since = Some(began);
        let next = tasks.waiting.pop_front();
        drop(tasks);
        let Task { run, one_of } = next.expect("a queue has a turn only while it has a task");
        // A task that panics drops its answer's sender, which fails its request.
        _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
        let mut tasks = self.tasks.lock();
        tasks.running_since = None;
        if let Some(sequences) = one_of {
            tasks.load = tasks.load - tasks.load / (STEPS_AVERAGED * sequences) + began.elapsed();
            self.is_slow.store(tasks.load > STEPS_AVERAGED * limit, Ordering::Relaxed);
            if self.is_awaited.swap(false, Ordering::SeqCst) {
                (self.wake)();
            }
        }
        tasks.is_active = !tasks.waiting.is_empty();
        tasks.is_active
    }
}
