//! Who may call, from where, and with how much.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::Error;

pub struct Access {
    pub api_key: Option<String>,
    /// The origins that browsers may call from. With none, or with `*`, any.
    pub origins: Vec<HeaderValue>,
    pub payload_limit: usize,
}

impl Access {
    pub(super) fn cors(&self) -> CorsLayer {
        let any = self.origins.is_empty() || self.origins.iter().any(|origin| origin == "*");
        let origins = if any { AllowOrigin::any() } else { AllowOrigin::list(self.origins.clone()) };
        CorsLayer::new()
            .allow_origin(origins)
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
    }
}

pub(super) async fn guard(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    match &access.api_key {
        Some(key) if !given.is_some_and(|given| given.as_bytes().ct_eq(key.as_bytes()).into()) => {
            let reason = "this server needs its API key, in the header `Authorization: Bearer KEY`".into();
            super::refuse(request.uri().path(), Error::Unreadable { status: StatusCode::UNAUTHORIZED, reason })
        }
        _ => next.run(request).await,
    }
}
