//! Who may call, from where, and with how much.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use super::Browsers;
use crate::error::{Error, Rejection};

pub(crate) const KEY_HEADER: &str = "x-api-key";

pub struct Access {
    /// Any of them admits a request. Without one, every request is admitted.
    pub api_keys: Vec<String>,
    pub browsers: Browsers,
    pub payload_limit: usize,
}

/// A hash of the key that a request was admitted with. What is stored for one caller is hidden from the others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Caller([u8; 32]);

impl Caller {
    pub(crate) fn of(key: &[u8]) -> Self {
        Self(blake3::hash(key).into())
    }

    pub(super) fn id(self) -> [u8; 32] {
        self.0
    }
}

impl Access {
    /// Either header may hold the key: a proxy or an SDK often fills the other with something of its own. A server
    /// without a key admits any, and still tells them apart.
    fn admit(&self, headers: &HeaderMap) -> Option<Caller> {
        let given = headers.get(AUTHORIZATION).and_then(bearer_token).into_iter();
        let mut given = given.chain(headers.get(KEY_HEADER).map(HeaderValue::as_bytes));
        if self.api_keys.is_empty() {
            return Some(Caller::of(given.next().unwrap_or_default()));
        }
        given.find(|given| self.api_keys.iter().any(|key| given.ct_eq(key.as_bytes()).into())).map(Caller::of)
    }
}

fn bearer_token(header: &HeaderValue) -> Option<&[u8]> {
    let (scheme, token) = header.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token)
}

pub(crate) async fn require_key(
    State(access): State<Arc<Access>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Error> {
    if let Some(caller) = access.admit(request.headers()) {
        request.extensions_mut().insert(caller);
        return Ok(next.run(request).await);
    }
    let reason = "this server needs its API key, in the header `Authorization: Bearer KEY` or `x-api-key: KEY`";
    Err(Rejection::Unauthorized.because(reason))
}

pub(crate) async fn screen_browsers(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Result<Response, Error> {
    let objection = access.browsers.objection(!access.api_keys.is_empty(), request.method(), request.headers());
    let Some(reason) = objection else { return Ok(next.run(request).await) };
    // The browser keeps the reply from the page, so the log may be the only place where its user finds the remedy.
    tracing::warn!("{reason}");
    Err(Rejection::Forbidden.because(reason))
}
