//! Whether an engine has requests, and since when it has had none. Its model is loaded and unloaded by that.

use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::timeout;

#[derive(Clone)]
pub struct Activity(watch::Sender<State>);

#[derive(Clone, Copy)]
struct State {
    requests: usize,
    last_end: Instant,
}

/// The engine is busy while there is one of these.
pub(crate) struct Open(Activity);

impl Default for Activity {
    fn default() -> Self {
        Self(watch::Sender::new(State { requests: 0, last_end: Instant::now() }))
    }
}

impl Activity {
    pub(crate) fn open(&self) -> Open {
        self.0.send_if_modified(|state| {
            state.requests += 1;
            state.requests == 1
        });
        Open(self.clone())
    }

    /// This is `None` while there are requests.
    pub fn idle_since(&self) -> Option<Instant> {
        Some(*self.0.borrow()).filter(|state| state.requests == 0).map(|state| state.last_end)
    }

    /// Waits until there is a request.
    pub async fn busy(&self) {
        _ = self.0.subscribe().wait_for(|state| state.requests > 0).await;
    }

    /// Waits until there has been no request for this `time`.
    pub async fn idle_for(&self, time: Duration) {
        let mut changes = self.0.subscribe();
        while let Ok(last_end) = changes.wait_for(|state| state.requests == 0).await.map(|state| state.last_end) {
            let left = time.saturating_sub(last_end.elapsed());
            if left.is_zero() || timeout(left, changes.changed()).await.is_err() {
                return;
            }
        }
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.0.send_if_modified(|state| {
            *state = State { requests: state.requests - 1, last_end: Instant::now() };
            state.requests == 0
        });
    }
}
