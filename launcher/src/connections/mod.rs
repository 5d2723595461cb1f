//! Accepts connections, and closes those that are slow, idle or one too many.

mod unread;
mod watched;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Request};
use futures::FutureExt;
use hyper::body::Incoming;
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

use self::unread::Unread;
use self::watched::{Answering, Phase, Watched};
use crate::flags::ConnectionFlags;

/// Descriptors for everything but connections.
const OTHER_FILES: u64 = 128;
/// For a request that was already on its way when its connection was to be closed.
const LAST_CALL: Duration = Duration::from_millis(100);
/// Closing a socket that has unread input resets it, and a client that is still sending would never see its refusal.
const LINGER: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Serving,
    /// Requests are still served, and each reply closes its connection.
    Leaving,
    Closing,
}

struct Door {
    routes: Router,
    flags: ConnectionFlags,
    stage: watch::Receiver<Stage>,
    /// Asks the connection that has waited longest for a request to make room.
    crowded: Notify,
}

/// Returns once the stage is `Closing` and every connection has ended. Dropping it ends them.
pub async fn serve(listener: TcpListener, routes: Router, flags: ConnectionFlags, mut stage: watch::Receiver<Stage>) {
    let door = Arc::new(Door { routes, flags, stage: stage.clone(), crowded: Notify::new() });
    let (most, mut open) = (most_connections(flags.max_connections.get()), JoinSet::new());
    loop {
        tokio::select! {
            biased;
            _ = stage.wait_for(|&stage| stage == Stage::Closing).map(drop) => break,
            Some(_) = open.join_next() => {}
            accepted = listener.accept(), if open.len() <= most => match accepted {
                Ok((stream, _)) => {
                    if open.len() == most {
                        door.crowded.notify_one();
                    }
                    open.spawn(converse(stream, door.clone()));
                }
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    sleep(PAUSE).await;
                }
            },
        }
    }
    // The kernel has let these in already, and would reset them.
    while let Some(Ok((stream, _))) = listener.accept().now_or_never() {
        open.spawn(converse(stream, door.clone()));
    }
    drop(listener);
    while open.join_next().await.is_some() {}
}

/// Raises the limit on open files as far as `wanted` needs and the system lets it.
fn most_connections(wanted: usize) -> usize {
    let (Rlimit { current, maximum }, needed) =
        (getrlimit(Resource::Nofile), (wanted as u64).saturating_add(OTHER_FILES));
    if current.is_some_and(|current| current < needed) {
        _ = setrlimit(Resource::Nofile, Rlimit { current: Some(needed.min(maximum.unwrap_or(u64::MAX))), maximum });
    }
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let most = files.saturating_sub(OTHER_FILES).clamp(1, wanted as u64) as usize;
    if most < wanted {
        warn!("the limit of {files} open files leaves room for {most} connections, not --max-connections {wanted}");
    }
    most
}

async fn converse(stream: TcpStream, door: Arc<Door>) {
    // Each token is a small write that should leave at once.
    _ = stream.set_nodelay(true);
    let (phases, mut phase) = watch::channel(Phase::Idle);
    let io = TokioIo::new(Watched::new(stream, phases.clone(), door.flags.write_timeout.duration()));
    let unread = &Unread::default();
    let answer = |request: Request<Incoming>| {
        let (answering, door) = (Answering::begin(phases.clone()), door.clone());
        async move {
            let Ok(mut response) = door.routes.clone().oneshot(request.map(|body| unread.track(body))).await;
            // A proxy would otherwise send its next client's request on a connection that is about to close.
            if unread.remains() || *door.stage.borrow() != Stage::Serving {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response.map(|body| answering.until_the_end_of(body)))
        }
    };
    let mut connection = http1::Builder::new().serve_connection(io, service_fn(answer));
    let verdict = tokio::select! {
        biased;
        _ = &mut connection => None,
        verdict = door.judge(&mut phase) => Some(verdict),
    };
    match verdict {
        None if unread.remains() => {
            _ = timeout(LINGER, copy(&mut connection.into_parts().io.into_inner(), &mut sink())).await;
        }
        None => {}
        Some(Verdict::Close) => {
            Pin::new(&mut connection).graceful_shutdown();
            _ = connection.await;
        }
        Some(Verdict::Refuse(reason)) => connection.into_parts().io.into_inner().refuse(&reason),
    }
}

enum Verdict {
    /// Once what has been answered is written.
    Close,
    /// For a request whose headers are not all there.
    Refuse(String),
}

impl Door {
    /// Resolves when a connection that is between requests has had its time.
    async fn judge(&self, phase: &mut watch::Receiver<Phase>) -> Verdict {
        let mut stage = self.stage.clone();
        loop {
            let now = *phase.borrow_and_update();
            let patience =
                if now == Phase::Idle { self.flags.idle_timeout } else { self.flags.read_timeout }.duration();
            let closing = async {
                _ = stage.wait_for(|&stage| stage == Stage::Closing).await;
                sleep(LAST_CALL).await;
            };
            // The connection that makes the crowd must not be the one to go.
            let crowded = async {
                sleep(LAST_CALL).await;
                self.crowded.notified().await;
            };
            let reason = tokio::select! {
                biased;
                _ = phase.changed() => continue,
                () = sleep(patience), if now != Phase::Answering => format!("within {patience:?} (--read-timeout)"),
                () = crowded, if now != Phase::Answering => "before another client needs the room (--max-connections)".into(),
                () = closing, if now != Phase::Answering => "before the server stops".into(),
            };
            return match now {
                Phase::Headers => Verdict::Refuse(format!("the request's headers must arrive {reason}")),
                _ => Verdict::Close,
            };
        }
    }
}
