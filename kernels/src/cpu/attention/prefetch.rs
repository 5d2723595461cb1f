//! Prefetches a task's KV cache pages some way ahead of the matmuls that read them.

use crate::cpu::memory::CACHE_LINE;
use crate::cpu::simd::prefetch_far;

/// This many pages are prefetched side by side, because scattered pages arrive sooner that way than one after another.
const TOGETHER: usize = 4;

pub(super) struct Prefetcher<'a, T> {
    later: &'a mut dyn Iterator<Item = *const T>,
    now: [*const T; TOGETHER],
    /// The bytes of a page, or none once there are no more pages.
    page_bytes: usize,
    /// How many bytes of each page of `now` have been prefetched.
    offset: usize,
    /// Whether the matmuls are reading pages for a second time, so that nothing needs a prefetch.
    pub(super) paused: bool,
}

impl<'a, T> Prefetcher<'a, T> {
    /// `pages` gives where each starts, in the order of their use.
    pub(super) fn new(pages: &'a mut dyn Iterator<Item = *const T>, page_len: usize) -> Self {
        let mut ahead = Self {
            later: pages,
            now: [std::ptr::null(); TOGETHER],
            page_bytes: page_len * size_of::<T>(),
            offset: 0,
            paused: false,
        };
        ahead.next_pages();
        ahead
    }

    /// Prefetches this many more values, or up to the end of the current pages.
    #[inline(always)]
    pub(super) fn fetch(&mut self, values: usize) {
        if self.paused {
            return;
        }
        let (mut offset, end) = (self.offset, self.page_bytes.min(self.offset + values / TOGETHER * size_of::<T>()));
        while offset < end {
            self.now.iter().for_each(|start| prefetch_far(start.cast::<u8>().wrapping_add(offset)));
            offset += CACHE_LINE;
        }
        self.offset = offset;
    }

    /// Moves on if the current pages are done. That is a function call, so it belongs where no sums are in registers.
    #[inline(always)]
    pub(super) fn keep_up(&mut self) {
        if self.offset >= self.page_bytes && self.page_bytes > 0 {
            self.next_pages();
        }
    }

    pub(super) fn fetch_pages(&mut self, pages: usize) {
        for _ in 0..pages.div_ceil(TOGETHER) {
            self.fetch(TOGETHER * self.page_bytes);
            self.keep_up();
        }
    }

    fn next_pages(&mut self) {
        match self.later.next() {
            // Prefetching a line twice costs nothing, so the first page stands in for any that are missing.
            Some(first) => {
                self.now =
                    std::array::from_fn(|index| if index == 0 { first } else { self.later.next().unwrap_or(first) })
            }
            None => self.page_bytes = 0,
        }
        self.offset = 0;
    }
}
