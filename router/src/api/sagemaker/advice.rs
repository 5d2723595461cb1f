//! `/execution-parameters`, which advises a batch transform on how to call.

use std::sync::Arc;

use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use super::SageMaker;
use super::job::{MEGABYTE, MOST_MEGABYTES, Strategy, USUAL_MEGABYTES};
use crate::api::routing::{Models, Purpose};
use crate::error::Error;
use crate::http::Access;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ExecutionParameters {
    max_concurrent_transforms: usize,
    batch_strategy: Strategy,
    #[serde(rename = "MaxPayloadInMB")]
    max_payload_in_mb: usize,
}

/// How a batch transform should call, where the job does not say.
#[utoipa::path(get, path = "/execution-parameters", tag = "SageMaker", responses(
    (status = 200, description = "The job's own values, and advice for the rest", body = ExecutionParameters),
))]
pub(crate) async fn execution_parameters(
    models: Models,
    Extension(sagemaker): Extension<Arc<SageMaker>>,
    Extension(access): Extension<Arc<Access>>,
) -> Result<Json<ExecutionParameters>, Error> {
    let (service, job) = (models.route(None, Purpose::Any).await?, sagemaker.job);
    // A call has ten minutes, and megabytes of prompts take longer. Calls of one prompt each are batched all the same.
    let advised = if service.task().generates() { Strategy::SingleRecord } else { Strategy::MultiRecord };
    let batch_strategy = job.strategy.unwrap_or(advised);
    let most = (access.payload_limit / MEGABYTE).min(MOST_MEGABYTES / job.concurrent_calls.unwrap_or(1).max(1));
    let max_payload_in_mb = job.payload_megabytes.unwrap_or(most.clamp(1, USUAL_MEGABYTES));
    let useful = match batch_strategy {
        Strategy::SingleRecord => service.validator.limits.concurrent_requests,
        // One call fills the batch, and a second would only make both take twice as long.
        Strategy::MultiRecord => 1,
    };
    let allowed = MOST_MEGABYTES.checked_div(max_payload_in_mb).unwrap_or(1).max(1);
    let max_concurrent_transforms = job.concurrent_calls.unwrap_or(useful.min(allowed));
    Ok(Json(ExecutionParameters { max_concurrent_transforms, batch_strategy, max_payload_in_mb }))
}
