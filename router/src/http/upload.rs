//! A `multipart/form-data` body with one file. A large file goes to an unnamed temporary file as it arrives.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::body::{Body, HttpBody};
use axum::extract::multipart::{Field, MultipartError};
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use penstock_audio::Recording;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};

use super::bytes::Unread;
use super::{BodyLimits, Caller};
use crate::budget::{Account, Held};
use crate::error::{Error, Rejection};

const FILE: &str = "file";
/// A file is written to the disk in pieces of this size, and a smaller one stays in memory.
const PIECE: usize = 1 << 20;
/// The most of a body that may be in memory: its other fields, its headers, and what has yet to be written.
const MOST_IN_MEMORY: usize = 4 << 20;
const MOST_FIELDS: usize = 256;
/// `--read-timeout` is allowed again for each so many bytes.
const BYTES_A_TIMEOUT: usize = 2_000_000;
/// All temporary files together may be as large as this many of the largest uploads.
const LARGEST_AT_ONCE: usize = 4;

/// The bytes that each key has in temporary files.
static SPOOLED: Mutex<BTreeMap<Option<Caller>, usize>> = Mutex::new(BTreeMap::new());

pub(crate) struct Upload {
    /// The other fields in order, each with its name.
    pub(crate) fields: Vec<(String, String)>,
    pub(crate) file: Recording,
    /// Keep it for as long as the file is in use.
    pub(crate) room: Room,
}

/// What an upload takes of the disk and of the memory.
pub(crate) struct Room {
    caller: Option<Caller>,
    spooled: Arc<AtomicUsize>,
    _held: Option<Held>,
}

impl Room {
    fn new(caller: Option<Caller>) -> Self {
        Self { caller, spooled: Arc::default(), _held: None }
    }

    /// Counts more `bytes` on the disk. No key may take it all: it leaves room for another's `largest` upload.
    fn grow(&self, bytes: usize, largest: usize) -> Result<(), Error> {
        let mut spooled = SPOOLED.lock();
        self.spooled.fetch_add(bytes, Relaxed);
        let own = *spooled.entry(self.caller).and_modify(|own| *own += bytes).or_insert(bytes);
        let fits = own <= largest.saturating_mul(LARGEST_AT_ONCE - 1)
            && spooled.values().sum::<usize>() <= largest.saturating_mul(LARGEST_AT_ONCE);
        if fits { Ok(()) } else { Err(Error::Overloaded) }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut spooled = SPOOLED.lock();
        spooled.entry(self.caller).and_modify(|own| *own -= self.spooled.load(Relaxed));
        spooled.retain(|_, own| *own > 0);
    }
}

impl<S: Send + Sync> FromRequest<S> for Upload {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self, Error> {
        let limits = request.extensions().get::<BodyLimits>().copied().unwrap_or_default();
        let unread = request.extensions().get::<Unread>().cloned();
        check_length(request.body().size_hint().lower().try_into().unwrap_or(usize::MAX), limits)?;
        let mut room = Room::new(request.extensions().get::<Caller>().copied());
        let mut request = request.map(|body| limited(body, limits, room.spooled.clone()));
        DefaultBodyLimit::disable().apply(&mut request);
        let mut form = Multipart::from_request(request, state).await.map_err(|_| {
            Error::malformed(
                "the request must be multipart/form-data with the audio in `file`, as in curl -F file=@a.wav",
            )
        })?;

        let (mut fields, mut file, mut in_memory) = (Vec::new(), None, 0);
        while let Some(field) = form.next_field().await.map_err(broken)? {
            match field.name().unwrap_or_default().to_owned() {
                _ if fields.len() == MOST_FIELDS => {
                    return Err(Error::malformed(format!("the form must have at most {MOST_FIELDS} fields")));
                }
                name if name == FILE && file.is_some() => return Err(Error::invalid(FILE, "must be given only once")),
                name if name == FILE => {
                    let (recording, bytes) = spool(field, limits, &room).await?;
                    (file, in_memory) = (Some(recording), in_memory + bytes);
                }
                name => {
                    let text = field.text().await.map_err(broken)?;
                    in_memory += text.len();
                    fields.push((name, text));
                }
            }
        }
        unread.inspect(|unread| unread.set(false));
        drop(form);
        room._held = Account::current().map(|account| account.hold(in_memory)).transpose()?;
        Ok(Self { fields, file: file.ok_or_else(|| Error::invalid(FILE, "is required"))?, room })
    }
}

fn check_length(length: usize, BodyLimits { media_bytes, .. }: BodyLimits) -> Result<(), Error> {
    let reason = || format!("the request's body must be at most {media_bytes} bytes (--media-payload-limit)");
    if length > media_bytes { Err(Rejection::TooLarge.because(reason())) } else { Ok(()) }
}

/// The same body, which fails once it is too large or too slow. The parser keeps all that it has not made sense of, so
/// whatever has not been `spooled` counts as memory.
fn limited(body: Body, limits: BodyLimits, spooled: Arc<AtomicUsize>) -> Body {
    let held = Account::current().map(|account| account.hold_anyway(0));
    let start = (body.into_data_stream(), 0_usize, Instant::now(), held, spooled);
    Body::from_stream(stream::try_unfold(start, move |(mut chunks, before, began, mut held, spooled)| async move {
        let (time, left) = (limits.time, limits.time.saturating_sub(began.elapsed()));
        let too_slow = |_| {
            let rule = format!("each {BYTES_A_TIMEOUT} bytes of the request's body must arrive within {time:?}");
            Rejection::TooSlow.because(format!("{rule} (--read-timeout)"))
        };
        let Some(chunk) = timeout(left, chunks.next()).await.map_err(too_slow)? else { return Ok(None) };
        let chunk = chunk.map_err(|error| Error::malformed(format!("the request's body broke off: {error}")))?;
        let length = before + chunk.len();
        // A quick start saves up no time, in which a client could then keep its room and send next to nothing.
        let began = if length / BYTES_A_TIMEOUT > before / BYTES_A_TIMEOUT { Instant::now() } else { began };
        check_length(length, limits)?;
        let in_memory = length - spooled.load(Relaxed);
        if in_memory > MOST_IN_MEMORY {
            return Err(Rejection::TooLarge.because(format!("only the form's `{FILE}` may be over 2 MB")));
        }
        held.iter_mut().try_for_each(|held| held.resize(in_memory))?;
        Ok(Some((chunk, (chunks, length, began, held, spooled))))
    }))
}

fn broken(error: MultipartError) -> Error {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let own = causes.find_map(|cause| cause.downcast_ref::<Error>().cloned());
    own.unwrap_or_else(|| Error::malformed(format!("the request's form is not valid: {:.200}", error.body_text())))
}

/// Also returns how many of the file's bytes stay in memory.
async fn spool(mut field: Field<'_>, limits: BodyLimits, room: &Room) -> Result<(Recording, usize), Error> {
    let unwritable = |error| Error::Unavailable(format!("the server cannot keep the upload in its TMPDIR: {error}"));
    let (mut piece, mut file) = (Vec::new(), None::<File>);
    loop {
        let chunk = field.chunk().await.map_err(broken)?;
        piece.extend_from_slice(chunk.as_deref().unwrap_or_default());
        if piece.len() >= PIECE || chunk.is_none() && file.is_some() {
            room.grow(piece.len(), limits.media_bytes)?;
            let (open, piece) = (file.take(), take(&mut piece));
            let write = move || -> io::Result<File> {
                let mut file = open.map_or_else(tempfile::tempfile, Ok)?;
                file.write_all(&piece).map(|()| file)
            };
            file = Some(spawn_blocking(write).await?.map_err(unwritable)?);
        }
        if chunk.is_none() {
            let in_memory = piece.len();
            return Ok((file.map_or_else(|| Ok(piece.into()), Recording::of_file).map_err(unwritable)?, in_memory));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_key_leaves_room_on_the_disk_for_another() {
        let room = |key: &str| Room::new(Some(Caller::of(key.as_bytes())));
        let (greedy, light) = ([room("greedy"), room("greedy"), room("greedy")], room("light"));
        assert!(greedy.iter().all(|room| room.grow(100, 100).is_ok()));
        assert!(room("greedy").grow(1, 100).is_err());
        assert!(light.grow(100, 100).is_ok());
        assert!(room("third").grow(1, 100).is_err());
        drop((greedy, light));
        assert!(SPOOLED.lock().is_empty());
    }
}
