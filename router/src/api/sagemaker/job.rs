//! A batch transform.

use std::str::FromStr;

use serde::Serialize;
use utoipa::ToSchema;

pub(super) const MEGABYTE: usize = 1 << 20;
/// SageMaker's default for one call, and its limit for all that are under way.
pub(super) const USUAL_MEGABYTES: usize = 6;
pub(super) const MOST_MEGABYTES: usize = 100;
/// The limit for a job whose payload size is 0, which sends whole files of any size.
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
