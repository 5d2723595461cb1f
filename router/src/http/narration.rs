//! A reply that is built up in named events, as Anthropic's and the Responses API's are. The whole reply is what the
//! events add up to, so the two cannot differ.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Timing, event_stream};
use crate::error::Error;
use crate::generation::Generation;
use crate::output::Piece;

/// Tells of a generation with one choice.
pub(crate) trait Narrator: Send + 'static {
    /// Sends a stream's first events. By then the prompt is read, and it is known how much of it was cached.
    fn begin(&mut self, generation: &Generation, events: &mut Events);

    fn hear(&mut self, generation: &Generation, piece: Piece, events: &mut Events);

    fn fail(&mut self, error: &Error, events: &mut Events);

    fn whole(self) -> impl Serialize;
}

pub(crate) struct Events {
    /// Those that have not left yet. A whole reply keeps none.
    waiting: Option<Vec<Event>>,
    sent: usize,
}

impl Events {
    /// The event is named by the `type` in its data.
    pub(crate) fn send(&mut self, data: &impl Serialize) {
        #[derive(Deserialize)]
        struct Named<'a> {
            r#type: &'a str,
        }
        let Some(waiting) = &mut self.waiting else { return };
        let line = serde_json::to_string(data).expect("events are plain data with string keys");
        let named: Named = serde_json::from_str(&line).expect("events have a type");
        waiting.push(Event::default().event(named.r#type).data(&line));
        self.sent += 1;
    }

    pub(crate) fn sent(&self) -> usize {
        self.sent
    }
}

pub(crate) async fn narrate(
    mut narrator: impl Narrator,
    mut generation: Generation,
    timing: Timing,
    streams: bool,
) -> Result<Response, Error> {
    let mut events = Events { waiting: streams.then(Vec::new), sent: 0 };
    if !streams {
        while let Some(piece) = generation.next().await? {
            narrator.hear(&generation, piece, &mut events);
        }
        return Ok((timing.headers(&[generation]), Json(narrator.whole())).into_response());
    }
    let batches = stream::unfold((narrator, generation, events), |(mut narrator, mut generation, mut events)| async {
        let next = generation.next().await.transpose()?;
        if events.sent == 0 {
            narrator.begin(&generation, &mut events);
        }
        match next {
            Ok(piece) => narrator.hear(&generation, piece, &mut events),
            Err(error) => narrator.fail(&error, &mut events),
        }
        Some((stream::iter(events.waiting.replace(Vec::new())?), (narrator, generation, events)))
    });
    Ok(event_stream(&timing, batches.flatten()))
}

/// An id that no other reply or item has.
pub(crate) fn fresh_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", rand::random::<u128>())
}
