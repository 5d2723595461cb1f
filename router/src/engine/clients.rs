//! The channel to each request's client. They can be reached without the step loop, which may be stuck in a step.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use penstock_scheduler::{Event, RequestId};
use tokio::sync::mpsc::Sender;

use super::error::EngineError;

#[derive(Default)]
pub(super) struct Clients(Mutex<State>);

#[derive(Default)]
struct State {
    clients: HashMap<RequestId, Client>,
    /// Once it is set, every new request fails with it.
    aborted: Option<EngineError>,
}

struct Client {
    /// The channel's last slot is kept for an error.
    events: Sender<Result<Event, EngineError>>,
    last_token: Option<Instant>,
}

impl Clients {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After [`Clients::abort_all`] it fails the request instead, and returns false.
    pub(super) fn add(&self, id: RequestId, events: Sender<Result<Event, EngineError>>) -> bool {
        let mut state = self.lock();
        match &state.aborted {
            Some(error) => _ = events.try_send(Err(error.clone())),
            None => _ = state.clients.insert(id, Client { events, last_token: None }),
        }
        state.aborted.is_none()
    }

    pub(super) fn remove(&self, id: RequestId) {
        self.lock().clients.remove(&id);
    }

    pub(super) fn fail(&self, id: RequestId, error: EngineError) {
        if let Some(client) = self.lock().clients.remove(&id) {
            _ = client.events.try_send(Err(error));
        }
    }

    /// Fails every request, and all that come later. Returns how many there were.
    pub(super) fn abort_all(&self, error: EngineError) -> usize {
        let mut state = self.lock();
        let count = state.clients.len();
        state.clients.drain().for_each(|(_, client)| _ = client.events.try_send(Err(error.clone())));
        state.aborted.get_or_insert(error);
        count
    }

    /// Sends each event to its client, and reports each request's inter-token latency, which is that of its first
    /// choice. Returns the requests that it has failed because their clients are too far behind.
    pub(super) fn deliver(
        &self,
        events: Vec<(RequestId, Event)>,
        mut record_latency: impl FnMut(Duration),
    ) -> Vec<RequestId> {
        let (mut state, now, mut behind) = (self.lock(), Instant::now(), Vec::new());
        for (id, event) in events {
            let Some(Client { events, last_token }) = state.clients.get_mut(&id) else { continue };
            if events.capacity() <= 1 {
                _ = events.try_send(Err(EngineError::OutputUnread));
                state.clients.remove(&id);
                behind.push(id);
                continue;
            }
            if let Event::Token { choice: 0, .. } = event {
                last_token.replace(now).into_iter().for_each(|last| record_latency(now - last));
            }
            _ = events.try_send(Ok(event));
        }
        behind
    }
}
