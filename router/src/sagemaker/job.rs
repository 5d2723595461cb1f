//! A batch transform, and how it is advised to call.

use std::str::FromStr;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Access, Platforms, Service};

const MEGABYTE: usize = 1 << 20;
/// SageMaker's default for one call, and its limit for all that are under way.
const USUAL_MEGABYTES: usize = 6;
const MOST_MEGABYTES: usize = 100;
/// For a job whose payload size is 0, which sends whole files of any size.
const UNLIMITED_MEGABYTES: usize = 1024;

/// What SageMaker's variables say of the job. A value that is absent is left to the container.
#[derive(Clone, Copy, Default)]
pub struct BatchJob {
    pub is_running: bool,
    pub strategy: Option<Strategy>,
    pub payload_megabytes: Option<usize>,
    pub concurrent_calls: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[schema(as = BatchStrategy)]
pub enum Strategy {
    SingleRecord,
    MultiRecord,
}

impl FromStr for Strategy {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "SINGLE_RECORD" | "SingleRecord" => Ok(Self::SingleRecord),
            "MULTI_RECORD" | "MultiRecord" => Ok(Self::MultiRecord),
            _ => Err("it must be SINGLE_RECORD or MULTI_RECORD"),
        }
    }
}

impl BatchJob {
    /// The bytes that one of its calls may have, if there is a job.
    pub fn largest_call(&self) -> Option<usize> {
        let megabytes = self.payload_megabytes.or(self.is_running.then_some(USUAL_MEGABYTES))?;
        Some(if megabytes == 0 { UNLIMITED_MEGABYTES } else { megabytes }.saturating_mul(MEGABYTE))
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ExecutionParameters {
    max_concurrent_transforms: usize,
    batch_strategy: Strategy,
    #[serde(rename = "MaxPayloadInMB")]
    max_payload_in_mb: usize,
}

/// How a batch transform should call, where the job does not say.
#[utoipa::path(get, path = "/execution-parameters", tag = "SageMaker", responses(
    (status = 200, description = "The job's own values, and advice for the rest", body = ExecutionParameters),
))]
pub(super) async fn execution_parameters(
    State(service): State<Arc<Service>>,
    Platforms { sagemaker, .. }: Platforms,
    Extension(access): Extension<Arc<Access>>,
) -> Json<ExecutionParameters> {
    let job = sagemaker.job;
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
    Json(ExecutionParameters { max_concurrent_transforms, batch_strategy, max_payload_in_mb })
}
