//! Whether a request's body was read to its end. If it was not, no other request can follow it on its connection.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};

/// Whether some of a connection's latest request is still unread.
#[derive(Clone, Default)]
pub struct Unread(Arc<AtomicBool>);

impl Unread {
    pub fn track(&self, body: Incoming) -> Tracked {
        self.0.store(!body.is_end_stream(), Ordering::Relaxed);
        Tracked { body, unread: self.clone() }
    }

    pub fn remains(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

pub struct Tracked {
    body: Incoming,
    unread: Unread,
}

impl Body for Tracked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if frame.is_none() || self.body.is_end_stream() {
            self.unread.0.store(false, Ordering::Relaxed);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
