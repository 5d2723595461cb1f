//! Why a request got no answer. Each API renders it in its own shape.

use std::fmt::Display;
use std::ops::RangeBounds;

use penstock_protocol::LoadError;
use penstock_scheduler::{Failure, GrammarError};
use penstock_tokenizer::{LanguageError, TemplateError};

/// A parser quotes what it refuses, which may be megabytes.
const LONGEST_REASON: usize = 400;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The request is wrong before any field is looked at.
    #[error("{reason}")]
    Rejected { kind: Rejection, reason: String },
    #[error("`{field}` {reason}")]
    Invalid { field: String, reason: String },
    /// The prompt, or the prompt with its output, is longer than the server takes.
    #[error("{reason}")]
    TooLong { field: &'static str, reason: String, overflow: Option<Overflow> },
    #[error("{0}")]
    Template(String),
    #[error("Model is overloaded")]
    Overloaded,
    /// A limit that the text names has no room for the request now. Asking again later may help.
    #[error("{0}")]
    Busy(String),
    #[error("Request failed during generation: {0}")]
    Generation(String),
    /// The request's own grammar or bans left no token to go on with. Asking again would not help.
    #[error("Request failed during generation: {0}")]
    DeadEnd(String),
    #[error("Incomplete generation")]
    Incomplete,
    /// The server is going away. Another may answer.
    #[error("{0}")]
    Unavailable(String),
}

/// A prompt that alone is too long to generate from. Each API has set words for that, which its clients look for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overflow {
    pub tokens: usize,
    /// A prompt that is far too long is not counted to its end.
    pub is_exact: bool,
    pub limit: usize,
}

/// What is wrong with a request as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    Malformed,
    Unauthorized,
    Forbidden,
    NotFound,
    UnknownModel,
    MethodNotAllowed,
    NotAcceptable,
    TooSlow,
    TooLarge,
    UnsupportedMediaType,
    /// The client asks for a protocol that the server does not speak.
    OtherProtocol,
}

impl Rejection {
    pub(crate) fn because(self, reason: impl Into<String>) -> Error {
        Error::Rejected { kind: self, reason: reason.into() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let cause = failure.to_string();
        match failure {
            Failure::Grammar(GrammarError::OutOfMemory) => Self::Busy(cause),
            _ if failure.is_caused_by_request() => Self::DeadEnd(cause),
            _ => Self::Generation(cause),
        }
    }
}

/// Work on a blocking thread has panicked, or the runtime is shutting down.
impl From<tokio::task::JoinError> for Error {
    fn from(_: tokio::task::JoinError) -> Self {
        Self::Incomplete
    }
}

impl From<TemplateError> for Error {
    fn from(TemplateError(cause): TemplateError) -> Self {
        Self::Template(cause)
    }
}

impl From<LanguageError> for Error {
    fn from(LanguageError { field, reason }: LanguageError) -> Self {
        // `Error::invalid` would cut the list of codes short.
        Self::Invalid { field, reason }
    }
}

impl From<tokenizers::Error> for Error {
    fn from(error: tokenizers::Error) -> Self {
        Self::Generation(format!("the tokenizer cannot decode the output: {error}"))
    }
}

impl Error {
    /// `reason` goes on from the field's name: "must be positive".
    pub(crate) fn invalid(field: impl Into<String>, reason: impl AsRef<str>) -> Self {
        Self::Invalid { field: field.into(), reason: format!("{:.LONGEST_REASON$}", reason.as_ref()) }
    }

    /// Makes the error for a body that cannot be parsed.
    pub(crate) fn malformed(reason: impl Into<String>) -> Self {
        Rejection::Malformed.because(reason)
    }

    /// Makes the error for an option that is not implemented and would change the result.
    pub(crate) fn unsupported(field: &str) -> Self {
        Self::invalid(field, "is not supported on this route; leave it out")
    }

    /// Makes the error for an adapter that cannot be served as it is on the disk.
    pub(crate) fn of_adapter(LoadError { cause, remedy }: &LoadError) -> Self {
        Self::Invalid { field: "model".into(), reason: format!("names an adapter that is refused: {cause}\n{remedy}") }
    }

    /// Renames the field at fault, for an API that has its own name for it.
    pub(crate) fn renaming(self, usual: &str, own: &'static str) -> Self {
        match self {
            Self::Invalid { field, reason } if field == usual => Self::Invalid { field: own.into(), reason },
            Self::Template(cause) if usual == "messages" => Self::invalid(own, format!("cannot be used: {cause}")),
            other => other,
        }
    }

    /// The `err` label of the failure counter.
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Rejected { .. } | Self::Invalid { .. } | Self::TooLong { .. } => "validation",
            Self::Template(_) => "template",
            Self::Overloaded | Self::Busy(_) => "overloaded",
            Self::Generation(_) | Self::DeadEnd(_) => "generation",
            Self::Incomplete | Self::Unavailable(_) => "incomplete",
        }
    }
}

/// Refuses a `value` that is given and lies outside `range`. `rule` completes "must be".
pub(crate) fn require<T: Display + PartialOrd>(
    field: &str,
    value: Option<T>,
    range: impl RangeBounds<T>,
    rule: impl Display,
) -> Result<(), Error> {
    refuse(field, value.filter(|value| !range.contains(value)), rule)
}

/// Refuses a `value` that is given. `rule` completes "must be".
pub(crate) fn refuse(field: &str, value: Option<impl Display>, rule: impl Display) -> Result<(), Error> {
    value.map_or(Ok(()), |value| Err(Error::invalid(field, format!("must be {rule}. Given: {value}"))))
}
