//! vLLM's forms of `/tokenize` and `/detokenize`.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::chat::read_chat;
use crate::api::routing::{Models, Purpose};
use crate::error::Error;
use crate::http::Body;
use crate::service::{Input, Service};

/// It has `prompt`, or else `messages` and the other fields of a chat completion.
#[derive(Deserialize, ToSchema)]
pub(crate) struct PromptToTokenize {
    prompt: Option<String>,
    /// Whether the tokenizer adds its BOS and EOS. By default it does, unless a chat template wrote the prompt.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct CountedTokens {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    /// With `return_token_strs`, each token as the vocabulary spells it.
    token_strs: Option<Vec<String>>,
}

pub(crate) async fn tokenize(service: &Service, body: Body) -> Result<CountedTokens, Error> {
    let PromptToTokenize { prompt, add_special_tokens, return_token_strs } = body.parse()?;
    let (input, field) = match prompt {
        Some(_) if body.has("messages") => return Err(Error::invalid("prompt", "cannot be combined with `messages`")),
        Some(text) => (Input::Text(text), "prompt"),
        None => (Input::Chat(read_chat(service, &body)?), "messages"),
    };
    drop(body);
    let tokenized = service.tokenize(input, field, add_special_tokens).await?;
    let tokens: Vec<u32> = tokenized.tokens.iter().map(|token| token.id).collect();
    let spell = |&token: &u32| service.validator.tokenizer.piece_of(token).unwrap_or_default();
    Ok(CountedTokens {
        count: tokens.len(),
        max_model_len: service.validator.limits.total_tokens,
        token_strs: (return_token_strs == Some(true)).then(|| tokens.iter().map(spell).collect()),
        tokens,
    })
}

#[derive(Deserialize, ToSchema)]
struct DetokenizeBody {
    tokens: Vec<u32>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Detokenized {
    prompt: String,
}

/// Turn token ids back into text.
#[utoipa::path(post, path = "/detokenize", tag = "OpenAI", request_body = DetokenizeBody, responses(
    (status = 200, description = "The text, with its special tokens", body = Detokenized),
))]
pub(crate) async fn detokenize(models: Models, body: Body) -> Result<Json<Detokenized>, Error> {
    let service = models.route_body(&body, Purpose::Any).await?;
    let DetokenizeBody { tokens } = body.parse()?;
    drop(body);
    Ok(Json(Detokenized { prompt: service.detokenize(tokens, "tokens").await? }))
}
