//! Text Generation Inference's own API.

mod call;
mod held;
mod parameters;
pub(super) mod predict;
mod reply;

use axum::Json;
use axum::response::{IntoResponse, Response};

pub(crate) use self::call::Call;
use self::parameters::GenerateBody;
pub(crate) use self::predict::{Answer, Label, gather_parameters, pass_over_columns, pipeline};
pub(crate) use self::reply::{ErrorBody, Generated, StreamEvent, status};
use crate::api::routing::{Models, Purpose};
use crate::error::Error;
use crate::http::Body;

/// Generate a text.
#[utoipa::path(post, path = "/generate", tag = "TGI", request_body = GenerateBody, responses(
    (status = 200, description = "The whole output", body = Generated),
))]
pub(crate) async fn generate(models: Models, body: Body) -> Result<Response, Error> {
    let service = models.route_body(&body, Purpose::Generate).await?;
    let (headers, generated) = Call::read(&service, body)?.whole().await?;
    Ok((headers, Json(generated)).into_response())
}

/// Generate a text, token by token.
#[utoipa::path(post, path = "/generate_stream", tag = "TGI", request_body = GenerateBody, responses(
    (status = 200, description = "An event for each token", body = StreamEvent, content_type = "text/event-stream"),
))]
pub(crate) async fn generate_stream(models: Models, body: Body) -> Result<Response, Error> {
    let service = models.route_body(&body, Purpose::Generate).await?;
    Call::read(&service, body)?.stream().await
}

/// As `/generate_stream` if `stream` is true, and otherwise as `/generate`, in a list of one.
///
/// A model that classifies or embeds answers as on `/predict`, with the labels of one text in a list of their own.
#[utoipa::path(post, path = "/", tag = "TGI", request_body = GenerateBody, responses(
    (status = 200, description = "The whole output, or an event for each token", content(
        ([Generated] = "application/json"),
        (StreamEvent = "text/event-stream"),
    )),
))]
pub(crate) async fn generate_either(models: Models, body: Body) -> Result<Response, Error> {
    let service = models.route_body(&body, Purpose::Generate).await?;
    if !service.task().generates() {
        return Ok(Json(predict::answer_root(&service, body).await?).into_response());
    }
    let call = Call::read(&service, body)?.like_pipeline();
    if call.body.stream == Some(true) {
        return call.stream().await;
    }
    let (headers, generated) = call.whole().await?;
    Ok((headers, Json([generated])).into_response())
}
