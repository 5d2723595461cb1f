//! What a record is answered with.

use futures::stream::BoxStream;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::api::tgi::{Answer, ErrorBody};
use crate::budget::costs::json;
use crate::error::Error;

const LABEL_BYTES: usize = 64;

/// An error in it ends the call.
pub(super) type Replies = BoxStream<'static, Result<Reply, Error>>;

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Reply {
    /// An object whose first value is the text.
    Generated(Map<String, Value>),
    Pooled(Answer),
    OpenAi(Value),
    List(Vec<Reply>),
    Failure(ErrorBody),
}

impl Reply {
    /// About the memory that it takes.
    pub(super) fn memory(&self) -> usize {
        match self {
            Self::Generated(fields) => fields.values().map(json).sum(),
            Self::Pooled(Answer::Embedding(vector)) => size_of_val(&vector[..]),
            Self::Pooled(Answer::Embeddings(vectors)) => vectors.iter().map(|vector| size_of_val(&vector[..])).sum(),
            Self::Pooled(Answer::Label(_)) => LABEL_BYTES,
            Self::Pooled(Answer::Labels(labels)) => LABEL_BYTES * labels.len(),
            Self::Pooled(Answer::Rankings(rankings)) => LABEL_BYTES * rankings.iter().map(Vec::len).sum::<usize>(),
            Self::OpenAi(reply) => json(reply),
            Self::List(replies) => replies.iter().map(Self::memory).sum(),
            Self::Failure(failure) => failure.error.len(),
        }
    }

    /// A record's own fault becomes its reply. The server's being full or going away fails the call, so that it is made again.
    pub(super) fn or_failure(reply: Result<Self, Error>, line: Option<u64>) -> Result<Self, Error> {
        reply.or_else(|error| {
            if matches!(error, Error::Busy(_) | Error::Incomplete | Error::Unavailable(_)) {
                return Err(error);
            }
            let mut failure = ErrorBody::of(&error);
            failure.error.insert_str(0, &line.map(|line| format!("line {line}: ")).unwrap_or_default());
            Ok(Self::Failure(failure))
        })
    }
}
