//! OpenAI's Responses API, without stored state: each request carries its whole conversation.

mod input;
mod reply;
mod request;
mod writer;

use axum::Json;
use serde::Serialize;
use utoipa::ToSchema;

use self::reply::{Numbered, Reply};
use self::request::{Prompt, ResponsesBody};
use self::writer::Writer;
use super::ErrorBody;
use super::logprobs::LogprobWriter;
use crate::error::{Error, Rejection};
use crate::http::{Answered, Body, Timing, encode_reply};
use crate::service::{Input, Service};

/// Respond to a text or a conversation.
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesBody, responses(
    (status = 200, description = "The response, or with `stream` events named by their `type`", content(
        (Reply = "application/json"),
        (Numbered = "text/event-stream"),
    )),
))]
pub(crate) async fn respond(service: Service, body: Body) -> Result<Answered<Reply>, Error> {
    let ResponsesBody { prompt, options, params } = ResponsesBody::read(&body)?;
    let reply = Reply::new(service.name_for(options.model.as_deref()), body.parse()?);
    drop(body);
    let (settings, chat) = (options.settings(params)?, prompt.into_chat()?);
    let scorer = LogprobWriter { service: service.clone(), top: settings.top, spells_ids: false };
    let writer = Writer::new(reply, options.wants_logprobs().then_some(scorer));
    let timing = Timing::start(&service, chat.characters());
    let generation = service.generate_one(Input::Chat(chat), settings).await;
    let generation = generation.map_err(|error| error.renaming("messages", "input"))?;
    encode_reply(writer, generation, timing, options.stream == Some(true)).await
}

#[derive(Serialize, ToSchema)]
#[schema(as = ResponseTokenCount)]
pub(crate) struct TokenCount {
    object: &'static str,
    input_tokens: usize,
}

/// Count the tokens of an input, however many they are.
#[utoipa::path(post, path = "/v1/responses/input_tokens", tag = "OpenAI", request_body = Prompt, responses(
    (status = 200, description = "The count, with the instructions and the tools", body = TokenCount),
))]
pub(crate) async fn input_tokens(service: Service, body: Body) -> Result<Json<TokenCount>, Error> {
    let chat = Prompt::read(&body)?.into_chat()?;
    drop(body);
    let tokenized = service.tokenize(Input::Chat(chat), "input", None).await;
    let input_tokens = tokenized.map_err(|error| error.renaming("messages", "input"))?.tokens.len();
    Ok(Json(TokenCount { object: "response.input_tokens", input_tokens }))
}

/// Finds nothing, since no response is stored.
#[utoipa::path(get, path = "/v1/responses/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 404, description = "For every id", body = ErrorBody),
))]
pub(crate) async fn stored_response() -> Error {
    Rejection::NotFound
        .because("this server stores no responses; keep the reply, and send its `output` in the next `input`")
}
