//! Who waits for each request. They can be reached without the loop, which may be stuck in a step.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use penstock_scheduler::{Event, RequestId};
use tokio::sync::{mpsc, oneshot};

use super::error::EngineError;

pub(super) enum Client {
    /// The channel's last place is kept for an error.
    Tokens {
        events: mpsc::Sender<Result<Event, EngineError>>,
        last_token: Option<Instant>,
    },
    Vectors(oneshot::Sender<Result<Vec<Vec<f32>>, EngineError>>),
}

impl Client {
    pub(super) fn of_tokens(events: mpsc::Sender<Result<Event, EngineError>>) -> Self {
        Self::Tokens { events, last_token: None }
    }

    fn fail(self, error: EngineError) {
        match self {
            Self::Tokens { events, .. } => _ = events.try_send(Err(error)),
            Self::Vectors(reply) => _ = reply.send(Err(error)),
        }
    }
}

#[derive(Default)]
pub(super) struct Clients(Mutex<Roll>);

#[derive(Default)]
struct Roll {
    waiting: HashMap<RequestId, Client>,
    dismissal: Option<EngineError>,
}

impl Clients {
    fn lock(&self) -> MutexGuard<'_, Roll> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After a dismissal it fails the client instead, and returns false.
    pub(super) fn admit(&self, id: RequestId, client: Client) -> bool {
        let mut roll = self.lock();
        match &roll.dismissal {
            Some(error) => client.fail(error.clone()),
            None => _ = roll.waiting.insert(id, client),
        }
        roll.dismissal.is_none()
    }

    pub(super) fn forget(&self, id: RequestId) {
        self.lock().waiting.remove(&id);
    }

    pub(super) fn fail(&self, id: RequestId, error: EngineError) {
        self.lock().waiting.remove(&id).into_iter().for_each(|client| client.fail(error.clone()));
    }

    pub(super) fn dismiss(&self, error: EngineError) -> usize {
        let mut roll = self.lock();
        let count = roll.waiting.len();
        roll.waiting.drain().for_each(|(_, client)| client.fail(error.clone()));
        roll.dismissal.get_or_insert(error);
        count
    }

    pub(super) fn give_vectors(&self, id: RequestId, vectors: Result<Vec<Vec<f32>>, EngineError>) {
        if let Some(Client::Vectors(reply)) = self.lock().waiting.remove(&id) {
            _ = reply.send(vectors);
        }
    }

    /// Tells `gap` the time between each two tokens of a request's first choice. Returns the requests whose readers are
    /// too far behind to be given more.
    pub(super) fn give_events(
        &self,
        events: impl Iterator<Item = (RequestId, Event)>,
        mut gap: impl FnMut(Duration),
    ) -> Vec<RequestId> {
        let (mut roll, now, mut behind) = (self.lock(), Instant::now(), Vec::new());
        for (id, event) in events {
            let Some(Client::Tokens { events, last_token }) = roll.waiting.get_mut(&id) else { continue };
            if events.capacity() <= 1 {
                _ = events.try_send(Err(EngineError::OutputUnread));
                roll.waiting.remove(&id);
                behind.push(id);
                continue;
            }
            if let Event::Token { choice: 0, .. } = event {
                last_token.replace(now).into_iter().for_each(|last| gap(now - last));
            }
            _ = events.try_send(Ok(event));
        }
        behind
    }
}
