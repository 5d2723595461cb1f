//! The routes, and what all dialects share on the wire.

mod access;
mod body;
mod bytes;
mod document;
pub mod listener;
mod narration;
mod origins;
mod pages;
mod reply;
mod status;
mod text_or;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use metrics_exporter_prometheus::PrometheusHandle;
use utoipa::OpenApi;

pub use self::access::Access;
pub(crate) use self::body::{Body, check_shared, read_json};
pub use self::bytes::BodyLimits;
pub(crate) use self::bytes::Bytes;
pub(crate) use self::document::refusals;
pub(crate) use self::narration::{Events, Narrator, fresh_id, narrate};
pub use self::origins::{AllowedHost, AllowedOrigin, Browsers};
pub(crate) use self::reply::{Timing, event, event_stream};
pub(crate) use self::text_or::TextOr;
use crate::error::Error;
use crate::{Service, anthropic, encoding, kserve, openai, sagemaker, tgi};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Penstock",
        description = "Text generation, classification and embeddings over TGI's, OpenAI's, Anthropic's, SageMaker's and \
                       KServe's APIs. Unknown fields are ignored, and null means absent. The schema of an event stream \
                       is that of each event."
    ),
    components(schemas(tgi::ErrorBody, openai::ErrorBody, anthropic::ErrorBody)),
    paths(
        tgi::generate,
        tgi::generate_stream,
        tgi::generate_either,
        tgi::tokenize::tokenize,
        tgi::tokenize::chat_tokenize,
        openai::completions::completions,
        openai::chat::chat,
        openai::responses::respond,
        openai::responses::input_tokens,
        openai::responses::stored_response,
        openai::models::models,
        openai::models::model,
        anthropic::messages,
        anthropic::count_tokens,
        status::health,
        status::ping,
        status::live,
        status::info,
        status::metrics,
        pages::home,
        pages::docs,
        pages::asset,
        document::openapi,
        document::tgi_openapi,
    )
)]
struct Api;

pub fn routes(service: Service, access: Access, metrics: PrometheusHandle) -> Router {
    let access = Arc::new(access);
    let guard = middleware::from_fn_with_state(access.clone(), access::guard);
    Router::new()
        .route("/", post(tgi::generate_either))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/tokenize", post(tgi::tokenize::tokenize))
        .route("/chat_tokenize", post(tgi::tokenize::chat_tokenize))
        .route("/v1/completions", post(openai::completions::completions))
        .route("/v1/chat/completions", post(openai::chat::chat))
        .route("/v1/responses", post(openai::responses::respond))
        .route("/v1/responses/input_tokens", post(openai::responses::input_tokens))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .merge(encoding::routes())
        .merge(sagemaker::guarded_routes(&service))
        .merge(kserve::guarded_routes())
        .route_layer(guard)
        .merge(sagemaker::open_routes())
        .merge(kserve::open_routes())
        .route("/", get(pages::home))
        .route("/docs", get(pages::docs))
        .route("/assets/{name}", get(pages::asset))
        .route("/assets/vendor/{name}", get(pages::asset))
        .route("/health", get(status::health))
        .route("/health/live", get(status::live))
        .route("/ping", get(status::ping))
        .route("/info", get(status::info))
        .route("/metrics", get(status::metrics))
        .route("/v1/responses/{id}", get(openai::responses::stored_response))
        .route("/v1/models", get(openai::models::models))
        .route("/v1/models/{*id}", get(openai::models::model))
        .route("/openapi.json", get(document::openapi))
        .route("/api-doc/openapi.json", get(document::tgi_openapi))
        .fallback(async |request: Request| unrouted(&request, StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(async |request: Request| unrouted(&request, StatusCode::METHOD_NOT_ALLOWED))
        .layer(access.cors())
        .layer(middleware::from_fn_with_state(access.clone(), origins::screen))
        .layer(Extension(metrics))
        .layer(Extension(access))
        .with_state(Arc::new(service))
}

fn unrouted(request: &Request, status: StatusCode) -> Response {
    refuse(request.uri().path(), no_route(request.method(), request.uri().path(), status))
}

pub(crate) fn no_route(method: &Method, path: &str, status: StatusCode) -> Error {
    Error::Unreadable { status, reason: format!("there is no route {method} {path:.200}; /openapi.json lists them") }
}

/// An error in the shape of the dialect that `path` belongs to.
fn refuse(path: &str, error: Error) -> Response {
    use axum::response::IntoResponse;
    match path {
        _ if path.starts_with("/v1/messages") => anthropic::Refusal(error).into_response(),
        _ if path.starts_with("/v1/") => openai::Refusal(error).into_response(),
        _ if path == "/v2" || path.starts_with("/v2/") => kserve::Refusal(error).into_response(),
        _ => tgi::Refusal(error).into_response(),
    }
}

/// The status line and headers of an error. Only a server that is overloaded or away is worth asking again.
pub(crate) fn refusal(status: StatusCode, body: impl serde::Serialize) -> Response {
    use axum::response::{AppendHeaders, IntoResponse};
    let remedy = match status {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some(("retry-after", "1")),
        StatusCode::UNAUTHORIZED => Some(("www-authenticate", "Bearer")),
        _ => None,
    };
    (status, AppendHeaders(remedy), Json(body)).into_response()
}
