//! Tries --invocation-parameters on one record at start-up, so that a job's records do not all fail for them.

use std::time::Duration;

use penstock_protocol::LoadError;
use tokio::time::timeout;

use super::{Parameters, SageMaker};
use crate::api::tgi::{Call, pipeline};
use crate::error::Error;
use crate::service::Service;

/// Parameters are refused before the model is reached, and nothing restarts a shard yet.
const PATIENCE: Duration = Duration::from_secs(2);
/// What a record may have to bring itself.
const OF_A_RECORD: [&str; 3] = ["inputs", "src_lang", "tgt_lang"];

impl SageMaker {
    /// Refuses parameters with which no record would be answered.
    pub async fn check(&self, service: &Service) -> Result<(), LoadError> {
        if self.parameters.0.is_empty() {
            return Ok(());
        }
        let body =
            self.body("a".into(), Some(&self.layered(&self.pipeline.parameters, &Parameters::default(), service)));
        let error = match (body, service.task().generates()) {
            (Err(error), _) => Some(error),
            (Ok(body), true) => Call::read(service, body).and_then(Call::check).err(),
            (Ok(body), false) => timeout(PATIENCE, pipeline(service, body)).await.ok().and_then(Result::err),
        };
        let is_theirs = |field: &str| !OF_A_RECORD.contains(&field) || self.parameters.0.contains_key(field);
        let fault = error.filter(|error| match error {
            Error::Invalid { field, .. } => is_theirs(field),
            Error::TooLong { field, .. } => is_theirs(field),
            _ => false,
        });
        fault.map_or(Ok(()), |error| {
            let cause = format!("with --invocation-parameters (INVOCATION_PARAMETERS), a record fails: {error}");
            Err(LoadError::new(cause, "Correct or remove that parameter."))
        })
    }
}
