//! A call's reply, from those of its records.

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use tracing::warn;

use super::reply::{Replies, Reply};
use super::table::Table;
use crate::error::Error;

/// A reply up to this size is sent whole, with a status that is true to its end. A longer one leaves in such parts.
const PART_BYTES: usize = 8 << 20;

pub(super) enum Layout {
    /// One JSON document.
    Alone,
    List,
    Lines,
    Table(Table),
}

struct Writer {
    layout: Layout,
    /// This is `None` once the replies have ended.
    replies: Option<Replies>,
    written: usize,
    failures: usize,
}

pub(super) async fn respond(layout: Layout, replies: Replies) -> Result<Response, Error> {
    let mut start = Vec::new();
    let kind = match &layout {
        Layout::Alone => "application/json",
        Layout::List => {
            start.push(b'[');
            "application/json"
        }
        Layout::Lines => "application/jsonlines",
        Layout::Table(table) => {
            table.write_header(&mut start);
            "text/csv; charset=utf-8"
        }
    };
    let mut writer = Writer { layout, replies: Some(replies), written: 0, failures: 0 };
    let first = writer.fill(start).await?;
    if writer.replies.is_none() {
        return Ok(([(CONTENT_TYPE, kind)], first).into_response());
    }
    // An error now breaks the connection, which the caller cannot take for a whole reply.
    let rest = stream::try_unfold(writer, async |mut writer| match writer.replies {
        Some(_) => writer.fill(Vec::new()).await.map(|part| Some((part, writer))),
        None => Ok(None),
    });
    Ok(([(CONTENT_TYPE, kind)], Body::from_stream(stream::iter([Ok(first)]).chain(rest))).into_response())
}

impl Writer {
    async fn fill(&mut self, mut part: Vec<u8>) -> Result<Vec<u8>, Error> {
        while let Some(replies) = self.replies.as_mut().filter(|_| part.len() < PART_BYTES) {
            match replies.next().await.transpose()? {
                Some(reply) => self.write(&mut part, &reply),
                None => self.finish(&mut part),
            }
        }
        Ok(part)
    }

    fn write(&mut self, to: &mut Vec<u8>, reply: &Reply) {
        let json = |to: &mut Vec<u8>| serde_json::to_writer(to, reply).expect("replies are plain data");
        match &self.layout {
            Layout::Table(table) => table.write(to, reply),
            Layout::List => {
                to.extend((self.written > 0).then_some(b','));
                json(to);
            }
            Layout::Alone | Layout::Lines => {
                json(to);
                to.push(b'\n');
            }
        }
        self.written += 1;
        self.failures += usize::from(matches!(reply, Reply::Failure(_)));
    }

    fn finish(&mut self, to: &mut Vec<u8>) {
        self.replies = None;
        if matches!(self.layout, Layout::List) {
            to.extend(b"]\n");
        }
        if self.failures > 0 {
            warn!("{} of a call's {} records failed; the reply has an `error` for each", self.failures, self.written);
        }
    }
}
