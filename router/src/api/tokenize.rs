//! The tokens that the model would read, without generating.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::api::openai::chat::ChatBody;
use crate::error::Error;
use crate::http::Body;
use crate::service::{Input, Service, Tokenized};

/// A body for `/generate` will do: its `parameters` are ignored.
#[derive(Deserialize, ToSchema)]
pub(crate) struct TokenizeBody {
    inputs: String,
    /// With false, the tokenizer adds no BOS or EOS.
    add_special_tokens: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct PlacedToken {
    id: u32,
    /// The input from `start` to `stop`. It is empty for a token that the tokenizer adds.
    text: String,
    /// The offset in UTF-8 bytes.
    start: usize,
    stop: usize,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ChatTokens {
    tokenize_response: Vec<PlacedToken>,
    templated_text: String,
}

fn placed(Tokenized { text, tokens }: &Tokenized) -> Vec<PlacedToken> {
    let placed = tokens.iter().map(|token| {
        let bytes = text.as_bytes().get(token.bytes.clone()).unwrap_or_default();
        let text = String::from_utf8_lossy(bytes).into_owned();
        PlacedToken { id: token.id, text, start: token.bytes.start, stop: token.bytes.end }
    });
    placed.collect()
}

/// Tokenize a text, however long it is.
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = TokenizeBody, responses(
    (status = 200, description = "The tokens, special ones included", body = [PlacedToken]),
))]
pub(super) async fn tokenize(State(service): State<Arc<Service>>, body: Body) -> Result<Json<Vec<PlacedToken>>, Error> {
    let TokenizeBody { inputs, add_special_tokens } =
        body.or_text_under("inputs", service.input_key.as_deref())?.parse()?;
    Ok(Json(placed(&service.tokenize(Input::Text(inputs), "inputs", add_special_tokens).await?)))
}

/// Write a chat out with the model's template, and tokenize it.
#[utoipa::path(post, path = "/chat_tokenize", tag = "TGI", request_body = ChatBody, responses(
    (status = 200, description = "The prompt and its tokens", body = ChatTokens),
))]
pub(super) async fn chat_tokenize(State(service): State<Arc<Service>>, body: Body) -> Result<Json<ChatTokens>, Error> {
    let (chat, add_special_tokens) = ChatBody::read(&body)?.into_prompt()?;
    drop(body);
    let tokenized = service.tokenize(Input::Chat(chat), "messages", add_special_tokens).await?;
    Ok(Json(ChatTokens { tokenize_response: placed(&tokenized), templated_text: tokenized.text }))
}
