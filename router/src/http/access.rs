//! Who may call, from where, and with how much.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Browsers;
use crate::error::{Error, Rejection};
use crate::keys::{Call, Key, Keys};
use crate::telemetry::note_key;

pub(crate) const KEY_HEADER: &str = "x-api-key";

pub struct Access {
    pub keys: Keys,
    pub browsers: Browsers,
    pub payload_limit: usize,
}

/// A hash of the name of a request's key, or of what it sent to a server without keys.
/// What is stored for one caller is hidden from the others.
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
    /// The first of a request's keys that the server knows.
    pub(crate) fn key(&self, headers: &HeaderMap) -> Option<Arc<Key>> {
        given_keys(headers).find_map(|given| self.keys.find(given))
    }

    pub(crate) fn missing_key() -> Error {
        let reason = "this server needs its API key, in the header `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Rejection::Unauthorized.because(reason)
    }
}

/// Either header may hold the key: a proxy or an SDK often fills the other with something of its own.
fn given_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(AUTHORIZATION).and_then(bearer_token);
    bearer.into_iter().chain(headers.get(KEY_HEADER).map(HeaderValue::as_bytes))
}

fn bearer_token(header: &HeaderValue) -> Option<&[u8]> {
    let (scheme, token) = header.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token)
}

/// Admits a request that has a key and is within the key's limits, and gives it its [`Caller`] and its [`Call`].
pub(crate) async fn require_key(State(access): State<Arc<Access>>, mut request: Request, next: Next) -> Response {
    let key = access.key(request.headers());
    let caller = match &key {
        Some(key) => Caller::of(key.name.as_bytes()),
        None if access.keys.are_required() => return Access::missing_key().into_response(),
        // A server without keys admits any, and still tells them apart.
        None => Caller::of(given_keys(request.headers()).next().unwrap_or_default()),
    };
    key.iter().for_each(|key| note_key(&key.name));
    let call = Call::new(key);
    request.extensions_mut().insert(caller);
    request.extensions_mut().insert(call.clone());
    let response = match (request.method() == Method::POST).then(|| call.begin()).transpose() {
        Ok(_open) => next.run(request).await,
        Err((error, wait)) => ([(RETRY_AFTER, wait.as_secs())], error).into_response(),
    };
    // A server's only key has nobody to take from, and a proxy that uses it should soon try another replica.
    if response.status() == StatusCode::TOO_MANY_REQUESTS && access.keys.are_several() {
        call.pace_refusal().await;
    }
    response
}

pub(crate) async fn screen_browsers(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Result<Response, Error> {
    let objection = access.browsers.objection(access.keys.are_required(), request.method(), request.headers());
    let Some(reason) = objection else { return Ok(next.run(request).await) };
    // The browser keeps the reply from the page, so the log may be the only place where its user finds the remedy.
    tracing::warn!("{reason}");
    Err(Rejection::Forbidden.because(reason))
}
