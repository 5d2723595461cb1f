//! Tells the states of a batch apart without comparing them.

use std::sync::atomic::{AtomicU64, Ordering};

/// Batches of one revision are equal, so a GPU uploads a batch only once for all the layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Revision(u64);

impl Revision {
    /// One that no batch has had.
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
