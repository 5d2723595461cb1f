//! OpenAI's errors.

use serde::Serialize;
use utoipa::ToSchema;

use crate::error::{Error, Overflow, Rejection};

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
            Error::Rejected { kind: Rejection::UnknownModel, .. } => (INVALID, Some("model"), Some("model_not_found")),
            Error::Rejected { .. } | Error::DeadEnd(_) => (INVALID, None, None),
            Error::Invalid { field, .. } if field == "previous_response_id" => {
                (INVALID, Some(field.as_str()), Some("previous_response_not_found"))
            }
            Error::Invalid { field, .. } => (INVALID, Some(field.as_str()), None),
            Error::TooLong { field, .. } => (INVALID, Some(*field), Some("context_length_exceeded")),
            Error::Template(_) => (INVALID, Some("messages"), None),
            Error::Overloaded | Error::Busy(_) => ("rate_limit_error", None, Some("rate_limit_exceeded")),
            Error::Generation(_) | Error::Incomplete | Error::Unavailable(_) => ("server_error", None, None),
        };
        let message = match error {
            Error::TooLong { field, overflow: Some(overflow), .. } => too_long(field, *overflow),
            _ => error.to_string(),
        };
        Self { error: ErrorDetails { message, r#type, param: param.map(str::to_owned), code } }
    }
}

/// Clients look for these words, and some read the numbers from them, to know when to compact a history.
fn too_long(field: &str, Overflow { tokens, is_exact, limit }: Overflow) -> String {
    let preface = if field == "input" { "Your input exceeds the context window of this model. " } else { "" };
    let more = if is_exact { "" } else { " or more" };
    format!(
        "{preface}This model's maximum context length is {limit} tokens. However, your {field} resulted in {tokens} \
         tokens{more}. Please reduce the length of the {field}."
    )
}
