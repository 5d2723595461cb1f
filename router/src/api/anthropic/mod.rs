//! Anthropic's Messages API.

mod context;
mod error;
mod reply;
mod request;
mod tools;
mod turns;

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;

pub(crate) use self::error::ErrorBody;
use self::reply::{Reply, StreamEvent, Writer};
use self::request::{MessagesBody, Prompt};
use crate::api::routing::{Models, Purpose};
use crate::error::Error;
use crate::http::{Answered, Body, Timing, encode_reply};
use crate::service::Input;

/// Write the assistant's next message.
#[utoipa::path(post, path = "/v1/messages", tag = "Anthropic", request_body = MessagesBody, responses(
    (status = 200, description = "The message, or with `stream` events named by their `type`", content(
        (Reply = "application/json"),
        (StreamEvent = "text/event-stream"),
    )),
))]
pub(crate) async fn messages(models: Models, body: Body) -> Result<Answered<Reply>, Error> {
    let service = models.route_body(&body, Purpose::Generate).await?;
    let MessagesBody { prompt, options, params } = MessagesBody::read(&body)?;
    drop(body);
    let writer = Writer::new(service.name_for(options.model.as_deref()), prompt.hides_thinking());
    let (streams, settings) = (options.stream == Some(true), options.into_settings(params, &prompt)?);
    let chat = prompt.into_chat()?;
    let timing = Timing::start(&service, chat.characters());
    let generation = service.generate_one(Input::Chat(chat), settings).await;
    let generation = generation.map_err(|error| error.renaming("stop", "stop_sequences"))?;
    encode_reply(writer, generation, timing, streams).await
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
pub(crate) async fn count_tokens(models: Models, body: Body) -> Result<Json<TokenCount>, Error> {
    let service = models.route_body(&body, Purpose::Generate).await?;
    let chat = Prompt::read(&body)?.into_chat()?;
    drop(body);
    let tokenized = service.tokenize(Input::Chat(chat), "messages", None).await?;
    Ok(Json(TokenCount { input_tokens: tokenized.tokens.len() }))
}
