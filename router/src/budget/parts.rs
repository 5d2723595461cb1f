//! The budget, and how it is divided.

use std::sync::Arc;

use super::held::{self, Holdings};
use super::unread::UnreadReplies;
use super::work::WorkQueue;

/// Its clones share the memory.
#[derive(Clone)]
pub struct Budget(pub(super) Arc<Parts>);

pub(super) struct Parts {
    pub(super) held: Holdings,
    pub(super) work: Arc<WorkQueue>,
    pub(super) unread: UnreadReplies,
}

impl Budget {
    /// At most `workers` large pieces of work run at once. Install the metrics' recorder first.
    pub fn new(bytes: usize, workers: usize) -> Self {
        metrics::gauge!("penstock_router_memory_limit_bytes").set(bytes as f64);
        metrics::counter!(held::REFUSALS).increment(0);
        let gauge = |part: &'static str| metrics::gauge!("penstock_router_memory_bytes", "part" => part);
        let waiting = metrics::gauge!("penstock_router_memory_waiting");
        Self::of(bytes, workers, [gauge("held"), gauge("work"), waiting])
    }

    /// Resolves once work that needed much memory has ended since it last did, so that the allocator can be trimmed.
    pub async fn much_is_freed(&self) {
        self.0.work.much_is_freed.notified().await;
    }

    /// Makes one that only limits the large pieces of work that run at once, for callers inside the process.
    pub(crate) fn unlimited(workers: usize) -> Self {
        Self::of(usize::MAX / 2, workers, std::array::from_fn(|_| metrics::Gauge::noop()))
    }

    fn of(bytes: usize, workers: usize, [held, work, waiting]: [metrics::Gauge; 3]) -> Self {
        Self(Arc::new(Parts {
            held: Holdings::new(bytes - bytes / 4, held),
            work: Arc::new(WorkQueue::new(bytes / 4, workers, work, waiting)),
            unread: UnreadReplies::default(),
        }))
    }
}
