//! The shapes of TGI's replies.

use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::Error;
use crate::finish_reason::FinishReason;
use crate::service::{Delta, Generation, Output, OutputToken};

#[derive(Serialize, ToSchema)]
pub(crate) struct Generated {
    pub(super) generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) details: Option<Details>,
    /// Whether the output ended for its length.
    #[serde(skip)]
    pub(crate) is_cut: bool,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Details {
    /// This is only given among `best_of_sequences`.
    #[serde(skip_serializing_if = "Option::is_none")]
    generated_text: Option<String>,
    finish_reason: Option<TgiFinishReason>,
    generated_tokens: usize,
    seed: Option<u64>,
    prefill: Vec<PrefillToken>,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(no_recursion, required = false)]
    best_of_sequences: Vec<Details>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    top_tokens: Vec<Vec<Token>>,
}

impl Details {
    pub(super) fn new(generation: &Generation, output: &Output) -> Self {
        let prefill = |Delta { token, .. }: &Delta| PrefillToken {
            id: token.id,
            text: token.text.clone(),
            logprob: Some(token.logprob).filter(|logprob| !logprob.is_nan()),
        };
        Self {
            generated_text: None,
            finish_reason: output.finish_reason().map(TgiFinishReason::from),
            generated_tokens: output.0.len(),
            seed: generation.seed,
            prefill: generation.scored_prompt.iter().map(prefill).collect(),
            tokens: output.0.iter().map(Token::chosen).collect(),
            best_of_sequences: Vec::new(),
            top_tokens: output
                .0
                .iter()
                .filter(|delta| !delta.top.is_empty())
                .map(|it| Token::top(generation, it))
                .collect(),
        }
    }

    pub(super) fn with_losers(self, losers: impl Iterator<Item = (String, Self)>) -> Self {
        let details = |(text, details)| Self { generated_text: Some(text), ..details };
        Self { best_of_sequences: losers.map(details).collect(), ..self }
    }
}

#[derive(Serialize, ToSchema)]
struct PrefillToken {
    id: u32,
    text: String,
    logprob: Option<f32>,
}

#[derive(Serialize, ToSchema)]
struct Token {
    id: u32,
    text: String,
    logprob: f32,
    special: bool,
}

impl Token {
    fn of(token: &OutputToken) -> Self {
        Self { id: token.id, text: token.text.clone(), logprob: token.logprob, special: token.special }
    }

    /// Clients join these texts, so the last one ends where the output does: it may be inside the token.
    fn chosen(delta: &Delta) -> Self {
        let text = if delta.token.special { &delta.token.text } else { &delta.text };
        Self { text: text.clone(), ..Self::of(&delta.token) }
    }

    fn top(generation: &Generation, delta: &Delta) -> Vec<Self> {
        let top = delta.top.iter();
        top.map(|it| Self { id: it.id, text: generation.text_of(it.id), logprob: it.logprob, special: it.special })
            .collect()
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = FinishReason)]
enum TgiFinishReason {
    Length,
    EosToken,
    StopSequence,
}

impl From<FinishReason> for TgiFinishReason {
    fn from(finish_reason: FinishReason) -> Self {
        match finish_reason {
            FinishReason::Length => Self::Length,
            FinishReason::EndToken | FinishReason::ToolCalls => Self::EosToken,
            FinishReason::StopString => Self::StopSequence,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct StreamEvent {
    /// The count starts at 1.
    index: usize,
    token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    top_tokens: Vec<Token>,
    /// Null until the last event.
    pub(super) generated_text: Option<String>,
    pub(super) details: Option<StreamDetails>,
}

impl StreamEvent {
    pub(super) fn new(index: usize, generation: &Generation, delta: &Delta) -> Self {
        Self {
            index,
            token: Token::chosen(delta),
            top_tokens: Token::top(generation, delta),
            generated_text: None,
            details: None,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct StreamDetails {
    finish_reason: TgiFinishReason,
    generated_tokens: usize,
    seed: Option<u64>,
    input_length: usize,
}

impl StreamDetails {
    pub(super) fn new(generation: &Generation, finish_reason: FinishReason) -> Self {
        let Generation { output_tokens: generated_tokens, seed, input_tokens: input_length, .. } = *generation;
        Self { finish_reason: finish_reason.into(), generated_tokens, seed, input_length }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = TgiError)]
pub(crate) struct ErrorBody {
    pub(crate) error: String,
    /// Hugging Face's clients choose their exception class by it.
    error_type: &'static str,
}

impl ErrorBody {
    pub(crate) fn of(error: &Error) -> Self {
        let (error_type, preface) = match error {
            Error::Rejected { .. } => ("validation", ""),
            Error::Invalid { .. } | Error::TooLong { .. } => ("validation", "Input validation error: "),
            Error::Template(_) => ("template_error", ""),
            Error::Overloaded | Error::Busy(_) => ("overloaded", ""),
            Error::Generation(_) | Error::DeadEnd(_) => ("generation", ""),
            Error::Incomplete | Error::Unavailable(_) => ("incomplete_generation", ""),
        };
        Self { error: format!("{preface}{error}"), error_type }
    }
}

/// TGI has statuses of its own for a wrong field and for a failed generation.
pub(crate) fn status(error: &Error) -> StatusCode {
    match error {
        Error::Invalid { .. } | Error::TooLong { .. } | Error::Template(_) => StatusCode::UNPROCESSABLE_ENTITY,
        Error::Generation(_) | Error::DeadEnd(_) => StatusCode::FAILED_DEPENDENCY,
        _ => error.status(),
    }
}
