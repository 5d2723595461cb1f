//! Anthropic's Messages API.

mod error;
mod messages;
mod reply;
mod request;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use utoipa::ToSchema;

pub(crate) use self::error::{ErrorBody, Refusal};
use self::reply::{Reply, StreamEvent, Writer};
use self::request::{MessagesBody, Prompt};
use crate::Service;
use crate::http::{Body, Timing, narrate};
use crate::request::{GenerationRequest, Input};

/// Write the assistant's next message.
#[utoipa::path(post, path = "/v1/messages", tag = "Anthropic", request_body = MessagesBody, responses(
    (status = 200, description = "The message, or with `stream` events named by their `type`", content(
        (Reply = "application/json"),
        (StreamEvent = "text/event-stream"),
    )),
    Refusal,
))]
pub(crate) async fn messages(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Refusal> {
    let MessagesBody { prompt, options, knobs } = MessagesBody::read(&body)?;
    drop(body);
    let writer = Writer::new(service.name_for(options.model.as_deref()), prompt.hides_thinking());
    let (streams, settings) = (options.stream == Some(true), options.into_settings(knobs, &prompt)?);
    let chat = prompt.into_chat()?;
    let timing = Timing::start(&service, chat.characters());
    let generation = service.generate_one(GenerationRequest { inputs: vec![Input::Chat(chat)], settings }).await;
    let generation = generation.map_err(|error| error.renaming("stop", "stop_sequences"))?;
    Ok(narrate(writer, generation, timing, streams).await?)
}

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicTokenCount)]
pub(crate) struct TokenCount {
    input_tokens: usize,
}

/// Count the tokens of a prompt, however many they are.
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "Anthropic", request_body = Prompt, responses(
    (status = 200, description = "The count, with the system prompt and the tools", body = TokenCount),
    Refusal,
))]
pub(crate) async fn count_tokens(State(service): State<Arc<Service>>, body: Body) -> Result<Json<TokenCount>, Refusal> {
    let chat = Prompt::read(&body)?.into_chat()?;
    drop(body);
    let tokenized = service.tokenize(Input::Chat(chat), "messages", None).await?;
    Ok(Json(TokenCount { input_tokens: tokenized.tokens.len() }))
}
