//! A socket that reports the phase of its request, and times out a peer that does not read.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Idle,
    Headers,
    Responding,
}

pub struct TimedSocket {
    stream: TcpStream,
    phase: watch::Sender<Phase>,
    write_timeout: Duration,
    /// The write timeout, which runs while the peer accepts no bytes.
    stall: Option<Pin<Box<Sleep>>>,
}

impl TimedSocket {
    pub fn new(stream: TcpStream, phase: watch::Sender<Phase>, write_timeout: Duration) -> Self {
        Self { stream, phase, write_timeout, stall: None }
    }

    /// Answers 408, if the socket takes it at once, and closes.
    pub fn refuse(self, reason: &str) {
        let body = json!({"error": reason, "error_type": "validation"}).to_string();
        let head = "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-type: application/json";
        _ = self.stream.try_write(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes());
    }

    fn with_timeout(&mut self, context: &mut Context, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if written.is_ready() {
            self.stall = None;
            return written;
        }
        ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(self.write_timeout))).as_mut().poll(context));
        tracing::info!("a client has read nothing for {:?} (--write-timeout), and is cut off", self.write_timeout);
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for TimedSocket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        if !buffer.filled().is_empty() && *self.phase.borrow() == Phase::Idle {
            self.phase.send_replace(Phase::Headers);
        }
        Poll::Ready(read)
    }
}

impl AsyncWrite for TimedSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, parts);
        self.with_timeout(context, written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// Its connection is in `Phase::Responding` for as long as it lives.
pub struct Responding(watch::Sender<Phase>);

impl Responding {
    pub fn begin(phase: watch::Sender<Phase>) -> Self {
        phase.send_replace(Phase::Responding);
        Self(phase)
    }

    /// Hands it to the `body`, which is dropped once it has been sent.
    pub fn until_end_of(self, body: Body) -> Body {
        Body::new(body.inspect_frame(move |_| _ = &self))
    }
}

impl Drop for Responding {
    fn drop(&mut self) {
        self.0.send_replace(Phase::Idle);
    }
}
