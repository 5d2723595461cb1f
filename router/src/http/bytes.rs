//! A request's body as bytes: inflated, and within the limits on its size and on the time that it may take.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRequest, Request};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_ENCODING;
use flate2::read::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use futures::StreamExt;
use tokio::time::timeout;

use super::Access;
use crate::error::{Error, Rejection};

/// What holds for a body beside its size. The routes take it as an `Extension`, and without one use the defaults.
#[derive(Clone, Copy, Debug)]
pub struct BodyLimits {
    /// How long the whole body may take to arrive.
    pub time: Duration,
    /// How deep lists and objects may be nested.
    pub depth: usize,
    /// How many items a list or an object may have. Numbers are not counted, since token ids have a limit of their own.
    pub items: usize,
}

impl BodyLimits {
    /// The deepest that the JSON parser goes.
    pub const DEEPEST: usize = 127;
}

impl Default for BodyLimits {
    fn default() -> Self {
        Self { time: Duration::MAX, depth: Self::DEEPEST, items: usize::MAX }
    }
}

/// Whether some of a connection's latest request is unread, so that no other can follow it. The listener gives it to
/// each request as an extension.
#[derive(Clone, Default)]
pub(super) struct Unread(Arc<AtomicBool>);

impl Unread {
    pub(super) fn set(&self, remains: bool) {
        self.0.store(remains, Ordering::Relaxed);
    }

    pub(super) fn remains(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

pub(crate) struct Bytes {
    pub(crate) bytes: Vec<u8>,
    /// The limits for the JSON that it holds.
    pub(crate) limits: BodyLimits,
}

impl<S: Sync> FromRequest<S> for Bytes {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self, Error> {
        let (head, body) = request.into_parts();
        let most = head.extensions.get::<Arc<Access>>().map_or(0, |access| access.payload_limit);
        let limits = head.extensions.get::<BodyLimits>().copied().unwrap_or_default();
        let (compression, time) = (compression(&head.headers)?, limits.time);
        let too_slow = format!("the request's body must arrive within {time:?} (--read-timeout)");
        let mut bytes = timeout(time, gather(body, most)).await.map_err(|_| Rejection::TooSlow.because(too_slow))??;
        head.extensions.get::<Unread>().inspect(|unread| unread.set(false));
        if let Some(compression) = compression {
            bytes = tokio::task::spawn_blocking(move || inflate(&bytes, compression, most)).await??;
        }
        Ok(Self { bytes, limits })
    }
}

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Deflate,
}

fn compression(headers: &HeaderMap) -> Result<Option<Compression>, Error> {
    let given: Vec<_> =
        headers.get_all(CONTENT_ENCODING).iter().map(|it| String::from_utf8_lossy(it.as_bytes())).collect();
    match given.join(", ").trim().to_ascii_lowercase().as_str() {
        // Some clients put the character set there.
        "" | "identity" | "utf-8" | "utf8" => Ok(None),
        "gzip" | "x-gzip" => Ok(Some(Compression::Gzip)),
        "deflate" => Ok(Some(Compression::Deflate)),
        other => Err(Rejection::UnsupportedMediaType
            .because(format!("`Content-Encoding` must be gzip or deflate, or be left out. Given: {other:.40}"))),
    }
}

async fn gather(body: axum::body::Body, most: usize) -> Result<Vec<u8>, Error> {
    if body.size_hint().lower() > most as u64 {
        return Err(too_large(most, ""));
    }
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| Error::malformed(format!("the request's body broke off: {error}")))?;
        if bytes.len() + chunk.len() > most {
            return Err(too_large(most, ""));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn inflate(bytes: &[u8], compression: Compression, most: usize) -> Result<Vec<u8>, Error> {
    let has_zlib_header = matches!(*bytes, [a, b, ..] if a & 15 == 8 && u16::from_be_bytes([a, b]).is_multiple_of(31));
    let decoder: Box<dyn Read> = match compression {
        Compression::Gzip => Box::new(MultiGzDecoder::new(bytes)),
        Compression::Deflate if has_zlib_header => Box::new(ZlibDecoder::new(bytes)),
        // HTTP's deflate is zlib's format, but not every client knows that.
        Compression::Deflate => Box::new(DeflateDecoder::new(bytes)),
    };
    let mut inflated = Vec::new();
    decoder.take((most as u64).saturating_add(1)).read_to_end(&mut inflated).map_err(|error| {
        Error::malformed(format!("the request's body is not compressed as its `Content-Encoding` says: {error}"))
    })?;
    if inflated.len() > most { Err(too_large(most, " once it is inflated")) } else { Ok(inflated) }
}

fn too_large(most: usize, when: &str) -> Error {
    Rejection::TooLarge.because(format!("the request's body must be at most {most} bytes{when} (--payload-limit)"))
}
