//! The accept loop. It also closes connections that are slow, idle or over the limit.

mod socket;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Request};
use futures::FutureExt;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{copy, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tracing::warn;

use self::socket::{Phase, Responding, TimedSocket};
use super::bytes::Unread;

/// File descriptors that are kept for everything but connections.
const RESERVED_DESCRIPTORS: u64 = 128;
/// How long a connection that is to be closed waits for a request that may already be on its way.
const GRACE: Duration = Duration::from_millis(100);
/// Closing a socket that has unread input resets it, and a client that is still sending would never see its refusal.
const LINGER: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// A timeout of `Duration::MAX` is no limit.
#[derive(Clone, Copy)]
pub struct ConnectionLimits {
    pub max_connections: usize,
    pub read_timeout: Duration,
    pub write_timeout: Duration,
    pub idle_timeout: Duration,
}

/// How far a graceful shutdown has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Serving,
    /// Requests are still served, and each reply closes its connection.
    Draining,
    Closing,
}

struct Listener {
    routes: Router,
    limits: ConnectionLimits,
    stage: watch::Receiver<Stage>,
    /// Asks the connection that has waited longest for a request to make room.
    at_capacity: Notify,
}

/// Returns once the stage is `Closing` and every connection has ended. Dropping it ends them.
pub async fn serve(listener: TcpListener, routes: Router, limits: ConnectionLimits, mut stage: watch::Receiver<Stage>) {
    let shared = Arc::new(Listener { routes, limits, stage: stage.clone(), at_capacity: Notify::new() });
    let (max, mut open) = (max_connections(limits.max_connections), JoinSet::new());
    loop {
        tokio::select! {
            biased;
            _ = stage.wait_for(|&stage| stage == Stage::Closing).map(drop) => break,
            Some(_) = open.join_next() => {}
            accepted = listener.accept(), if open.len() <= max => match accepted {
                Ok((stream, _)) => {
                    if open.len() == max {
                        shared.at_capacity.notify_one();
                    }
                    open.spawn(serve_connection(stream, shared.clone()));
                }
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_RETRY_DELAY).await;
                }
            },
        }
    }
    // The kernel has already accepted these, and would reset them if the listener were just dropped.
    while let Some(Ok((stream, _))) = listener.accept().now_or_never() {
        open.spawn(serve_connection(stream, shared.clone()));
    }
    drop(listener);
    while open.join_next().await.is_some() {}
}

/// Raises the limit on open files as far as `wanted` needs and the system lets it.
fn max_connections(wanted: usize) -> usize {
    let (Rlimit { current, maximum }, needed) =
        (getrlimit(Resource::Nofile), (wanted as u64).saturating_add(RESERVED_DESCRIPTORS));
    if current.is_some_and(|current| current < needed) {
        _ = setrlimit(Resource::Nofile, Rlimit { current: Some(needed.min(maximum.unwrap_or(u64::MAX))), maximum });
    }
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let max = files.saturating_sub(RESERVED_DESCRIPTORS).clamp(1, wanted as u64) as usize;
    if max < wanted {
        warn!("the limit of {files} open files leaves room for {max} connections, not --max-connections {wanted}");
    }
    max
}

async fn serve_connection(stream: TcpStream, shared: Arc<Listener>) {
    // Each token is a small write that should leave at once.
    _ = stream.set_nodelay(true);
    let (phases, mut phase) = watch::channel(Phase::Idle);
    let io = TokioIo::new(TimedSocket::new(stream, phases.clone(), shared.limits.write_timeout));
    let unread = &Unread::default();
    let respond = |mut request: Request<Incoming>| {
        unread.set(!request.body().is_end_stream());
        request.extensions_mut().insert(unread.clone());
        let (responding, shared) = (Responding::begin(phases.clone()), shared.clone());
        async move {
            let Ok(mut response) = shared.routes.clone().oneshot(request).await;
            // A proxy would otherwise send its next client's request on a connection that is about to close.
            if unread.remains() || *shared.stage.borrow() != Stage::Serving {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response.map(|body| responding.until_end_of(body)))
        }
    };
    let mut connection = http1::Builder::new().serve_connection(io, service_fn(respond));
    let expiry = tokio::select! {
        biased;
        _ = &mut connection => None,
        expiry = shared.wait_for_timeout(&mut phase) => Some(expiry),
    };
    match expiry {
        None if unread.remains() => {
            _ = timeout(LINGER, copy(&mut connection.into_parts().io.into_inner(), &mut sink())).await;
        }
        None => {}
        Some(Expiry::Close) => {
            Pin::new(&mut connection).graceful_shutdown();
            _ = connection.await;
        }
        Some(Expiry::Refuse(reason)) => connection.into_parts().io.into_inner().refuse(&reason),
    }
}

enum Expiry {
    /// Close once the last response is written.
    Close,
    /// Answer 408, because a request's headers are incomplete.
    Refuse(String),
}

impl Listener {
    /// Resolves when a connection that is not responding to a request has to be closed.
    async fn wait_for_timeout(&self, phase: &mut watch::Receiver<Phase>) -> Expiry {
        let mut stage = self.stage.clone();
        loop {
            let now = *phase.borrow_and_update();
            let limit = if now == Phase::Idle { self.limits.idle_timeout } else { self.limits.read_timeout };
            let closing = async {
                _ = stage.wait_for(|&stage| stage == Stage::Closing).await;
                sleep(GRACE).await;
            };
            // The delay keeps the connection that went over the limit from being the one that is closed.
            let at_capacity = async {
                sleep(GRACE).await;
                self.at_capacity.notified().await;
            };
            let reason = tokio::select! {
                biased;
                _ = phase.changed() => continue,
                () = sleep(limit), if now != Phase::Responding => format!("within {limit:?} (--read-timeout)"),
                () = at_capacity, if now != Phase::Responding => "before another client needs the room (--max-connections)".into(),
                () = closing, if now != Phase::Responding => "before the server stops".into(),
            };
            return match now {
                Phase::Headers => Expiry::Refuse(format!("the request's headers must arrive {reason}")),
                _ => Expiry::Close,
            };
        }
    }
}
