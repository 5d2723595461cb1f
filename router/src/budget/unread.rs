//! Large replies that their clients have stopped reading. A key may have only a few, since each could otherwise keep
//! its share of the budget until --write-timeout.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::held::{KeyId, refusal};
use crate::error::Error;

/// A reply is unread once its client has taken none of it for this long.
const STALL: Duration = Duration::from_secs(1);
/// A key with this many bytes of unread replies gets no further large reply.
const MOST_UNREAD: usize = 32 << 20;

#[derive(Default)]
pub(super) struct UnreadReplies(Mutex<Vec<Weak<Sending>>>);

/// A large reply, or a large part of a stream, on its way to the client.
pub(crate) struct Sending {
    key: KeyId,
    bytes: usize,
    last_read: Mutex<Instant>,
}

impl UnreadReplies {
    pub(super) fn check(&self, key: KeyId) -> Result<(), Error> {
        let replies = self.0.lock();
        let is_unread = |reply: &Arc<Sending>| reply.key == key && reply.last_read.lock().elapsed() > STALL;
        match replies.iter().filter_map(Weak::upgrade).filter(is_unread).map(|reply| reply.bytes).sum() {
            ..MOST_UNREAD => Ok(()),
            unread => Err(refusal(&format!("{unread} bytes of earlier replies are unread; read them, and ask again"))),
        }
    }

    pub(super) fn add(&self, key: KeyId, bytes: usize) -> Arc<Sending> {
        let (mut replies, reply) = (self.0.lock(), Arc::new(Sending { key, bytes, last_read: Instant::now().into() }));
        replies.retain(|reply| reply.strong_count() > 0);
        replies.push(Arc::downgrade(&reply));
        reply
    }
}

impl Sending {
    pub(crate) fn note_read(&self) {
        *self.last_read.lock() = Instant::now();
    }
}
