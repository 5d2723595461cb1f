//! The channel to each request's client. They can be reached without the step loop, which may be stuck in a step.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use penstock_scheduler::{Event, RequestId};
use tokio::sync::mpsc::Sender;

use crate::budget::Held;
use crate::error::Error;

/// A client that keeps up may be a step's tokens behind, so only whole multiples of this many are counted.
const COUNTED_EVENTS: usize = 256;

#[derive(Default)]
pub(super) struct Clients(Mutex<State>);

#[derive(Default)]
struct State {
    clients: HashMap<RequestId, Client>,
    /// Once it is set, every new request fails with it.
    aborted: Option<Error>,
}

struct Client {
    /// The channel's last slot is kept for an error.
    events: Sender<Result<Event, Error>>,
    /// The memory of the events in the channel.
    unread: Option<Held>,
    last_token: Option<Instant>,
}

impl Clients {
    /// After [`Clients::abort_all`] it fails the request instead, and returns false.
    pub(super) fn add(&self, id: RequestId, events: Sender<Result<Event, Error>>, unread: Option<Held>) -> bool {
        let mut state = self.0.lock();
        match &state.aborted {
            Some(error) => _ = events.try_send(Err(error.clone())),
            None => _ = state.clients.insert(id, Client { events, unread, last_token: None }),
        }
        state.aborted.is_none()
    }

    pub(super) fn remove(&self, id: RequestId) {
        self.0.lock().clients.remove(&id);
    }

    pub(super) fn fail(&self, id: RequestId, error: Error) {
        if let Some(client) = self.0.lock().clients.remove(&id) {
            _ = client.events.try_send(Err(error));
        }
    }

    /// Returns how many requests there were.
    pub(super) fn fail_all(&self, error: &Error) -> usize {
        let mut state = self.0.lock();
        let count = state.clients.len();
        state.clients.drain().for_each(|(_, client)| _ = client.events.try_send(Err(error.clone())));
        count
    }

    /// Fails every request, and all that come later. Returns how many there were.
    pub(super) fn abort_all(&self, error: Error) -> usize {
        self.0.lock().aborted.get_or_insert(error.clone());
        self.fail_all(&error)
    }

    /// Sends each event to its client, and reports each request's inter-token latency, which is that of its first
    /// choice. Returns the requests that it has failed because their clients are too far behind.
    pub(super) fn deliver(
        &self,
        events: Vec<(RequestId, Event)>,
        mut record_latency: impl FnMut(Duration),
    ) -> Vec<RequestId> {
        let (mut state, now, mut behind) = (self.0.lock(), Instant::now(), Vec::new());
        for (id, event) in events {
            let Some(Client { events, unread, last_token }) = state.clients.get_mut(&id) else { continue };
            if let Err(error) = make_room(events, unread, &event) {
                _ = events.try_send(Err(error));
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

/// Fails if a client that has so many `events` to read, in `unread` memory, can get no further `event`.
fn make_room(events: &Sender<Result<Event, Error>>, unread: &mut Option<Held>, event: &Event) -> Result<(), Error> {
    if events.capacity() <= 1 {
        return Err(Error::DeadEnd("the request's output was left unread for more than --max-unread-tokens".into()));
    }
    let (Some(unread), Event::Token { sampled, .. }) = (unread, event) else { return Ok(()) };
    let count = (events.max_capacity() - events.capacity()) / COUNTED_EVENTS * COUNTED_EVENTS;
    unread.resize(count * (size_of::<Result<Event, Error>>() + size_of_val(&sampled.top[..])))
}
