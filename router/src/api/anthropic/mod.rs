//! Anthropic's Messages API.

mod error;
mod reply;
mod request;
mod turns;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

pub(crate) use self::error::ErrorBody;
use self::reply::{Reply, StreamEvent, Writer};
use self::request::{MessagesBody, Prompt};
use crate::error::Error;
use crate::http::{Body, Timing, encode_reply};
use crate::service::{GenerationRequest, Input, Service};

/// Write the assistant's next message.
#[utoipa::path(post, path = "/v1/messages", tag = "Anthropic", request_body = MessagesBody, responses(
    (status = 200, description = "The message, or with `stream` events named by their `type`", content(
        (Reply = "application/json"),
        (StreamEvent = "text/event-stream"),
    )),
))]
pub(crate) async fn messages(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Error> {
    let MessagesBody { prompt, options, params } = MessagesBody::read(&body)?;
    drop(body);
    let writer = Writer::new(service.name_for(options.model.as_deref()), prompt.hides_thinking());
    let (streams, settings) = (options.stream == Some(true), options.into_settings(params, &prompt)?);
    let chat = prompt.into_chat()?;
    let timing = Timing::start(&service, chat.characters());
    let generation = service.generate_one(GenerationRequest { inputs: vec![Input::Chat(chat)], settings }).await;
    let generation = generation.map_err(|error| error.renaming("stop", "stop_sequences"))?;
    Ok(encode_reply(writer, generation, timing, streams).await?.into_response())
}

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicTokenCount)]
pub(crate) struct TokenCount {
    input_tokens: usize,
}

/// Count the tokens of a prompt, however many they are.
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "Anthropic", request_body = Prompt, responses(
    (status = 200, description = "The count, with the system prompt and the tools", body = TokenCount),
))]
pub(crate) async fn count_tokens(State(service): State<Arc<Service>>, body: Body) -> Result<Json<TokenCount>, Error> {
    let chat = Prompt::read(&body)?.into_chat()?;
    drop(body);
    let tokenized = service.tokenize(Input::Chat(chat), "messages", None).await?;
    Ok(Json(TokenCount { input_tokens: tokenized.tokens.len() }))
}
