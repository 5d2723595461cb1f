//! The compute thread pool, whose threads share each operation's tasks by work stealing. Nothing ever waits for a worker
//! that has no task in hand, so one that the system has taken off its core delays nobody.
//!
//! Each thread starts on the same part of every operation. Operations number their tasks by rows, so in a large step a
//! row stays in one core's caches from one operation to the next. Moving a line between cores can take as long as
//! reading memory.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::lookahead;
use super::memory::Scratch;
use crate::{Error, Result};

/// How long an idle thread spins: longer than the gaps between a step's operations, and short enough not to burn a core
/// that others want.
const SPIN: Duration = Duration::from_micros(300);

/// After this long, a spinning thread offers its core at each turn. The thread that it waits for may be queued on it.
const YIELD_AFTER: Duration = Duration::from_micros(20);

/// Element-wise work on fewer values than this takes less time than handing it to another thread.
const VALUES_PER_TASK: usize = 4096;

/// A worker gives up after finding so many parts in a row empty. Otherwise each of many threads would read the lines of
/// all others after every job.
const MOST_VAIN_STEALS: usize = 4;

type Job<'a> = &'a (dyn Fn(&mut Claims, &mut Scratch) + Sync);

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

pub(crate) struct ThreadPool {
    workers: Vec<JoinHandle<()>>,
    board: Arc<JobBoard>,
    /// The tasks of all jobs so far. Being a `Cell`, it also keeps the pool from being shared, so one thread posts jobs
    /// and no task can.
    tasks: Cell<usize>,
}

/// Holds one job at a time. A thread that is late for it delays nobody, because the others steal its part.
#[derive(Default)]
struct JobBoard {
    job: AtomicPtr<Job<'static>>,
    /// One part for each thread, the posting thread's first.
    parts: Box<[CachePadded<Part>]>,
    /// Counts the jobs.
    posted: AtomicUsize,
    /// How many tasks each thread has finished, over all jobs. One counter for all would make them queue for its line.
    finished: Box<[CachePadded<AtomicUsize>]>,
    stopping: AtomicBool,
    sleepers: AtomicUsize,
    sleep_lock: Mutex<()>,
    wakeup: Condvar,
}

/// Gives a value its own cache lines, to prevent false sharing.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// The start and the end of a thread's unclaimed tasks.
#[derive(Default)]
struct Part(AtomicU64);

/// The tasks that one thread gets: its own part from the front, and then what is left of the others' from the back.
pub(crate) struct Claims<'a> {
    parts: &'a [CachePadded<Part>],
    thread: usize,
    /// How many parts it has found empty.
    emptied: usize,
    /// How many it had found empty at its last claim.
    emptied_at_claim: usize,
    /// A task that is claimed, and not yet handed out.
    first: Option<usize>,
    /// How many it has claimed.
    count: usize,
}

/// Runs its function when dropped, on a panic too.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl ThreadPool {
    pub(crate) fn new(threads: usize) -> Result<Self> {
        let parts = (0..threads.max(1)).map(|_| CachePadded::default()).collect();
        let finished = (0..threads.max(1)).map(|_| CachePadded::default()).collect();
        let board = Arc::new(JobBoard { parts, finished, ..JobBoard::default() });
        let mut pool = Self { workers: Vec::new(), board, tasks: Cell::new(0) };
        for thread in 1..threads {
            let (board, builder) = (pool.board.clone(), std::thread::Builder::new().name(format!("compute-{thread}")));
            pool.workers.push(builder.spawn(move || board.run_worker(thread)).map_err(Error::Threads)?);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.board.parts.len()
    }

    /// Calls `task` once for each index in `0..tasks`, and returns when all have ended.
    pub(crate) fn run(&self, tasks: usize, task: impl Fn(usize, &mut Scratch) + Sync) {
        self.run_claims(tasks, |claims, scratch| claims.for_each(|index| task(index, scratch)));
    }

    /// As [`ThreadPool::run`], for a `job` that keeps state from one of a thread's tasks to the next. It must run every
    /// task that it claims.
    pub(crate) fn run_claims(&self, tasks: usize, job: impl Fn(&mut Claims, &mut Scratch) + Sync) {
        if tasks <= 1 {
            let mut claims = Claims { first: (tasks == 1).then_some(0), ..Claims::new(&[], 0) };
            lookahead::begin_job();
            return SCRATCH.with_borrow_mut(|scratch| job(&mut claims, scratch));
        }
        assert!(u32::try_from(tasks).is_ok(), "a job has too many tasks");
        let (board, job): (_, Job) = (&*self.board, &job);
        board.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        self.tasks.set(self.tasks.get().wrapping_add(tasks));
        for (thread, CachePadded(part)) in board.parts.iter().enumerate() {
            let own = part_of(tasks, board.parts.len(), thread);
            if !own.is_empty() {
                part.0.store(Part::bits(own), Release);
            }
        }
        board.posted.fetch_add(1, SeqCst);
        board.wake();
        board.work(0);
        while !spin_until(|| board.finished() == self.tasks.get()) {
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// How many tasks it pays to split element-wise work on this many values into.
    pub(crate) fn tasks_for(&self, values: usize) -> usize {
        (values / VALUES_PER_TASK).clamp(1, self.threads())
    }

    /// Splits `0..rows` among the threads, if rows of `width` values are worth it.
    pub(crate) fn run_rows(&self, rows: usize, width: usize, task: impl Fn(Range<usize>) + Sync) {
        let tasks = self.tasks_for(rows * width).min(rows);
        self.run(tasks, |index, _| task(share(rows, tasks, index)));
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.board.stopping.store(true, SeqCst);
        self.board.wake();
        // A worker that panics aborts the process, so there is no error to report.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

/// The tasks that a thread starts with. Rounding up gives the poster one, however few there are.
pub(crate) fn part_of(tasks: usize, threads: usize, thread: usize) -> Range<usize> {
    (tasks * thread).div_ceil(threads)..(tasks * (thread + 1)).div_ceil(threads)
}

/// Part `index` of `0..total` cut into `parts` nearly equal ranges.
#[inline(always)]
pub(crate) fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// Whether `done` came true within [`SPIN`].
fn spin_until(done: impl Fn() -> bool) -> bool {
    let mut started = None;
    loop {
        for _ in 0..64 {
            if done() {
                return true;
            }
            if !lookahead::prefetch_some() {
                std::hint::spin_loop();
            }
        }
        match started.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > SPIN => return false,
            waited if waited > YIELD_AFTER => std::thread::yield_now(),
            _ => {}
        }
    }
}

impl Part {
    fn bits(range: Range<usize>) -> u64 {
        (range.start as u64) << 32 | range.end as u64
    }

    fn range(bits: u64) -> Range<usize> {
        (bits >> 32) as usize..bits as u32 as usize
    }

    fn claim(&self, from_front: bool) -> Option<usize> {
        let less = |bits| (!Self::range(bits).is_empty()).then(|| if from_front { bits + (1 << 32) } else { bits - 1 });
        let before = Self::range(self.0.fetch_update(Acquire, Relaxed, less).ok()?);
        Some(if from_front { before.start } else { before.end - 1 })
    }
}

impl<'a> Claims<'a> {
    fn new(parts: &'a [CachePadded<Part>], thread: usize) -> Self {
        Self { parts, thread, emptied: 0, emptied_at_claim: 0, first: None, count: 0 }
    }

    /// The poster looks at every part, so no task is left.
    fn is_over(&self) -> bool {
        self.emptied == self.parts.len() || self.thread > 0 && self.emptied - self.emptied_at_claim > MOST_VAIN_STEALS
    }
}

impl Iterator for Claims<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.first.is_none() && !self.is_over() {
            self.first = self.parts[(self.thread + self.emptied) % self.parts.len()].0.claim(self.emptied == 0);
            match self.first {
                Some(_) => (self.count, self.emptied_at_claim) = (self.count + 1, self.emptied),
                None => self.emptied += 1,
            }
        }
        self.first.take()
    }
}

impl JobBoard {
    fn work(&self, thread: usize) {
        let mut claims = Claims::new(&self.parts, thread);
        claims.first = claims.next();
        if claims.first.is_none() {
            return;
        }
        // Unwinding would free a job that other threads are running, or leave its poster waiting for ever.
        let abort = Finally(|| std::process::abort());
        // SAFETY: the first claim acquires the poster's writes, and `ThreadPool::run_claims` keeps the job alive and posts no
        // other until all its tasks are counted as finished, which needs the store below.
        let job = unsafe { *self.job.load(Relaxed) };
        lookahead::begin_job();
        SCRATCH.with_borrow_mut(|scratch| job(&mut claims, scratch));
        assert!(claims.first.is_none() && claims.is_over(), "a job left tasks undone");
        std::mem::forget(abort);
        let CachePadded(finished) = &self.finished[thread];
        finished.store(finished.load(Relaxed).wrapping_add(claims.count), Release);
    }

    fn finished(&self) -> usize {
        self.finished.iter().fold(0, |all, CachePadded(own)| all.wrapping_add(own.load(Acquire)))
    }

    fn run_worker(&self, thread: usize) {
        let CachePadded(own) = &self.parts[thread];
        while !self.stopping.load(SeqCst) {
            let seen = self.posted.load(SeqCst);
            if !Part::range(own.0.load(Relaxed)).is_empty() {
                self.work(thread);
            }
            // A job with no part for this worker resets its spin too. Otherwise each such job would have to wake it in
            // vain.
            let wanted = || self.posted.load(SeqCst) != seen || self.stopping.load(SeqCst);
            if !spin_until(wanted) {
                let sleep_lock = self.sleep_lock.lock().unwrap_or_else(PoisonError::into_inner);
                self.sleepers.fetch_add(1, SeqCst);
                drop(self.wakeup.wait_while(sleep_lock, |()| !wanted()));
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            // Taking the lock waits for a worker that has checked for jobs but is not yet asleep.
            drop(self.sleep_lock.lock());
            self.wakeup.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_the_workers_are_awake_or_asleep() {
        [1, 2, 3, 4, 17].into_iter().for_each(every_task_runs_once);
    }

    fn every_task_runs_once(threads: usize) {
        let pool = ThreadPool::new(threads).unwrap();
        let check = |tasks: usize| {
            let runs: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, |index, _| _ = runs[index].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
        };
        for _ in 0..20 {
            (0..200).for_each(check);
            std::thread::sleep(3 * SPIN);
            check(9);
        }
    }

    #[test]
    fn workers_that_slept_join_the_next_job() {
        let (pool, arrived, start) = (ThreadPool::new(5).unwrap(), AtomicUsize::new(0), Instant::now());
        std::thread::sleep(30 * SPIN);
        pool.run(5, |_, _| {
            arrived.fetch_add(1, SeqCst);
            while arrived.load(SeqCst) < 5 {
                assert!(start.elapsed() < Duration::from_secs(60), "a worker is still asleep");
                std::thread::yield_now();
            }
        });
    }

    #[test]
    fn a_thread_takes_its_own_part_from_the_front_and_the_others_from_the_back() {
        let parts =
            [0..2, 2..2, 2..5, 5..7].map(|part: Range<usize>| CachePadded(Part(AtomicU64::new(Part::bits(part)))));
        let (mut third, first) = (Claims::new(&parts, 2), Claims::new(&parts, 0));
        assert_eq!(Vec::from_iter(third.by_ref().take(4)), [2, 3, 4, 6]);
        assert_eq!(Vec::from_iter(first), [0, 1, 5]);
        assert_eq!((third.next(), third.count), (None, 4));
    }

    #[test]
    fn a_worker_steals_from_its_neighbours_only_and_the_poster_from_all() {
        let own = |thread: usize| if [4, 8, 40].contains(&thread) { thread..thread + 1 } else { 0..0 };
        let parts = Vec::from_iter((0..64).map(|thread| CachePadded(Part(AtomicU64::new(Part::bits(own(thread)))))));
        assert_eq!(Vec::from_iter(Claims::new(&parts, 1)), [4, 8]);
        assert_eq!(Vec::from_iter(Claims::new(&parts, 0)), [40]);
    }
}
