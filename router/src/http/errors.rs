//! From a typed error to its status and headers.

use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::Serialize;

use crate::error::{Error, Rejection};

impl Error {
    /// The status on every route but TGI's.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Rejected { kind, .. } => match kind {
                Rejection::Malformed => StatusCode::BAD_REQUEST,
                Rejection::Unauthorized => StatusCode::UNAUTHORIZED,
                Rejection::Forbidden => StatusCode::FORBIDDEN,
                Rejection::NotFound | Rejection::UnknownModel => StatusCode::NOT_FOUND,
                Rejection::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
                Rejection::NotAcceptable => StatusCode::NOT_ACCEPTABLE,
                Rejection::TooSlow => StatusCode::REQUEST_TIMEOUT,
                Rejection::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
                Rejection::UnsupportedMediaType => StatusCode::UNSUPPORTED_MEDIA_TYPE,
                Rejection::OtherProtocol => StatusCode::UPGRADE_REQUIRED,
            },
            Self::Invalid { .. } | Self::TooLong { .. } | Self::Template(_) | Self::DeadEnd(_) => {
                StatusCode::BAD_REQUEST
            }
            Self::Overloaded | Self::Busy(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::Generation(_) | Self::Incomplete => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// The error rides along as an extension, and `api::errors` gives it the body of the API that the path belongs to.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status(), axum::Extension(self)).into_response()
    }
}

pub(crate) fn no_route(method: &Method, path: &str, kind: Rejection) -> Error {
    Error::Rejected { kind, reason: format!("there is no route {method} {path:.200}; /openapi.json lists them") }
}

/// Only a server that is overloaded or away is worth asking again, so only those statuses have `Retry-After`.
pub(crate) fn error_response(status: StatusCode, body: impl Serialize) -> Response {
    let remedy = match status {
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some(("retry-after", "1")),
        StatusCode::UNAUTHORIZED => Some(("www-authenticate", "Bearer")),
        _ => None,
    };
    (status, AppendHeaders(remedy), Json(body)).into_response()
}
