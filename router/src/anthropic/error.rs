//! Anthropic's errors.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::openapi::{self, RefOr};
use utoipa::{IntoResponses, ToSchema};

use crate::error::Error;
use crate::http::{refusal, refusals};

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicError)]
pub(crate) struct ErrorBody {
    r#type: &'static str,
    error: Cause,
}

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicErrorCause)]
pub(crate) struct Cause {
    r#type: &'static str,
    message: String,
}

impl Cause {
    pub(super) fn of(error: &Error) -> Self {
        let r#type = match error.status() {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        Self { r#type, message: error.to_string() }
    }
}

pub(crate) struct Refusal(pub(crate) Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        refusal(self.0.status(), ErrorBody { r#type: "error", error: Cause::of(&self.0) })
    }
}

impl IntoResponses for Refusal {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        refusals::<ErrorBody>(&[])
    }
}
