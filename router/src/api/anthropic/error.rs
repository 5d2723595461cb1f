//! Anthropic's errors.

use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::Error;

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicError)]
pub(crate) struct ErrorBody {
    r#type: &'static str,
    error: Cause,
}

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicErrorCause)]
struct Cause {
    r#type: &'static str,
    message: String,
}

impl ErrorBody {
    pub(crate) fn of(error: &Error) -> Self {
        let r#type = match error.status() {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        Self { r#type: "error", error: Cause { r#type, message: error.to_string() } }
    }
}
