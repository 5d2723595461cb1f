//! Prefetches a task's KV cache pages a tile ahead of the matmuls that read them.
//!
//! A processor drops the prefetches of a burst, so the matmuls ask for a few lines in each of their steps.

use crate::cpu::kv_cache::KvLayout;
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::simd::{paced, prefetch_far};

/// This many pages are prefetched side by side, because scattered pages arrive sooner that way than one after another.
const TOGETHER: usize = 4;
/// How far prefetching may get ahead of its pace while no matmul runs, in bytes that the matmuls read.
const MOST_EARLY: isize = 16_384;

pub(super) struct Prefetcher<'a> {
    later: &'a mut dyn Iterator<Item = *const u8>,
    now: [*const u8; TOGETHER],
    /// The bytes of a page's keys and values, or none once there are no more pages.
    page_bytes: usize,
    /// The distance between neighbouring pages, if those are best read as one stream. Each of `now` then has every fourth
    /// line of that stream.
    neighbours: Option<usize>,
    /// How far from each of `now` prefetching has come, its stride, and where it ends.
    offset: usize,
    stride: usize,
    end: usize,
    /// The pages before `now`, and those that should be done by the time that the current tile is begun.
    done: usize,
    due: usize,
    /// The bytes that the matmuls have read since the last prefetch, and how many they read for each.
    read: isize,
    interval: isize,
}

impl<'a> Prefetcher<'a> {
    /// `pages` gives where each starts, in the order of their use.
    pub(super) fn new(pages: &'a mut dyn Iterator<Item = *const u8>, layout: &KvLayout) -> Self {
        let (now, page_bytes) = ([std::ptr::null(); TOGETHER], layout.scales_start());
        let neighbours = layout.isa().prefers_one_stream.then_some(layout.page_bytes());
        let [offset, stride, end, done, due] = [0; 5];
        let mut ahead =
            Self { later: pages, now, page_bytes, neighbours, offset, stride, end, done, due, read: 0, interval: 0 };
        ahead.take_pages();
        ahead
    }

    /// Catches up with a tile of so many `pages`, which the matmuls will read so many `times`.
    pub(super) fn begin_tile(&mut self, pages: usize, times: usize) {
        (self.due, self.read, self.interval) =
            (self.due + pages, self.read.min(0), (times * TOGETHER * CACHE_LINE) as isize);
        while self.done < self.due && self.page_bytes > 0 {
            while self.offset < self.end {
                self.fetch_lines();
            }
            self.keep_up();
        }
    }

    /// Keeps pace with a matmul that reads this many `bytes`, which are at most a line for each page.
    #[inline(always)]
    pub(super) fn fetch(&mut self, bytes: usize) {
        self.read += bytes as isize;
        if self.read >= self.interval && self.offset < self.end {
            self.read -= self.interval;
            self.fetch_lines();
        }
    }

    /// Keeps the memory busy between two matmuls. The next one then prefetches that much less.
    #[inline(always)]
    pub(super) fn fetch_early(&mut self) {
        if self.read > -MOST_EARLY && self.offset < self.end {
            self.read -= self.interval;
            self.fetch_lines();
        }
    }

    /// Whether the matmuls read each page so few times that they wait for memory.
    pub(super) fn is_hurried(&self) -> bool {
        self.interval as usize <= 2 * TOGETHER * CACHE_LINE
    }

    /// Moves on if the current pages are done. That is a function call, so it belongs where no sums are in registers.
    #[inline(always)]
    pub(super) fn keep_up(&mut self) {
        if self.offset >= self.end && self.page_bytes > 0 {
            self.done += TOGETHER;
            self.take_pages();
        }
    }

    #[inline(always)]
    fn fetch_lines(&mut self) {
        self.now.iter().for_each(|start| prefetch_far(start.wrapping_add(self.offset)));
        // Even a matmul's steps are a burst while their own lines are in the processor's cache.
        self.offset = paced(self.offset + self.stride);
    }

    fn take_pages(&mut self) {
        self.offset = 0;
        let Some(first) = self.later.next() else {
            (self.page_bytes, self.end) = (0, 0);
            return;
        };
        // Prefetching a line twice costs nothing, so the first page stands in for any that are missing.
        self.now = std::array::from_fn(|index| if index == 0 { first } else { self.later.next().unwrap_or(first) });
        // Any scales follow the values.
        self.now.iter().for_each(|start| prefetch_far(start.wrapping_add(self.page_bytes)));
        let apart = |bytes: usize| std::array::from_fn(|index| first.wrapping_add(index * bytes));
        (self.now, self.stride, self.end) = match self.neighbours.filter(|&bytes| self.now == apart(bytes)) {
            Some(bytes) => (apart(CACHE_LINE), TOGETHER * CACHE_LINE, TOGETHER * bytes),
            None => (self.now, CACHE_LINE, self.page_bytes),
        };
    }
}
