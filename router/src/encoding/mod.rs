//! The routes of a model that has only an encoder.

use std::sync::Arc;

use axum::Router;
use utoipa::OpenApi;

use crate::Service;

#[derive(OpenApi)]
#[openapi()]
pub(crate) struct Api;

pub(crate) fn routes() -> Router<Arc<Service>> {
    Router::new()
}
