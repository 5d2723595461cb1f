//! A reply that is built up in named events, as Anthropic's and the Responses API's are. The whole reply is what the
//! events add up to, so the two cannot differ.

use axum::response::sse::Event;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::sse::LONGEST_SILENCE;
use super::{Answered, Timing, event_stream};
use crate::error::Error;
use crate::service::{Delta, Generation};

/// Encodes a generation with one choice as server-sent events.
pub(crate) trait EventEncoder: Send + 'static {
    type Reply: Serialize;

    /// Sends a stream's first events. Unless the request has waited long in the queue, it is known by then how much of
    /// the prompt was cached.
    fn begin(&mut self, generation: &Generation, events: &mut Events);

    /// Sends an event that adds nothing. Some clients time the gaps between events, and never see a comment.
    fn keep_alive(&mut self, events: &mut Events);

    fn encode(&mut self, generation: &Generation, delta: Delta, events: &mut Events);

    fn fail(&mut self, error: &Error, events: &mut Events);

    fn whole(self) -> Self::Reply;
}

pub(crate) struct Events {
    /// The events that have not been sent yet. A reply that is not streamed keeps none.
    waiting: Option<Vec<Event>>,
    pub(crate) sent: usize,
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
}

pub(crate) async fn encode_reply<E: EventEncoder>(
    mut encoder: E,
    mut generation: Generation,
    timing: Timing,
    streams: bool,
) -> Result<Answered<E::Reply>, Error> {
    generation.count_text();
    let mut events = Events { waiting: streams.then(Vec::new), sent: 0 };
    if !streams {
        while let Some(delta) = generation.next().await? {
            encoder.encode(&generation, delta, &mut events);
        }
        return Ok(Answered::Whole(timing.headers(&[generation]), encoder.whole()));
    }
    let batches = stream::unfold((encoder, generation, events), |(mut encoder, mut generation, mut events)| async {
        // A delta may give no event, as in a thought that is hidden, so the time runs from the last event.
        let (sent, deadline) = (events.sent, Instant::now() + LONGEST_SILENCE);
        while events.sent == sent {
            let next = match timeout_at(deadline, generation.next()).await {
                Ok(next) => Some(next.transpose()?),
                Err(_) => None,
            };
            if events.sent == 0 {
                encoder.begin(&generation, &mut events);
            }
            match next {
                Some(Ok(delta)) => encoder.encode(&generation, delta, &mut events),
                Some(Err(error)) => encoder.fail(&error, &mut events),
                None => encoder.keep_alive(&mut events),
            }
        }
        Some((stream::iter(events.waiting.replace(Vec::new()).unwrap_or_default()), (encoder, generation, events)))
    });
    Ok(Answered::Stream(event_stream(&timing, batches.flatten())))
}
