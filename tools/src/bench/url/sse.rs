//! The server-sent events (SSE) of a response.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use sse_stream::{Error, Sse, SseByteStream};

use super::failure::{Cause, Failure};

const MAX_EVENT_BYTES: usize = 4 << 20;

#[derive(Debug, PartialEq)]
pub struct Event {
    /// It is empty for an ordinary event.
    pub name: String,
    pub data: String,
}

/// A field that SSE does not define fails the stream, since llama.cpp's server has reported errors in an `error:`
/// field.
pub fn events(chunks: impl Stream<Item = Result<Vec<u8>, Failure>>) -> impl Stream<Item = Result<Event, Failure>> {
    let pending_bytes = Arc::new(AtomicUsize::new(0));
    let counter = pending_bytes.clone();
    let bounded = move |chunk: Vec<u8>| match counter.fetch_add(chunk.len(), Ordering::Relaxed) {
        ..=MAX_EVENT_BYTES => Ok(Cursor::new(chunk)),
        _ => Err(Failure::new(Cause::BadEvent, format!("an event is longer than {} MiB", MAX_EVENT_BYTES >> 20))),
    };
    // One more line end completes a last event that lacks the blank line after it.
    let chunks = chunks.chain(stream::iter([Ok(b"\r".to_vec())])).map(move |chunk| chunk.and_then(&bounded));
    let failure = |error| match error {
        Error::Body(failure) => *failure.downcast().expect("the chunks fail only with a `Failure`"),
        malformed => Failure::new(Cause::BadEvent, malformed.to_string()),
    };
    SseByteStream::new(chunks).map_err(failure).try_filter_map(move |Sse { event, data, .. }| {
        pending_bytes.store(0, Ordering::Relaxed);
        let [name, data] = [event, data].map(|field| field.unwrap_or_default().trim().to_owned());
        future::ok((!data.is_empty() || name == "error").then_some(Event { name, data }))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(bytes: &[u8], chunk_size: usize) -> Result<Vec<Event>, Failure> {
        events(stream::iter(bytes.chunks(chunk_size).map(|chunk| Ok(chunk.to_vec())))).try_collect().await
    }

    #[tokio::test]
    async fn events_are_the_same_wherever_the_bytes_are_cut() {
        let stream =
            "\u{feff}data: é\r\n\r\n: ping\n\nid: 1\rdata:a\r\ndata: b\r\revent: error\n\ndata:\n\ndata: last\n";
        let expected = [("", "é"), ("", "a\nb"), ("error", ""), ("", "last")];
        for size in 1..=stream.len() {
            let events = read(stream.as_bytes(), size).await.unwrap();
            assert_eq!(events, expected.map(|(name, data)| Event { name: name.into(), data: data.into() }), "{size}");
        }
        assert_eq!(read(b"data: hal", 4).await.unwrap(), []);
    }

    #[tokio::test]
    async fn an_endless_event_and_an_unknown_field_fail_the_stream() {
        let endless = format!("data: {}", "x".repeat(MAX_EVENT_BYTES));
        for stream in [&endless, "error: no\n\ndata: [DONE]\n\n"] {
            assert_eq!(read(stream.as_bytes(), 1 << 16).await.unwrap_err().cause, Cause::BadEvent);
        }
    }
}
