//! The routes that describe the server and its model.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::ErrorBody;
use super::repository::Model;
use super::signature::{Signature, TEXT, TensorSpec};
use super::tensor::Datatype;
use crate::api::routing::Models;
use crate::service::{Service, Task};

const PLATFORM: &str = "penstock";

#[derive(Serialize, ToSchema)]
pub(super) struct ServerMetadata {
    name: &'static str,
    version: &'static str,
    extensions: Vec<&'static str>,
}

#[derive(Default, Serialize, ToSchema)]
pub(super) struct Readiness {
    /// The model's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    live: bool,
    ready: bool,
    /// Why it is not ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct ModelMetadata {
    name: String,
    versions: Vec<String>,
    platform: &'static str,
    #[serde(flatten)]
    signature: Signature,
}

impl Readiness {
    fn of(error: Option<String>, name: Option<String>) -> Self {
        Self { name, live: true, ready: error.is_none(), error }
    }
}

impl IntoResponse for Readiness {
    /// The protocol says "false" with a 4xx.
    fn into_response(self) -> Response {
        (if self.ready { StatusCode::OK } else { StatusCode::BAD_REQUEST }, Json(self)).into_response()
    }
}

/// The server's name, and the protocol's extensions that it has.
#[utoipa::path(get, path = "/v2", tag = "KServe", responses(
    (status = 200, description = "The metadata", body = ServerMetadata),
))]
pub(super) async fn server() -> Json<ServerMetadata> {
    let extensions = vec!["binary_tensor_data", "generate", "model_configuration", "model_repository", "parameters"];
    Json(ServerMetadata { name: PLATFORM, version: env!("CARGO_PKG_VERSION"), extensions })
}

/// Whether the server is alive, as it also is during a restart of its shards.
#[utoipa::path(get, path = "/v2/health/live", operation_id = "kserve_live", tag = "KServe", responses(
    (status = 200, description = "`{\"live\": true}`", body = Object),
))]
pub(super) async fn live() -> Json<Value> {
    Json(json!({"live": true}))
}

/// Whether the server is ready.
#[utoipa::path(get, path = "/v2/health/ready", tag = "KServe", responses(
    (status = 200, description = "Ready", body = Readiness),
    (status = 400, description = "Restarting or stopping", body = Readiness),
))]
pub(super) async fn ready(models: Models) -> Readiness {
    Readiness::of(models.registry().unready_reason(), None)
}

/// Whether the model is ready.
#[utoipa::path(get, path = "/v2/models/{name}/ready", tag = "KServe", params(("name" = String, Path)), responses(
    (status = 200, description = "Ready", body = Readiness),
    (status = 400, description = "Restarting or stopping", body = Readiness),
    (status = 404, description = "The server has another model", body = ErrorBody),
))]
pub(super) fn model_ready(model: Model) -> Response {
    Readiness::of(model.served.unready_reason(), Some(model.name)).into_response()
}

/// The model's tensors.
#[utoipa::path(
    get,
    path = "/v2/models/{name}",
    tag = "KServe",
    params(("name" = String, Path, description = "In every route it may have slashes, and `/versions/N` after it")),
    responses(
        (status = 200, description = "The metadata", body = ModelMetadata),
        (status = 404, description = "The server has another model", body = ErrorBody),
    ),
)]
pub(super) fn metadata(service: &Service, Model { name, version, .. }: Model) -> Response {
    let signature = Signature::of(service.task());
    Json(ModelMetadata { name, versions: vec![version], platform: PLATFORM, signature }).into_response()
}

/// The same as Triton's model configuration, with the task and a classifier's labels among its `parameters`.
#[utoipa::path(get, path = "/v2/models/{name}/config", tag = "KServe", params(("name" = String, Path)), responses(
    (status = 200, description = "The configuration", body = Object),
    (status = 404, description = "The server has another model", body = ErrorBody),
))]
pub(super) fn config(service: &Service, model: Model) -> Response {
    let Signature { inputs, outputs } = Signature::of(service.task());
    let tensor = |TensorSpec { name, datatype, shape }: &TensorSpec| {
        let kind = if *datatype == Datatype::Bytes { "STRING".into() } else { datatype.to_string() };
        json!({"name": name, "data_type": format!("TYPE_{kind}"), "dims": shape})
    };
    let input = |port: &TensorSpec| {
        let mut input = tensor(port);
        input["optional"] = (port.name != TEXT).into();
        input
    };
    let mut parameters = vec![("task", service.task().name().to_owned())];
    if let Task::Classify(classifier) = service.task() {
        parameters.push(("labels", json!(classifier.labels).to_string()));
    }
    let parameters = parameters.into_iter().map(|(name, value)| (name.into(), json!({"string_value": value})));
    Json(json!({
        "name": model.name,
        "platform": PLATFORM,
        "backend": PLATFORM,
        // The batch is the first of each tensor's own dimensions.
        "max_batch_size": 0,
        "input": inputs.iter().map(input).collect::<Value>(),
        "output": outputs.iter().map(tensor).collect::<Value>(),
        "model_transaction_policy": {"decoupled": false},
        "parameters": Map::from_iter(parameters),
    }))
    .into_response()
}
