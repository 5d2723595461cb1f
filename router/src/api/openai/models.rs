//! `/v1/models`. OpenAI and Anthropic share its path, so a reply has the fields of both.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::routing::get;
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;

use super::ErrorBody;
use crate::error::{Error, Rejection};
use crate::service::Service;

#[derive(Serialize, ToSchema)]
pub(crate) struct Models {
    object: &'static str,
    data: Vec<Model>,
    has_more: bool,
    first_id: String,
    last_id: String,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: String,
    r#type: &'static str,
    display_name: String,
    created_at: &'static str,
    lifecycle: &'static str,
    max_input_tokens: usize,
    /// The longest output, after the shortest prompt.
    max_tokens: usize,
}

impl Model {
    fn of(service: &Service) -> Self {
        let (id, limits) = (&service.identity.model_id, &service.validator.limits);
        Self {
            id: id.clone(),
            object: "model",
            created: 0,
            owned_by: id.clone(),
            r#type: "model",
            display_name: id.clone(),
            created_at: "1970-01-01T00:00:00Z",
            lifecycle: "active",
            max_input_tokens: limits.input_tokens,
            max_tokens: limits.total_tokens.saturating_sub(1),
        }
    }
}

/// The model, in a list of one.
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", responses(
    (status = 200, description = "The list", body = Models),
))]
pub(crate) async fn models(service: Service) -> Json<Models> {
    let model = Model::of(&service);
    let (first_id, last_id) = (model.id.clone(), model.id.clone());
    Json(Models { object: "list", data: vec![model], has_more: false, first_id, last_id })
}

/// An id may have slashes, which the router spells in another way than OpenAPI does.
pub(crate) fn model_route() -> OpenApiRouter<Service> {
    #[derive(OpenApi)]
    #[openapi(paths(model))]
    struct Paths;
    OpenApiRouter::with_openapi(Paths::openapi()).route("/v1/models/{*id}", get(model))
}

/// The model, by its id.
#[utoipa::path(
    get,
    path = "/v1/models/{id}",
    tag = "OpenAI",
    params(("id" = String, Path, description = "Its slashes may be escaped or not")),
    responses(
        (status = 200, description = "The model", body = Model),
        (status = 404, description = "The server has another model", body = ErrorBody),
    ),
)]
pub(crate) async fn model(service: Service, id: Result<Path<String>, PathRejection>) -> Result<Json<Model>, Error> {
    let model = Model::of(&service);
    if id.is_ok_and(|Path(id)| id == model.id) {
        return Ok(Json(model));
    }
    Err(Rejection::NotFound.because(format!("there is no such model: this server has only `{}`", model.id)))
}
