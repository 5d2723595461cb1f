//! The envelope of OpenAI's replies, whole or streamed, and its errors.

use axum::http::StatusCode;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::Error;
use crate::generation::Generation;
use crate::http::{Timing, event, event_stream, refusal};
use crate::output::{Ending, Piece};

#[derive(Serialize, ToSchema)]
pub(crate) struct Reply<Choice> {
    #[serde(flatten)]
    pub(super) stamp: Stamp,
    pub(super) choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) usage: Option<Usage>,
}

/// A chunk of a stream that ends with its usage. Until then that is null.
#[derive(Serialize)]
struct UsageToCome<Choice> {
    #[serde(flatten)]
    reply: Reply<Choice>,
    usage: (),
}

/// What every chunk of a reply repeats.
#[derive(Clone, Serialize, ToSchema)]
pub(super) struct Stamp {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    system_fingerprint: &'static str,
}

impl Stamp {
    pub(super) fn new(id_prefix: &str, object: &'static str, model: &str) -> Self {
        Self {
            id: format!("{id_prefix}-{:032x}", rand::random::<u128>()),
            object,
            created: chrono::Utc::now().timestamp(),
            model: model.to_owned(),
            system_fingerprint: concat!(env!("CARGO_PKG_VERSION"), "-native"),
        }
    }
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub(super) struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
}

impl Usage {
    pub(super) fn of(generations: &[Generation]) -> Self {
        generations.iter().fold(Self::default(), Self::plus)
    }

    fn plus(mut self, generation: &Generation) -> Self {
        self.prompt_tokens += generation.input_tokens;
        self.completion_tokens += generation.output_tokens;
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
        self.prompt_tokens_details.cached_tokens += generation.cached_tokens;
        self.completion_tokens_details.reasoning_tokens += generation.reasoning_tokens;
        self
    }
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = OpenAiFinishReason)]
pub(super) enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

impl From<Ending> for FinishReason {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::EndToken | Ending::StopString => Self::Stop,
            Ending::Length => Self::Length,
            Ending::Calls => Self::ToolCalls,
        }
    }
}

pub(super) struct Streaming {
    pub(super) stamp: Stamp,
    pub(super) timing: Timing,
    pub(super) usage: bool,
}

impl Streaming {
    /// Sends the choice that `render` makes of each piece as a chunk. It is given the index of the piece's input.
    pub(super) fn reply<Choice: Serialize>(
        self,
        generations: Vec<Generation>,
        mut render: impl FnMut(usize, &Generation, Piece) -> Choice + Send + 'static,
    ) -> Response {
        let next =
            |(input, mut generation): (usize, Generation)| async move { (generation.next().await, input, generation) };
        let waiting: stream::FuturesUnordered<_> = generations.into_iter().enumerate().map(next).collect();
        let (stamp, with_usage) = (self.stamp, self.usage);
        let chunk = move |choices: Vec<Choice>, usage: Option<Usage>| {
            let reply = Reply { stamp: stamp.clone(), choices, usage };
            if with_usage && usage.is_none() { event(&UsageToCome { reply, usage: () }) } else { event(&reply) }
        };
        let (mut waiting, mut usage, mut done) = (waiting, Usage::default(), false);
        let batches = stream::poll_fn(move |context| {
            let events: Vec<Event> = match std::task::ready!(waiting.poll_next_unpin(context)) {
                Some((Ok(Some(piece)), input, generation)) => {
                    let choice = render(input, &generation, piece);
                    waiting.push(next((input, generation)));
                    vec![chunk(vec![choice], None)]
                }
                Some((Ok(None), _, generation)) => {
                    usage = usage.plus(&generation);
                    Vec::new()
                }
                Some((Err(error), ..)) => {
                    waiting.clear();
                    vec![event(&ErrorBody::of(&error))]
                }
                None if std::mem::replace(&mut done, true) => return None.into(),
                None => {
                    let totals = with_usage.then(|| chunk(Vec::new(), Some(usage)));
                    totals.into_iter().chain([Event::default().data("[DONE]")]).collect()
                }
            };
            Some(stream::iter(events)).into()
        });
        event_stream(&self.timing, batches.flatten())
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = OpenAiError)]
pub(crate) struct ErrorBody {
    error: ErrorDetails,
}

#[derive(Serialize, ToSchema)]
struct ErrorDetails {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ErrorBody {
    fn of(error: &Error) -> Self {
        const INVALID: &str = "invalid_request_error";
        let (r#type, param, code) = match error {
            Error::Unreadable { status: StatusCode::UNAUTHORIZED, .. } => (INVALID, None, Some("invalid_api_key")),
            Error::Unreadable { .. } | Error::DeadEnd(_) => (INVALID, None, None),
            Error::Invalid { field, .. } => (INVALID, Some(field.as_str()), None),
            Error::TooLong { field, .. } => (INVALID, Some(*field), Some("context_length_exceeded")),
            Error::Template(_) => (INVALID, Some("messages"), None),
            Error::Overloaded => ("rate_limit_error", None, Some("rate_limit_exceeded")),
            Error::Generation(_) | Error::Incomplete | Error::Unavailable(_) => ("server_error", None, None),
        };
        Self { error: ErrorDetails { message: error.to_string(), r#type, param: param.map(str::to_owned), code } }
    }
}

pub(crate) struct Refusal(pub(crate) Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        refusal(self.0.status(), ErrorBody::of(&self.0))
    }
}
