//! OpenAI's Responses API.

mod custom;
mod history;
mod input;
mod lark;
mod reply;
mod request;
mod store;
mod tools;
mod writer;

use axum::Json;
use axum::extract::{Path, RawQuery};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_TYPE, UPGRADE};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use self::history::{make_room, not_stored};
use self::reply::{Numbered, Reply};
use self::request::{Prompt, ResponsesBody, Translated};
pub(crate) use self::store::{OwnStore, Store};
use self::writer::{Plan, Writer};
use super::ErrorBody;
use super::logprobs::LogprobWriter;
use crate::api::routing::{Models, Purpose};
use crate::error::{Error, Rejection};
use crate::http::{Answered, Body, Timing, encode_reply, no_route};
use crate::service::{Input, Service};

/// Respond to a text or a conversation.
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesBody, responses(
    (status = 200, description = "The response, or with `stream` events named by their `type`", content(
        (Reply = "application/json"),
        (Numbered = "text/event-stream"),
    )),
))]
pub(crate) async fn respond(models: Models, store: OwnStore, body: Body) -> Result<Answered<Reply>, Error> {
    answer(models.route_body(&body, Purpose::Generate).await?, store, body).await
}

pub(crate) async fn answer(service: Service, store: OwnStore, body: Body) -> Result<Answered<Reply>, Error> {
    make_room(&body, &store).await?;
    let ResponsesBody { prompt, options, params } = ResponsesBody::read(&body)?;
    let Translated { chat, toolbox, record, compacts } = prompt.translate(&body, &store)?;
    let (stores, streams) = (options.stores(&store)?, options.stream == Some(true));
    let reply = Reply::new(service.name_for(options.model.as_deref()), stores, body.parse()?);
    drop(body);
    let settings = options.settings(params)?;
    let scorer = LogprobWriter { service: service.clone(), top: settings.top, spells_ids: false };
    let (scorer, record) = (options.wants_logprobs().then_some(scorer), stores.then_some(record));
    let seals_thoughts = options.includes("reasoning.encrypted_content");
    let writer = Writer::new(reply, Plan { toolbox, scorer, record, seals_thoughts, compacts });
    let timing = Timing::start(&service, chat.characters());
    let generation = service.generate_one(Input::Chat(chat), settings).await;
    encode_reply(writer, generation.map_err(|error| error.renaming("messages", "input"))?, timing, streams).await
}

/// Codex asks for a WebSocket first. After 426 it uses HTTP at once, and after any other status it asks again.
pub(crate) async fn decline_upgrade(headers: HeaderMap) -> Error {
    match headers.contains_key(UPGRADE) {
        true => Rejection::OtherProtocol.because("this server has no WebSockets; POST to this route"),
        false => no_route(&axum::http::Method::GET, "/v1/responses", Rejection::MethodNotAllowed),
    }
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
pub(crate) async fn input_tokens(models: Models, store: OwnStore, body: Body) -> Result<Json<TokenCount>, Error> {
    let service = models.route_body(&body, Purpose::Generate).await?;
    make_room(&body, &store).await?;
    let Translated { chat, .. } = Prompt::read(&body)?.translate(&body, &store)?;
    drop(body);
    let tokenized = service.tokenize(Input::Chat(chat), "input", None).await;
    let input_tokens = tokenized.map_err(|error| error.renaming("messages", "input"))?.tokens.len();
    Ok(Json(TokenCount { object: "response.input_tokens", input_tokens }))
}

fn not_found(store: &OwnStore, id: &str) -> Error {
    Rejection::NotFound.because(format!("the path {}", not_stored(store, id)))
}

/// Read a stored response again.
#[utoipa::path(get, path = "/v1/responses/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "The response, as it was given", body = Reply),
    (status = 404, description = "No such response is stored with this key", body = ErrorBody),
), security(("bearer" = []), ("api_key" = [])))]
pub(crate) async fn stored_response(
    store: OwnStore,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<impl IntoResponse, Error> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(Error::unsupported("stream"));
    }
    let stored = store.get(&id).ok_or_else(|| not_found(&store, &id))?;
    Ok(([(CONTENT_TYPE, "application/json")], stored.reply.clone()))
}

#[derive(Serialize, ToSchema)]
#[schema(as = ResponseDeletion)]
pub(crate) struct Deletion {
    id: String,
    object: &'static str,
    deleted: bool,
}

/// Delete a stored response. Those that went on from it keep their own conversations.
#[utoipa::path(delete, path = "/v1/responses/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, description = "It is deleted", body = Deletion),
    (status = 404, description = "No such response is stored with this key", body = ErrorBody),
), security(("bearer" = []), ("api_key" = [])))]
pub(crate) async fn delete_response(store: OwnStore, Path(id): Path<String>) -> Result<Json<Deletion>, Error> {
    match store.remove(&id) {
        true => Ok(Json(Deletion { id, object: "response", deleted: true })),
        false => Err(not_found(&store, &id)),
    }
}
