//! The probes: whether the server is alive, and whether it or one of its models is ready.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::routing::{ModelQuery, Models, Purpose};
use crate::error::Error;
use crate::http::error_response;
use crate::registry::{ServedModel, Status};

#[derive(Serialize, ToSchema)]
pub(crate) struct Ready {
    models: Vec<ModelHealth>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Unready {
    error: &'static str,
    error_type: &'static str,
    reason: String,
    /// A server that has one model leaves it out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    models: Vec<ModelHealth>,
}

#[derive(Serialize, ToSchema)]
struct ModelHealth {
    name: String,
    status: Status,
    /// Why it is not ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

impl ModelHealth {
    fn of(model: &ServedModel) -> Self {
        Self { name: model.name().into(), status: model.status(), reason: model.unready_reason() }
    }
}

/// Whether any model is ready, or the one that `model` names.
///
/// A model is not while its shards restart, if it has failed, or once the server has been told to stop. Requests sent
/// during a restart wait for it.
#[utoipa::path(get, path = "/health", tag = "Server", params(ModelQuery), responses(
    (status = 200, description = "Ready. Only a server of several models sends a body", body = Ready),
    (status = 503, description = "Restarting, failed or stopping", body = Unready),
))]
pub(crate) async fn health(models: Models, query: ModelQuery) -> Result<Response, Error> {
    let probe = models.for_probe();
    let base = probe.base_of(query.model.as_deref()).await?;
    let find = |name: String| base.or(probe.find(Some(&name), Purpose::Any).ok()).ok_or_else(|| models.unknown(&name));
    let named = query.model.map(find).transpose()?;
    let reason = named.map_or_else(|| models.registry().unready_reason(), |model| model.unready_reason());
    let is_one_of_several = models.registry().models().len() > 1;
    let shown = models.all().filter(|it| is_one_of_several && named.is_none_or(|named| named.name() == it.name()));
    let models: Vec<_> = shown.map(|model| ModelHealth::of(model)).collect();
    Ok(match reason {
        None if models.is_empty() => ().into_response(),
        None => Json(Ready { models }).into_response(),
        Some(reason) => {
            let body = Unready { error: "unhealthy", error_type: "healthcheck", reason, models };
            error_response(StatusCode::SERVICE_UNAVAILABLE, body)
        }
    })
}

/// The same as `/health`.
#[utoipa::path(get, path = "/ping", tag = "Server", params(ModelQuery), responses(
    (status = 200, description = "Ready. Only a server of several models sends a body", body = Ready),
    (status = 503, description = "Restarting, failed or stopping", body = Unready),
))]
pub(crate) async fn ping(models: Models, query: ModelQuery) -> Result<Response, Error> {
    health(models, query).await
}

/// Whether the server is alive, as it also is during a restart of its shards.
///
/// If no model's shards can be restarted, the process ends.
#[utoipa::path(get, path = "/health/live", tag = "Server", responses((status = 200, description = "Alive")))]
pub(crate) async fn live() {}
