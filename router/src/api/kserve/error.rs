//! KServe's errors.

use serde::Serialize;
use utoipa::ToSchema;

use crate::error::Error;

#[derive(Serialize, ToSchema)]
#[schema(as = KserveError)]
pub(crate) struct ErrorBody {
    error: String,
}

impl ErrorBody {
    pub(crate) fn of(error: &Error) -> Self {
        Self { error: error.to_string() }
    }
}
