//! Gives each request an account with the memory budget, and counts its reply there until the client has read it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use hyper::body::{Frame, SizeHint};

use super::Caller;
use crate::budget::{Budget, Held, Scope, Sending};
use crate::error::Error;

/// A reply up to this size fits its socket's buffers. A larger one is sent in such slices, which shows its progress.
const SLICE: usize = 64 << 10;
/// A smaller reply is sent even to a key that leaves others unread.
const LARGE_REPLY: usize = 1 << 20;

/// The routes take the budget as an `Extension`, and without one have no limit.
pub(crate) async fn metered(request: Request, next: Next) -> Result<Response, Error> {
    let Some((budget, caller)) = request.extensions().get::<Budget>().zip(request.extensions().get::<Caller>()) else {
        return Ok(next.run(request).await);
    };
    let scope = Scope::new(budget.open(caller.id()));
    let mut handler = pin!(next.run(request));
    let response = poll_fn(|context| scope.poll(|| handler.as_mut().poll(context))).await;
    let source = match response.body().size_hint().exact().map(|size| size as usize) {
        Some(..=SLICE) => return Ok(response),
        Some(size) => {
            let account = scope.account().clone();
            drop(scope);
            if size > LARGE_REPLY {
                account.check_unread()?;
            }
            Source::Whole(Some((account.hold(size)?, account.begin_sending(size))))
        }
        None => {
            scope.begin_stream();
            Source::Stream(scope)
        }
    };
    Ok(response.map(|body| Body::new(MeteredBody { body, source, rest: None })))
}

enum Source {
    /// What its one frame will be counted by.
    Whole(Option<(Held, Arc<Sending>)>),
    Stream(Scope),
}

struct MeteredBody {
    body: Body,
    source: Source,
    /// What is left of a large frame.
    rest: Option<(Bytes, Arc<Sending>)>,
}

/// A frame that is counted until the last of its slices has been written.
struct Counted {
    bytes: Bytes,
    _held: Held,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl HttpBody for MeteredBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { body, source, rest } = self.get_mut();
        loop {
            if let Some((mut bytes, sending)) = rest.take() {
                sending.note_read();
                let slice = bytes.split_to(bytes.len().min(SLICE));
                *rest = (!bytes.is_empty()).then_some((bytes, sending));
                return Poll::Ready(Some(Ok(Frame::data(slice))));
            }
            let mut poll = || Pin::new(&mut *body).poll_frame(context);
            let frame = ready!(if let Source::Stream(scope) = source { scope.poll(poll) } else { poll() });
            let bytes = match frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
                Some(bytes) if bytes.len() > SLICE => bytes.clone(),
                _ => return Poll::Ready(frame),
            };
            let counted = match source {
                Source::Whole(counted) => counted.take(),
                Source::Stream(scope) => {
                    Some((scope.account().hold_anyway(bytes.len()), scope.account().begin_sending(bytes.len())))
                }
            };
            let Some((held, sending)) = counted else { return Poll::Ready(frame) };
            *rest = Some((Bytes::from_owner(Counted { bytes, _held: held }), sending));
        }
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(0, |(bytes, _)| bytes.len() as u64);
        self.body.size_hint().exact().map_or_else(SizeHint::new, |size| SizeHint::with_exact(size + rest))
    }
}
