//! What a model that does not generate does: classify, embed and rerank.

mod embeddings;
mod fields;
mod passages;
mod pipeline;
mod rerank;
mod service;
mod task;

use std::sync::Arc;

use axum::Router;
use axum::routing::post;
use utoipa::OpenApi;

use self::passages::{Item, Reading, Truncation};
pub(crate) use self::pipeline::{Answer, Label, pipeline};
use self::service::Encoded;
pub use self::task::{Classifier, Embedder, Prompts, Squash, Task};
use crate::Service;

#[derive(OpenApi)]
#[openapi(paths(pipeline::predict, embeddings::embeddings, rerank::rerank))]
pub(crate) struct Api;

pub(crate) fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/predict", post(pipeline::predict))
        .route("/v1/embeddings", post(embeddings::embeddings))
        .route("/v1/rerank", post(rerank::rerank))
}
