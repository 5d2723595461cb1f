//! From flags to a listening server, and down again.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::serve::ListenerExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use penstock_protocol::LoadError;
use penstock_router::{Access, routes};
use tokio::net::TcpSocket;
use tokio::sync::oneshot;
use tracing::info;

use crate::flags::Flags;
use crate::load::{Loaded, load};
use crate::stop::Stop;
use crate::system_error;

const BACKLOG: u32 = 1024;

pub async fn run(flags: Flags) -> Result<(), LoadError> {
    let started = Instant::now();
    flags.check()?;
    let (flags, mut stop) = (Arc::new(flags), Stop::listen()?);
    // Binding finds a taken port before a long download does. Until `listen`, connections are still refused.
    let address = SocketAddr::new(flags.server.address(), flags.server.port);
    let socket = bind(address).map_err(port_error(address))?;
    let metrics = PrometheusBuilder::new().install_recorder().map_err(std::io::Error::other);
    let metrics = metrics.map_err(system_error("start the metrics"))?;
    let Loaded { service, mut shards, engine_ended } = tokio::select! {
        loaded = load(flags.clone()) => loaded?,
        () = stop.signal() => return Ok(()),
    };

    let listener = socket.listen(BACKLOG).map_err(port_error(address))?;
    let address = listener.local_addr().map_err(port_error(address))?;
    announce(address, flags.server.api_key.is_some(), service.has_encoder(), started.elapsed());
    let server = &flags.server;
    let access = Access {
        api_key: server.api_key.clone(),
        origins: server.cors_allow_origin.clone(),
        payload_limit: server.payload_limit,
    };
    let (drain, draining) = oneshot::channel();
    // Each token is a small write that should leave at once.
    let serving = axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), routes(service, access, metrics));
    let serving = serving.with_graceful_shutdown(async { _ = draining.await });
    let patience = Duration::from_secs(server.graceful_termination_timeout);
    let out_of_patience = async {
        stop.signal().await;
        info!("stopping: running requests have {patience:?} to end, or until a second signal");
        _ = drain.send(());
        _ = tokio::time::timeout(patience, stop.signal()).await;
    };
    let result = tokio::select! {
        biased;
        served = serving => served.map_err(system_error("serve")),
        () = out_of_patience => Err(LoadError::new("stopped with requests still running", "They get --graceful-termination-timeout seconds after the first signal.")),
        death = shards.death() => Err(death),
        () = engine_fault(engine_ended) => Err(LoadError::new("the engine has stopped", "Its last words are above.")),
    };
    shards.stop().await;
    result
}

/// Resolves if the engine's thread has ended for a reason of its own. A shard's death tells its own cause.
async fn engine_fault(ended: oneshot::Receiver<std::io::Result<()>>) {
    if ended.await.is_ok() {
        std::future::pending::<()>().await;
    }
}

fn bind(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // A restart should not have to wait for the last run's connections to time out.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn port_error(address: SocketAddr) -> impl Fn(std::io::Error) -> LoadError {
    move |error| LoadError::new(format!("cannot listen on {address}: {error}"), "Choose another --port or --hostname.")
}

fn announce(address: SocketAddr, needs_key: bool, has_encoder: bool, took: Duration) {
    let example = if has_encoder { "translate English to German: Good morning." } else { "Once upon a time" };
    let host = if address.ip().is_unspecified() { IpAddr::from([127, 0, 0, 1]) } else { address.ip() };
    let (local, key) =
        (SocketAddr::new(host, address.port()), if needs_key { " -H \"Authorization: Bearer $API_KEY\"" } else { "" });
    info!("listening on http://{address}, {:.1} s after the start", took.as_secs_f64());
    info!(
        r#"try: curl {local}/generate{key} --json '{{"inputs": "{example}", "parameters": {{"max_new_tokens": 20}}}}'"#
    );
}
