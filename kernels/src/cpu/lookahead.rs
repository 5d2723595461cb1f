//! Lets a waiting thread prefetch the weights that it will probably read next.
//!
//! In decoding each thread is bound by its own core's bandwidth, so time at a barrier or beside a serial operation is
//! lost for good. Steps repeat, so a thread remembers where its next job began after each of its jobs, as a correlation
//! prefetcher does. A wrong guess changes no result.

use std::cell::RefCell;

use super::memory::CACHE_LINE;
use super::simd::prefetch_far;

/// The entries of a thread's table. Two matrices may share one, which only spoils a guess.
const ENTRIES: usize = 1 << 13;
/// What is prefetched must stay in the second-level cache beside the activations.
const MOST_BYTES: usize = 256 << 10;
/// The lines of each stream between two looks at whether the wait is over.
const LINES_A_TURN: usize = 2;

/// Equal runs of weights that follow each other, and that a task reads side by side.
#[derive(Clone, Copy, Default)]
struct Streams {
    start: usize,
    bytes: u32,
    count: u32,
}

struct Lookahead {
    /// By a hash of where one job began, the first streams of the job after it.
    successors: Vec<Streams>,
    /// The entry of the latest job.
    latest: usize,
    is_new_job: bool,
    next: Streams,
    /// The bytes of each of the next streams that are prefetched, and that are to be.
    done: usize,
    wanted: usize,
}

thread_local! {
    static LOOKAHEAD: RefCell<Lookahead> = RefCell::new(Lookahead {
        successors: vec![Streams::default(); ENTRIES],
        latest: 0,
        is_new_job: false,
        next: Streams::default(),
        done: 0,
        wanted: 0,
    });
}

pub(super) fn begin_job() {
    LOOKAHEAD.with_borrow_mut(|it| it.is_new_job = true);
}

/// Notes that a task is about to read `count` streams of `len` words, from the start of `weights` on.
pub(super) fn note_streams(weights: &[f32], len: usize, count: usize) {
    LOOKAHEAD.with_borrow_mut(|it| {
        if std::mem::take(&mut it.is_new_job) {
            let (start, bytes) = (weights.as_ptr().addr(), (len * size_of::<f32>()) as u32);
            it.successors[it.latest] = Streams { start, bytes, count: count as u32 };
            it.latest = ((start as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - ENTRIES.ilog2())) as usize;
            it.next = it.successors[it.latest];
            (it.done, it.wanted) = (0, (it.next.bytes as usize).min(MOST_BYTES / it.next.count.max(1) as usize));
        }
    });
}

/// Prefetches a few lines, and returns whether there were any left.
pub(super) fn prefetch_some() -> bool {
    LOOKAHEAD.with_borrow_mut(|it| {
        let Streams { start, bytes, count } = it.next;
        let lines = it.done..it.wanted.min(it.done + LINES_A_TURN * CACHE_LINE);
        for stream in 0..count as usize {
            for line in lines.clone().step_by(CACHE_LINE) {
                prefetch_far(std::ptr::without_provenance(start + stream * bytes as usize + line));
            }
        }
        it.done = lines.end;
        !lines.is_empty()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_a_repeated_step_a_thread_prefetches_the_start_of_its_next_job_and_then_stops() {
        let weights = vec![0.0; 3 << 10];
        let job = |index: usize| {
            begin_job();
            note_streams(&weights[index << 10..], 128, 4);
            // A job's later tasks are not remembered.
            note_streams(&weights[(index << 10) + 512..], 128, 4);
        };
        job(0);
        assert!(!prefetch_some());
        [1, 2, 0].into_iter().for_each(job);
        assert_eq!(LOOKAHEAD.with_borrow(|it| it.next.start), weights[1 << 10..].as_ptr().addr());
        let turns = std::iter::repeat_with(prefetch_some).take_while(|&more| more).count();
        assert_eq!(turns * LINES_A_TURN * CACHE_LINE, 128 * size_of::<f32>());
    }
}
