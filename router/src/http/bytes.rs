//! A request's body as bytes: inflated, and within the limits on its size and on the time that it may take.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_ENCODING;
use axum::http::{Extensions, HeaderMap};
use flate2::read::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use futures::StreamExt;
use serde_json::Value;
use tokio::time::timeout;

use super::Access;
use crate::budget::costs::parsing;
use crate::budget::{Account, Held};
use crate::error::{Error, Rejection};

/// No data inflates to more than this many times its size.
const MOST_COMPRESSION: usize = 1032;

/// What holds for a body beside its size. The routes take it as an `Extension`, and without one use the defaults.
#[derive(Clone, Copy, Debug)]
pub struct BodyLimits {
    /// How long the whole body may take to arrive.
    pub time: Duration,
    /// How deep lists and objects may be nested.
    pub depth: usize,
    /// How many items a list or an object may have. Numbers are not counted, since token ids have a limit of their own.
    pub items: usize,
    /// The largest body that has images or audio.
    pub media_bytes: usize,
    /// The longest recording, if there is a limit.
    pub audio_seconds: Option<f64>,
}

/// A route with this `Extension` takes a body past --payload-limit, if only its images make it so. The function counts
/// their bytes.
#[derive(Clone, Copy)]
pub(crate) struct TakesImages(pub(crate) fn(&Value) -> usize);

/// The limits on a body's size.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    text: usize,
    /// The most bytes with images, on a route that takes them.
    with_images: Option<(usize, TakesImages)>,
}

impl Sizes {
    pub(super) fn of(extensions: &Extensions) -> Self {
        let text = extensions.get::<Arc<Access>>().map_or(0, |access| access.payload_limit);
        let media = extensions.get::<BodyLimits>().map(|limits| limits.media_bytes).filter(|&media| media > text);
        Self { text, with_images: media.zip(extensions.get().copied()) }
    }

    pub(super) fn counting(self, images: TakesImages) -> Self {
        Self { with_images: self.with_images.map(|(most, _)| (most, images)), ..self }
    }

    fn most(self) -> usize {
        self.with_images.map_or(self.text, |(most, _)| most)
    }

    /// Refuses a `body` of this `length` in which more than the limit is not images.
    pub(super) fn check_text(self, body: &Value, length: usize) -> Result<(), Error> {
        match self.with_images.filter(|_| length > self.text) {
            Some((_, TakesImages(count))) if length.saturating_sub(count(body)) > self.text => {
                Err(self.too_much_text())
            }
            _ => Ok(()),
        }
    }

    fn too_much_text(self) -> Error {
        let most = self.text;
        Rejection::TooLarge
            .because(format!("the request's body must be at most {most} bytes beside its images (--payload-limit)"))
    }
}

impl BodyLimits {
    /// The deepest that the JSON parser goes.
    pub const DEEPEST: usize = 127;
}

impl Default for BodyLimits {
    fn default() -> Self {
        Self { time: Duration::MAX, depth: Self::DEEPEST, items: usize::MAX, media_bytes: 0, audio_seconds: None }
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

    /// The handler begins off the runtime, so it may parse them at once.
    async fn from_request(request: Request, _: &S) -> Result<Self, Error> {
        let (body, held) = Self::read(request).await?;
        held.into_iter().for_each(Held::keep);
        if let Some(account) = Account::current() {
            account.step_aside(parsing(body.bytes.len())).await;
        }
        Ok(body)
    }
}

impl Bytes {
    /// Also returns their memory in the request's account.
    pub(super) async fn read(request: Request) -> Result<(Self, Option<Held>), Error> {
        let (head, body) = request.into_parts();
        let sizes = Sizes::of(&head.extensions);
        let limits = head.extensions.get::<BodyLimits>().copied().unwrap_or_default();
        let (compression, time) = (compression(&head.headers)?, limits.time);
        let too_slow =
            |_| Rejection::TooSlow.because(format!("the request's body must arrive within {time:?} (--read-timeout)"));
        let empty = Buffer { is_packed: compression.is_some(), ..Buffer::new(sizes, "")? };
        let mut buffer = timeout(time, gather(body, empty)).await.map_err(too_slow)??;
        head.extensions.get::<Unread>().inspect(|unread| unread.set(false));
        if let Some(compression) = compression {
            let (account, inflated) = (Account::current(), Buffer::new(sizes, " once it is inflated")?);
            let size = buffer.bytes.len().saturating_mul(MOST_COMPRESSION).min(sizes.most());
            let job = move || inflate(&buffer, compression, inflated);
            buffer = if let Some(account) = account { account.run(size, job).await?? } else { job()? };
        }
        Ok((Self { bytes: buffer.bytes, limits }, buffer.held))
    }
}

/// Bytes that are counted as they come, so that a client which only announces a large body takes nothing.
struct Buffer {
    bytes: Vec<u8>,
    held: Option<Held>,
    sizes: Sizes,
    /// What the refusal of too many adds.
    when: &'static str,
    /// Whether the bytes are still compressed.
    is_packed: bool,
}

impl Buffer {
    fn new(sizes: Sizes, when: &'static str) -> Result<Self, Error> {
        let held = Account::current().map(|account| account.hold(0)).transpose()?;
        Ok(Self { bytes: Vec::new(), held, sizes, when, is_packed: false })
    }

    fn check_length(&self, length: usize) -> Result<(), Error> {
        let (most, when) = (self.sizes.most(), self.when);
        if length <= most {
            return Ok(());
        }
        let flag = if self.sizes.with_images.is_some() { "--media-payload-limit" } else { "--payload-limit" };
        let reason = format!("the request's body must be at most {most} bytes{when} ({flag})");
        Err(Rejection::TooLarge.because(reason))
    }

    fn push(&mut self, chunk: &[u8]) -> Result<(), Error> {
        self.check_length(self.bytes.len() + chunk.len())?;
        self.held.iter_mut().try_for_each(|held| held.grow(chunk.len()))?;
        let was_text = self.bytes.len() <= self.sizes.text;
        self.bytes.extend_from_slice(chunk);
        // An image must have begun by now, so the rest of a body that is all text need not be read.
        let has = |sign: &[u8]| self.bytes.windows(sign.len()).any(|window| window.eq_ignore_ascii_case(sign));
        if was_text && self.bytes.len() > self.sizes.text && !self.is_packed && !has(b"base64") && !has(b"\"data\"") {
            return Err(self.sizes.too_much_text());
        }
        Ok(())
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

async fn gather(body: axum::body::Body, mut buffer: Buffer) -> Result<Buffer, Error> {
    let announced = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
    buffer.check_length(announced)?;
    Account::current().map_or(Ok(()), |account| account.check_size(announced))?;
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        buffer.push(&chunk.map_err(|error| Error::malformed(format!("the request's body broke off: {error}")))?)?;
    }
    Ok(buffer)
}

fn inflate(packed: &Buffer, compression: Compression, mut inflated: Buffer) -> Result<Buffer, Error> {
    let bytes = &packed.bytes[..];
    let has_zlib_header = matches!(*bytes, [a, b, ..] if a & 15 == 8 && u16::from_be_bytes([a, b]).is_multiple_of(31));
    let mut decoder: Box<dyn Read> = match compression {
        Compression::Gzip => Box::new(MultiGzDecoder::new(bytes)),
        Compression::Deflate if has_zlib_header => Box::new(ZlibDecoder::new(bytes)),
        // HTTP's deflate is zlib's format, but not every client knows that.
        Compression::Deflate => Box::new(DeflateDecoder::new(bytes)),
    };
    let broken = |error| {
        Error::malformed(format!("the request's body is not compressed as its `Content-Encoding` says: {error}"))
    };
    let mut chunk = vec![0; 32 << 10];
    loop {
        match decoder.read(&mut chunk).map_err(broken)? {
            0 => return Ok(inflated),
            length => inflated.push(&chunk[..length])?,
        }
    }
}
