//! What a record is answered with.

use futures::stream::BoxStream;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::api::tgi::{Answer, ErrorBody};
use crate::error::Error;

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
    /// A record's own fault becomes its reply. The server's going away fails the call, so that it is made again.
    pub(super) fn or_failure(reply: Result<Self, Error>, line: Option<u64>) -> Result<Self, Error> {
        reply.or_else(|error| {
            if matches!(error, Error::Incomplete | Error::Unavailable(_)) {
                return Err(error);
            }
            let mut failure = ErrorBody::of(&error);
            failure.error.insert_str(0, &line.map(|line| format!("line {line}: ")).unwrap_or_default());
            Ok(Self::Failure(failure))
        })
    }
}
