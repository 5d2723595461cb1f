//! One API key's windows in the KV cache, where each takes as much as thousands of tokens.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::Error;

/// How many finished recordings keep their last window in the prefix cache. Few recordings come twice, and a window that
/// takes an old one's blocks is spared their page faults.
const KEPT: usize = 4;

#[derive(Debug)]
pub(crate) struct WindowRoom {
    turns: Arc<Semaphore>,
    /// The hashes of finished recordings' last windows, oldest first.
    finished: Mutex<VecDeque<[u8; 32]>>,
}

impl WindowRoom {
    /// The KV cache holds so many `windows` at once.
    pub(crate) fn new(windows: usize) -> Self {
        Self { turns: Arc::new(Semaphore::new(windows.max(1))), finished: Mutex::default() }
    }

    /// Waits for room for one more window. If more were queued, they would evict a window between its passes.
    pub(crate) async fn turn(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.turns.clone().acquire_owned().await.or(Err(Error::Incomplete))
    }

    /// The window that a new recording's first may replace in the prefix cache.
    pub(crate) fn take_oldest(&self) -> Option<[u8; 32]> {
        let mut finished = self.finished.lock();
        if finished.len() > KEPT { finished.pop_front() } else { None }
    }

    pub(crate) fn finish(&self, last_window: [u8; 32]) {
        let mut finished = self.finished.lock();
        finished.retain(|hash| *hash != last_window);
        finished.push_back(last_window);
    }
}
