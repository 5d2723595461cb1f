//! KServe's routes.

use std::sync::Arc;

use axum::Extension;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{HeaderMap, Method, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::repository::{self, Catalog};
use super::{describe, generate, infer};
use crate::api::routing::Models;
use crate::error::{Error, Rejection};
use crate::http::{Body, Bytes, no_route};
use crate::registry::Registry;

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

pub(crate) fn guarded_routes() -> OpenApiRouter<Registry> {
    OpenApiRouter::with_openapi(Tails::openapi())
        .routes(routes!(repository::index))
        .route("/v2/models/{*name}", post(compute))
        .route("/v2/repository/models/{*name}", post(manage))
}

pub(crate) fn open_routes() -> OpenApiRouter<Registry> {
    OpenApiRouter::default()
        .routes(routes!(describe::server))
        .routes(routes!(describe::live))
        .routes(routes!(describe::ready))
        .route("/v2/models/{*name}", get(tell))
}

fn split(tail: &Tail) -> (&str, &str) {
    tail.as_ref().ok().and_then(|Path(tail)| tail.rsplit_once('/')).unwrap_or_default()
}

async fn tell(
    models: Models,
    Extension(catalog): Extension<Arc<Catalog>>,
    uri: Uri,
    tail: Tail,
) -> Result<Response, Error> {
    let whole = tail.as_ref().map_or("", |Path(tail)| tail);
    let (find, unrouted) =
        (|name| catalog.find_any(&models, name), |kind| Err(no_route(&Method::GET, uri.path(), kind)));
    Ok(match (find(whole).await, split(&tail)) {
        (Ok(model), _) => describe::metadata(&model.service(&models).await?, model),
        (_, (name, "ready")) => match catalog.find_any(&models.for_probe(), name).await {
            Ok(model) => describe::model_ready(model),
            Err(_) => describe::model_ready(find(name).await?),
        },
        (_, (name, "config")) => {
            let model = find(name).await?;
            describe::config(&model.service(&models).await?, model)
        }
        (_, (_, "infer" | "generate" | "generate_stream")) => return unrouted(Rejection::MethodNotAllowed),
        (Err(unknown), (name, _)) => {
            let is_known = whole == "stats" || find(name).await.is_ok();
            return if is_known { unrouted(Rejection::NotFound) } else { Err(unknown) };
        }
    })
}

async fn compute(
    models: Models,
    Extension(catalog): Extension<Arc<Catalog>>,
    (uri, tail, headers): (Uri, Tail, HeaderMap),
    bytes: Bytes,
) -> Result<Response, Error> {
    let body = |Bytes { bytes, limits }| Body::from_bytes(&bytes, limits);
    Ok(match split(&tail) {
        (name, "infer") => {
            let (service, model) = catalog.called(&models, name).await?;
            infer::infer(&service, model, &headers, bytes).await?
        }
        (name, "generate") => {
            let (service, model) = catalog.guessed(&models, name).await?;
            generate::generate(&service, model, body(bytes)?).await?
        }
        (name, "generate_stream") => {
            let (service, model) = catalog.guessed(&models, name).await?;
            generate::generate_stream(&service, model, body(bytes)?).await?
        }
        _ => return Err(no_route(&Method::POST, uri.path(), Rejection::NotFound)),
    })
}

async fn manage(
    models: Models,
    Extension(catalog): Extension<Arc<Catalog>>,
    uri: Uri,
    tail: Tail,
    bytes: Bytes,
) -> Result<(), Error> {
    match split(&tail) {
        (name, "load") => repository::load(&catalog, &models, name, bytes).await,
        (name, "unload") => repository::unload(&catalog.find(&models, name)?),
        _ => Err(no_route(&Method::POST, uri.path(), Rejection::NotFound)),
    }
}
