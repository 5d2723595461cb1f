//! `/v1/models`. OpenAI and Anthropic share its path, so a reply has the fields of both.

use std::collections::HashSet;

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::routing::get;
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;

use super::ErrorBody;
use crate::api::routing::Models;
use crate::error::Error;
use crate::http::Access;
use crate::registry::{Registry, ServedModel, Status};

#[derive(Serialize, ToSchema)]
#[schema(as = Models)]
pub(crate) struct ModelList {
    object: &'static str,
    data: Vec<Model>,
    has_more: bool,
    /// This and the next are null if the API key may use no model.
    first_id: Option<String>,
    last_id: Option<String>,
}

#[derive(Clone, Serialize, ToSchema)]
pub(crate) struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: String,
    r#type: &'static str,
    display_name: String,
    created_at: &'static str,
    lifecycle: &'static str,
    /// This and the next two are null for a model that has failed.
    max_input_tokens: Option<usize>,
    /// The longest output, after the shortest prompt.
    max_tokens: Option<usize>,
    /// vLLM's name for the longest prompt and output together.
    max_model_len: Option<usize>,
    /// What the model was loaded from.
    root: String,
    /// For an adapter, the name of its base, which the fields about limits and status describe.
    parent: Option<String>,
    /// As in /info. It is null if the model's files could not be read.
    task: Option<&'static str>,
    status: Status,
    /// Whether its status is `loaded`.
    loaded: bool,
}

impl Model {
    fn of(served: &ServedModel, id: &str) -> Self {
        let (id, service, status) = (id.to_owned(), served.service().ok(), served.status());
        let limits = service.as_ref().map(|service| &service.validator.limits);
        Self {
            id: id.clone(),
            object: "model",
            created: 0,
            owned_by: id.clone(),
            r#type: "model",
            display_name: id.clone(),
            created_at: "1970-01-01T00:00:00Z",
            lifecycle: "active",
            max_input_tokens: limits.map(|limits| limits.input_tokens),
            max_tokens: limits.map(|limits| limits.total_tokens.saturating_sub(1)),
            max_model_len: limits.map(|limits| limits.total_tokens),
            root: served.id.clone(),
            parent: None,
            task: served.task().map(|task| task.name()),
            status,
            loaded: status == Status::Loaded,
        }
    }
}

/// Each model that the API key may use, under each of its names, and then each such adapter.
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", responses(
    (status = 200, description = "The list", body = ModelList),
))]
pub(crate) async fn models(models: Models) -> Result<Json<ModelList>, Error> {
    if models.needs_key() {
        return Err(Access::missing_key());
    }
    let data = listed(&models).await?;
    let [first_id, last_id] = [data.first(), data.last()].map(|model| model.map(|model| model.id.clone()));
    Ok(Json(ModelList { object: "list", data, has_more: false, first_id, last_id }))
}

async fn listed(models: &Models) -> Result<Vec<Model>, Error> {
    let own = models.all().flat_map(|served| served.names.iter().map(|name| Model::of(served, name)));
    let (mut all, mut seen) = (Vec::from_iter(own), HashSet::new());
    for (served, adapters) in models.with_adapters() {
        let base = Model { parent: Some(served.name().into()), ..Model::of(served, "") };
        let is_reached = |name: &String| models.registry().find(name).is_none() && models.may_use_name(name);
        let names = adapters.names().await?.into_iter().filter(is_reached).filter(|name| seen.insert(name.clone()));
        all.extend(names.map(|id| {
            let [owned_by, display_name, root] = [(); 3].map(|()| id.clone());
            Model { id, owned_by, display_name, root, ..base.clone() }
        }));
    }
    Ok(all)
}

/// An id may have slashes, which the router spells in another way than OpenAPI does.
pub(crate) fn model_route() -> OpenApiRouter<Registry> {
    #[derive(OpenApi)]
    #[openapi(paths(model))]
    struct Paths;
    OpenApiRouter::with_openapi(Paths::openapi()).route("/v1/models/{*id}", get(model))
}

/// A model, by its id.
#[utoipa::path(
    get,
    path = "/v1/models/{id}",
    tag = "OpenAI",
    params(("id" = String, Path, description = "Its slashes may be escaped or not")),
    responses(
        (status = 200, description = "The model", body = Model),
        (status = 404, description = "The server has no such model", body = ErrorBody),
    ),
)]
pub(crate) async fn model(models: Models, id: Result<Path<String>, PathRejection>) -> Result<Json<Model>, Error> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    listed(&models).await?.into_iter().find(|model| model.id == id).map(Json).ok_or_else(|| models.unknown(&id))
}
