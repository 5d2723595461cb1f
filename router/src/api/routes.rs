//! Every route, and the layers around them. A route's method and path stand once, on its handler.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Method, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Router};
use metrics_exporter_prometheus::PrometheusHandle;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::errors::shape_errors;
use super::images::image_bytes;
use super::kserve::{self, Catalog, Repository};
use super::sagemaker::{self, SageMaker};
use super::server::{health, pages, status};
use super::{anthropic, either_tokenize, openai, openapi, tgi};
use crate::error::Rejection;
use crate::http::{Access, TakesImages, metered, no_route, require_key, screen_browsers};
use crate::registry::Registry;

/// What the routes know of the deployment, beside the models.
#[derive(Default)]
pub struct Platforms {
    pub sagemaker: Arc<SageMaker>,
    pub repository: Repository,
    /// The memory that the Responses API may keep responses in.
    pub response_store_bytes: usize,
}

pub fn routes(registry: Registry, access: Access, platforms: Platforms, metrics: PrometheusHandle) -> Router {
    let (has_key, access) = (access.keys.are_required(), Arc::new(access));
    let guarded = guarded_routes(&registry)
        .route_layer(from_fn(metered))
        .route_layer(from_fn_with_state(access.clone(), require_key));
    let (routes, paths) = guarded.merge(open_routes()).split_for_parts();
    let unrouted = |kind| move |method: Method, uri: Uri| async move { no_route(&method, uri.path(), kind) };
    routes
        .fallback(unrouted(Rejection::NotFound))
        .method_not_allowed_fallback(unrouted(Rejection::MethodNotAllowed))
        .layer(access.browsers.cors(has_key))
        .layer(from_fn_with_state(access.clone(), screen_browsers))
        .layer(from_fn(shape_errors))
        .layer(Extension(openapi::document(paths, has_key)))
        .layer(Extension(platforms.sagemaker))
        .layer(Extension(Catalog::new(&registry, platforms.repository)))
        .layer(Extension(openai::responses::Store::new(platforms.response_store_bytes)))
        .layer(Extension(metrics))
        .layer(Extension(access))
        .with_state(registry)
}

/// The routes that need the API key, if the server has one.
fn guarded_routes(registry: &Registry) -> OpenApiRouter<Registry> {
    prompt_routes(registry)
        .routes(routes!(openai::tokenize::detokenize))
        .routes(routes!(openai::completions::completions))
        .route("/v1/responses", get(openai::responses::decline_upgrade))
        .routes(routes!(openai::responses::stored_response, openai::responses::delete_response))
        .routes(routes!(tgi::predict::predict))
        .routes(routes!(openai::embeddings::embeddings))
        .routes(routes!(openai::audio::transcriptions))
        .routes(routes!(openai::audio::translations))
        .routes(routes!(openai::rerank::rerank))
        .routes(routes!(openai::rerank::rerank_unversioned))
        .routes(routes!(openai::rerank::rerank_v2))
        .routes(routes!(openai::score::score))
        .routes(routes!(openai::score::score_v1))
        .merge(sagemaker::guarded_routes())
        .merge(kserve::guarded_routes())
}

/// The routes whose prompts may have images.
fn prompt_routes(registry: &Registry) -> OpenApiRouter<Registry> {
    let routes = OpenApiRouter::default()
        .routes(routes!(tgi::generate))
        .routes(routes!(tgi::generate_stream))
        .routes(routes!(tgi::generate_either))
        .routes(routes!(either_tokenize::tokenize))
        .routes(routes!(openai::chat::chat_tokenize))
        .routes(routes!(openai::chat::chat))
        .routes(routes!(openai::responses::respond))
        .routes(routes!(openai::responses::input_tokens))
        .routes(routes!(anthropic::messages))
        .routes(routes!(anthropic::count_tokens));
    routes.layer(from_fn_with_state(registry.clone(), allow_images))
}

/// It asks for each request, since a model that reads images may have failed at the start and come back.
async fn allow_images(State(registry): State<Registry>, mut request: Request, next: Next) -> Response {
    if registry.models().iter().any(|model| model.service().is_ok_and(|it| it.reads_images())) {
        request.extensions_mut().insert(TakesImages(image_bytes));
    }
    next.run(request).await
}

fn open_routes() -> OpenApiRouter<Registry> {
    OpenApiRouter::default()
        .routes(routes!(health::health))
        .routes(routes!(health::live))
        .routes(routes!(health::ping))
        .routes(routes!(status::info))
        .routes(routes!(status::metrics))
        .routes(routes!(pages::home))
        .routes(routes!(pages::docs))
        .routes(routes!(pages::asset))
        .route("/assets/vendor/{name}", get(pages::asset))
        .routes(routes!(openapi::openapi))
        .routes(routes!(openapi::tgi_openapi))
        .routes(routes!(openai::models::models))
        .merge(openai::models::model_route())
        .routes(routes!(sagemaker::advice::execution_parameters))
        .merge(kserve::open_routes())
}
