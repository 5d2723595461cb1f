//! The shapes of TGI's replies.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::openapi::{self, RefOr};
use utoipa::{IntoResponses, ToSchema};

use crate::error::Error;
use crate::generation::Generation;
use crate::http::{refusal, refusals};
use crate::output::{Ending, Output, Piece, Word};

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
    /// Only among `best_of_sequences`.
    #[serde(skip_serializing_if = "Option::is_none")]
    generated_text: Option<String>,
    finish_reason: Option<FinishReason>,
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
        let prefill = |Piece { word, .. }: &Piece| PrefillToken {
            id: word.id,
            text: word.text.clone(),
            logprob: Some(word.logprob).filter(|logprob| !logprob.is_nan()),
        };
        Self {
            generated_text: None,
            finish_reason: output.ending().map(FinishReason::from),
            generated_tokens: output.0.len(),
            seed: generation.seed,
            prefill: generation.scored_prompt.iter().map(prefill).collect(),
            tokens: output.0.iter().map(Token::chosen).collect(),
            best_of_sequences: Vec::new(),
            top_tokens: output.0.iter().filter(|piece| !piece.top.is_empty()).map(Token::top).collect(),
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
    fn of(word: &Word) -> Self {
        Self { id: word.id, text: word.text.clone(), logprob: word.logprob, special: word.special }
    }

    /// Clients join these texts, so the last one ends where the output does: it may be inside the token.
    fn chosen(piece: &Piece) -> Self {
        let text = if piece.word.special { &piece.word.text } else { &piece.text };
        Self { text: text.clone(), ..Self::of(&piece.word) }
    }

    fn top(piece: &Piece) -> Vec<Self> {
        piece.top.iter().map(Self::of).collect()
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FinishReason {
    Length,
    EosToken,
    StopSequence,
}

impl From<Ending> for FinishReason {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Length => Self::Length,
            Ending::EndToken | Ending::Calls => Self::EosToken,
            Ending::StopString => Self::StopSequence,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct StreamEvent {
    /// From 1.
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
    pub(super) fn new(index: usize, piece: &Piece) -> Self {
        Self { index, token: Token::chosen(piece), top_tokens: Token::top(piece), generated_text: None, details: None }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct StreamDetails {
    finish_reason: FinishReason,
    generated_tokens: usize,
    seed: Option<u64>,
    input_length: usize,
}

impl StreamDetails {
    pub(super) fn new(generation: &Generation, ending: Ending) -> Self {
        let Generation { output_tokens: generated_tokens, seed, input_tokens: input_length, .. } = *generation;
        Self { finish_reason: ending.into(), generated_tokens, seed, input_length }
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
            Error::Unreadable { .. } => ("validation", ""),
            Error::Invalid { .. } | Error::TooLong { .. } => ("validation", "Input validation error: "),
            Error::Template(_) => ("template_error", ""),
            Error::Overloaded => ("overloaded", ""),
            Error::Generation(_) | Error::DeadEnd(_) => ("generation", ""),
            Error::Incomplete | Error::Unavailable(_) => ("incomplete_generation", ""),
        };
        Self { error: format!("{preface}{error}"), error_type }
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
        let status = match self.0 {
            Error::Unreadable { status, .. } => status,
            Error::Invalid { .. } | Error::TooLong { .. } | Error::Template(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Error::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            Error::Generation(_) | Error::DeadEnd(_) => StatusCode::FAILED_DEPENDENCY,
            Error::Incomplete | Error::Unavailable(_) => self.0.status(),
        };
        refusal(status, ErrorBody::of(&self.0))
    }
}

impl IntoResponses for Refusal {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        refusals::<ErrorBody>(&[
            (400, "The body is not a JSON object"),
            (422, "A field is wrong, too long or not supported"),
            (424, "The generation failed"),
            (500, "The generation broke off"),
        ])
    }
}
