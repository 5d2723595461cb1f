//! KServe's Open Inference Protocol over HTTP, with Triton's extensions.

mod describe;
mod encoders;
mod generate;
mod generators;
mod infer;
mod prompt;
mod repository;
mod signature;
mod tensor;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde::Serialize;
use utoipa::openapi::{self, RefOr};
use utoipa::{IntoResponses, OpenApi, ToSchema};

use self::repository::Model;
pub use self::repository::Repository;
use crate::error::Error;
use crate::http::{Body, Bytes, no_route, refusal, refusals};
use crate::{Platforms, Service};

/// A model's name may have slashes, so its routes are told apart by their end.
type Tail = Result<Path<String>, PathRejection>;

#[derive(OpenApi)]
#[openapi(
    components(schemas(ErrorBody)),
    paths(
        describe::server,
        describe::live,
        describe::ready,
        describe::model_ready,
        describe::metadata,
        describe::config,
        infer::infer,
        generate::generate,
        generate::generate_stream,
        repository::index,
        repository::load,
        repository::unload,
    )
)]
pub(crate) struct Api;

pub(crate) fn guarded_routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/v2/models/{*name}", post(compute))
        .route("/v2/repository/index", post(repository::index))
        .route("/v2/repository/models/{*name}", post(manage))
}

pub(crate) fn open_routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/v2", get(describe::server))
        .route("/v2/health/live", get(describe::live))
        .route("/v2/health/ready", get(describe::ready))
        .route("/v2/models/{*name}", get(tell))
}

fn split(tail: &Tail) -> (&str, &str) {
    tail.as_ref().ok().and_then(|Path(tail)| tail.rsplit_once('/')).unwrap_or_default()
}

async fn tell(
    State(service): State<Arc<Service>>,
    platforms: Platforms,
    uri: Uri,
    tail: Tail,
) -> Result<Response, Refusal> {
    let (model, whole) = (Model::of(&service, &platforms.repository), tail.as_ref().map_or("", |Path(tail)| tail));
    let unrouted = |status| Err(no_route(&Method::GET, uri.path(), status).into());
    Ok(match split(&tail) {
        _ if model.check(whole).is_ok() => describe::metadata(&service, model),
        (name, "ready") => model.check(name).map(|()| describe::model_ready(&service, model))?,
        (name, "config") => model.check(name).map(|()| describe::config(&service, model))?,
        (_, "infer" | "generate" | "generate_stream") => return unrouted(StatusCode::METHOD_NOT_ALLOWED),
        (name, _) if model.check(name).is_ok() || whole == "stats" => return unrouted(StatusCode::NOT_FOUND),
        _ => model.check(whole).map_err(Refusal).into_response(),
    })
}

async fn compute(
    State(service): State<Arc<Service>>,
    platforms: Platforms,
    (uri, tail, headers): (Uri, Tail, HeaderMap),
    bytes: Bytes,
) -> Result<Response, Refusal> {
    let model = Model::of(&service, &platforms.repository);
    let body = |Bytes { bytes, limits }| Body::from_bytes(&bytes, limits);
    Ok(match split(&tail) {
        (name, "infer") => {
            model.check(name)?;
            infer::infer(&service, model.called(name), &headers, bytes).await?
        }
        (name, "generate") => generate::generate(&service, model.guessed(name)?, body(bytes)?).await?,
        (name, "generate_stream") => generate::generate_stream(&service, model.guessed(name)?, body(bytes)?).await?,
        _ => return Err(no_route(&Method::POST, uri.path(), StatusCode::NOT_FOUND).into()),
    })
}

async fn manage(
    State(service): State<Arc<Service>>,
    platforms: Platforms,
    (uri, tail): (Uri, Tail),
    bytes: Bytes,
) -> Result<(), Refusal> {
    let model = Model::of(&service, &platforms.repository);
    Ok(match split(&tail) {
        (name, "load") => repository::load(&model, name, &bytes),
        (name, "unload") => repository::unload(&model, name),
        _ => Err(no_route(&Method::POST, uri.path(), StatusCode::NOT_FOUND)),
    }?)
}

#[derive(Serialize, ToSchema)]
#[schema(as = KserveError)]
struct ErrorBody {
    error: String,
}

impl ErrorBody {
    fn of(error: &Error) -> Self {
        Self { error: error.to_string() }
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
        refusal(self.0.status(), ErrorBody::of(&self.0))
    }
}

impl IntoResponses for Refusal {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        refusals::<ErrorBody>(&[(404, "The server has another model, or another version")])
    }
}
