//! OpenAI's errors.

use serde::Serialize;
use utoipa::ToSchema;

use crate::error::{Error, Rejection};

#[derive(Serialize, ToSchema)]
#[schema(as = OpenAiError)]
pub struct ErrorBody {
    error: ErrorDetails,
}

#[derive(Serialize, ToSchema)]
struct ErrorDetails {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ErrorBody {
    pub fn of(error: &Error) -> Self {
        const INVALID: &str = "invalid_request_error";
        let (r#type, param, code) = match error {
            Error::Rejected { kind: Rejection::Unauthorized, .. } => (INVALID, None, Some("invalid_api_key")),
            Error::Rejected { .. } | Error::DeadEnd(_) => (INVALID, None, None),
            Error::Invalid { field, .. } => (INVALID, Some(field.as_str()), None),
            Error::TooLong { field, .. } => (INVALID, Some(*field), Some("context_length_exceeded")),
            Error::Template(_) => (INVALID, Some("messages"), None),
            Error::Overloaded => ("rate_limit_error", None, Some("rate_limit_exceeded")),
            Error::Generation(_) | Error::Incomplete | Error::Unavailable(_) => ("server_error", None, None),
        };
        Self { error: ErrorDetails { message: error.to_string(), r#type, param: param.map(str::to_owned), code } }
    }
}
