//! How many records are in the engine at once.

use std::sync::Arc;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::Service;

/// Records that may be answered ahead of a slow one, for each that is in the engine.
const AHEAD: usize = 4;

/// The places that the records of all calls share: half of the concurrent requests, so that others are not refused.
#[derive(Clone)]
pub(super) struct Share {
    places: Arc<Semaphore>,
    size: usize,
}

/// One call's way to those places. No more of its records wait for them than there are, so calls take turns.
pub(super) struct Window {
    share: Share,
    own: Semaphore,
}

impl Share {
    pub(super) fn of(service: &Service) -> Self {
        let size = (service.validator.limits.concurrent_requests / 2).clamp(1, Semaphore::MAX_PERMITS / AHEAD);
        Self { places: Arc::new(Semaphore::new(size)), size }
    }

    pub(super) fn window(&self) -> Window {
        Window { share: self.clone(), own: Semaphore::new(self.size) }
    }
}

impl Window {
    pub(super) async fn enter(&self) -> [Option<SemaphorePermit<'_>>; 2] {
        [self.own.acquire().await.ok(), self.share.places.acquire().await.ok()]
    }

    /// How many records are read before their turn, or kept until it.
    pub(super) fn reach(&self) -> usize {
        AHEAD * self.share.size
    }
}
