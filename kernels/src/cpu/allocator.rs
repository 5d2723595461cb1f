//! Makes glibc's allocator give freed memory back to the system.
//!
//! It has a heap for each of many threads, and each keeps the most that it ever needed. So large jobs that run one at a
//! time, on whichever thread is free, would come to take the memory of all of them together.

/// Has large blocks unmapped, and a heap's free end cut off, as soon as they are freed. By default both limits rise with
/// the blocks that the process uses, to 32 and 64 MiB.
pub fn free_large_blocks_at_once() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)] {
        // SAFETY: It takes no pointer, and these parameters only choose where later blocks come from and go.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

/// Gives back the free pages in the middle of every heap. It may block for milliseconds.
pub fn trim() {
    // SAFETY: It takes no pointer, locks each heap in turn, and touches only blocks that are free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
