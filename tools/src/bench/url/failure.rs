//! Why a request failed.

use std::error::Error;

use penstock_protocol::LoadError;
use reqwest::Url;
use serde_json::Value;

use super::address::shown;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Cause {
    #[error("no connection")]
    Connection,
    #[error("HTTP {0}")]
    Status(u16),
    #[error("timed out")]
    Timeout,
    #[error("no event stream")]
    NoStream,
    #[error("unreadable event")]
    BadEvent,
    #[error("error event")]
    ErrorEvent,
    #[error("cut short")]
    CutShort,
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}: {detail}")]
pub struct Failure {
    pub cause: Cause,
    pub detail: String,
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        // The outer errors only say that a request failed, and quote its address.
        let error = error.without_url();
        let root = std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last();
        let cause = if error.is_connect() { Cause::Connection } else { Cause::CutShort };
        Self::new(cause, root.map(ToString::to_string).unwrap_or_default())
    }
}

impl Failure {
    pub fn new(cause: Cause, detail: impl Into<String>) -> Self {
        Self { cause, detail: detail.into() }
    }

    /// Takes the message from `body`, in whichever field this server puts it.
    pub fn from_body(cause: Cause, body: &str) -> Self {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        let places = ["/error/message", "/error", "/message", "/detail"];
        let message = places.iter().find_map(|place| json.pointer(place)?.as_str()).unwrap_or(body).trim();
        Self::new(cause, if message.is_empty() { "the server gave no reason" } else { message })
    }

    /// The fatal error for a failure that comes before anything is measured.
    pub fn at(self, url: &Url) -> LoadError {
        let remedy = match self.cause {
            Cause::Connection => "Check that the server is running, and the scheme, host and port of --url.",
            Cause::Status(300..=399) => "A redirect would be timed too, so give --url the address that it leads to.",
            Cause::Status(401 | 403) => "Give the server's key as --api-key or API_KEY.",
            Cause::Status(404 | 405) => {
                "Check the path of --url. Name the model with --model if the server lists none, and give --chat if it \
                 has only that route."
            }
            Cause::Status(400 | 413 | 422) | Cause::ErrorEvent => {
                "Check --model, and that --prompt-tokens and --output-tokens fit the server's limits."
            }
            Cause::Status(_) | Cause::CutShort => "See the server's log, and wait until it has loaded its model.",
            Cause::Timeout => "See the server's log, or raise --timeout.",
            Cause::NoStream | Cause::BadEvent => "Give --url an OpenAI-style server that can stream.",
        };
        LoadError::new(format!("{}: {self}", shown(url)), remedy)
    }
}
