//! KServe's routes.

use axum::Extension;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{HeaderMap, Method, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::repository::{self, Model};
use super::{describe, generate, infer};
use crate::error::{Error, Rejection};
use crate::http::{Body, Bytes, no_route};
use crate::service::Service;

/// A model's name may have slashes, so its routes are told apart by their end.
type Tail = Result<Path<String>, PathRejection>;

/// The routes that have a [`Tail`].
#[derive(OpenApi)]
#[openapi(paths(
    describe::model_ready,
    describe::metadata,
    describe::config,
    infer::infer,
    generate::generate,
    generate::generate_stream,
    repository::load,
    repository::unload,
))]
struct Tails;

pub(crate) fn guarded_routes() -> OpenApiRouter<Service> {
    OpenApiRouter::with_openapi(Tails::openapi())
        .routes(routes!(repository::index))
        .route("/v2/models/{*name}", post(compute))
        .route("/v2/repository/models/{*name}", post(manage))
}

pub(crate) fn open_routes() -> OpenApiRouter<Service> {
    OpenApiRouter::default()
        .routes(routes!(describe::server))
        .routes(routes!(describe::live))
        .routes(routes!(describe::ready))
        .route("/v2/models/{*name}", get(tell))
}

fn split(tail: &Tail) -> (&str, &str) {
    tail.as_ref().ok().and_then(|Path(tail)| tail.rsplit_once('/')).unwrap_or_default()
}

async fn tell(service: Service, Extension(model): Extension<Model>, uri: Uri, tail: Tail) -> Result<Response, Error> {
    let whole = tail.as_ref().map_or("", |Path(tail)| tail);
    let unrouted = |kind| Err(no_route(&Method::GET, uri.path(), kind));
    Ok(match split(&tail) {
        _ if model.check(whole).is_ok() => describe::metadata(&service, model),
        (name, "ready") => model.check(name).map(|()| describe::model_ready(&service, model))?,
        (name, "config") => model.check(name).map(|()| describe::config(&service, model))?,
        (_, "infer" | "generate" | "generate_stream") => return unrouted(Rejection::MethodNotAllowed),
        (name, _) if model.check(name).is_ok() || whole == "stats" => return unrouted(Rejection::NotFound),
        _ => model.check(whole).into_response(),
    })
}

async fn compute(
    service: Service,
    Extension(model): Extension<Model>,
    (uri, tail, headers): (Uri, Tail, HeaderMap),
    bytes: Bytes,
) -> Result<Response, Error> {
    let body = |Bytes { bytes, limits }| Body::from_bytes(&bytes, limits);
    Ok(match split(&tail) {
        (name, "infer") => {
            model.check(name)?;
            infer::infer(&service, model.called(name), &headers, bytes).await?
        }
        (name, "generate") => generate::generate(&service, model.guessed(name)?, body(bytes)?).await?,
        (name, "generate_stream") => generate::generate_stream(&service, model.guessed(name)?, body(bytes)?).await?,
        _ => return Err(no_route(&Method::POST, uri.path(), Rejection::NotFound)),
    })
}

async fn manage(Extension(model): Extension<Model>, uri: Uri, tail: Tail, bytes: Bytes) -> Result<(), Error> {
    match split(&tail) {
        (name, "load") => repository::load(&model, name, &bytes),
        (name, "unload") => repository::unload(&model, name),
        _ => Err(no_route(&Method::POST, uri.path(), Rejection::NotFound)),
    }
}
