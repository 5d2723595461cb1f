//! Starts the server, and shuts it down gracefully.

mod address;
mod budget;
mod platforms;
pub mod sagemaker;
mod traces;
mod triton;

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use axum::Extension;
use clap::ArgMatches;
use metrics_exporter_prometheus::PrometheusHandle;
use penstock_protocol::LoadError;
use penstock_router::api::routes;
use penstock_router::http::Access;
use penstock_router::http::listener::{self, Stage};
use penstock_router::keys::Keys;
use penstock_router::registry::Registry;
use penstock_router::service::RequestLimits;
use penstock_router::telemetry::{ModelLabel, install_recorder, observed};
use serde_json::json;
use tokio::net::TcpSocket;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use self::platforms::Deployment;
use self::traces::Traces;
use crate::cli::flags::Flags;
use crate::cli::models;
use crate::error::system_error;
use crate::load::Plan;
use crate::machine::cores;
use crate::machine::device::available_memory;
use crate::models::{CheckedModels, ServiceFlags};
use crate::signals::StopSignals;

const BACKLOG: u32 = 1024;
/// How long the remaining clients get to receive their shutdown error.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);
/// A histogram keeps every value until upkeep runs, whether or not anyone reads the metrics.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

/// `flags` were made of what was `given`. `task` is SageMaker's `HF_TASK`.
pub async fn run(mut flags: Flags, given: &ArgMatches, task: Option<String>) -> Result<(), LoadError> {
    let started = Instant::now();
    flags.check()?;
    let keys = Keys::new(&flags.server.api_key, flags.server.api_keys_file.clone())?;
    let deployment = Deployment::prepare(&mut flags, task)?;
    let (Flags { engine, served, several, server, connections, traces, .. }, mut signals) =
        (flags, StopSignals::listen()?);
    let (router_memory, workers) = (connections.router_memory(available_memory()), engine.text.validation_workers);
    let threads = cores::threads(&engine.compute);
    let all = models::list((engine, served), several.models_file.as_deref(), given)?;
    deployment.check_count(all.len())?;
    let traces = Traces::start(&traces)?;
    // Binding finds a taken port before a long download does. Until `listen`, connections are still refused.
    let host = address::choose(server.hostname.as_deref(), server.default_address).await?;
    let (address, browsers) = (SocketAddr::new(host, server.port), server.browsers(host));
    let socket = bind(address).map_err(port_error(address))?;
    let labels = Vec::from_iter(all.iter().map(|model| ModelLabel::new(&model.names()[0])));
    let service_flags = ServiceFlags {
        runner: server.runner,
        follows_vllm: server.vllm_defaults,
        compute_type: server
            .compute_type
            .as_ref()
            .and_then(|it| it.to_str().ok())
            .filter(|it| !it.is_empty())
            .map(Into::into),
        input_key: server.input_key.clone().filter(|key| !key.is_empty()),
    };
    let starting = async {
        let checked = CheckedModels::read(all, several.models_memory.map(usize::from)).await?;
        let (metrics, config) =
            (start_metrics(&labels, &checked)?, checked.plans().next().map(Plan::config).transpose()?);
        Ok::<_, LoadError>((checked.start(service_flags, threads).await?, metrics, config.unwrap_or_default()))
    };
    let (mut models, metrics, config) = tokio::select! {
        started = starting => started?,
        () = signals.recv() => return Ok(()),
    };
    let registry = models.registry.clone();
    let first = registry.models().iter().find_map(|model| Some((model.name(), model.service().ok()?)));
    let (name, service) = first.ok_or_else(|| LoadError::new("no model can serve", "The reasons are above."))?;
    let platforms = deployment.serving(&service, &config, server.response_store_bytes)?;
    platforms.sagemaker.check(&service).await?;
    let (route, body) = service.example_request();
    let body = if labels.len() > 1 { format!("{{\"model\": {}, {}", json!(name), &body[1..]) } else { body.into() };
    drop(service);

    let listener = socket.listen(BACKLOG).map_err(port_error(address))?;
    let address = listener.local_addr().map_err(port_error(address))?;
    announce(address, keys.are_required(), (route, &body), started.elapsed());
    let budget = budget::start(router_memory, workers);
    let access = Access { keys, browsers, payload_limit: connections.payload_limit };
    let routes = observed(routes(registry.clone(), access, platforms, metrics))
        .layer(Extension(connections.body_limits()))
        .layer(Extension(budget));
    let stage = watch::Sender::new(Stage::Serving);
    tokio::spawn(listener::serve(listener, routes, connections.limits(), stage.subscribe()));

    let grace_period = Duration::from_secs(server.graceful_termination_timeout);
    let result = tokio::select! {
        error = models.failure() => Err(error),
        () = drain(&mut signals, &registry, &stage, server.drain_delay.0, grace_period) => Ok(()),
    };
    let reason =
        if result.is_ok() { "the server is stopping" } else { "the server's model keeps failing, so it is stopping" };
    let left = registry.abort_all(&format!("{reason}; send the request again"));
    if left > 0 {
        warn!("{left} requests are cut short, and told so");
    }
    stage.send_replace(Stage::Closing);
    _ = tokio::join!(timeout(SHUTDOWN_GRACE, stage.closed()), models.stop());
    traces.finish().await;
    result
}

/// Waits for a signal, and then for the connections to end, for `grace_period` or until a second signal.
async fn drain(
    signals: &mut StopSignals,
    registry: &Registry,
    stage: &watch::Sender<Stage>,
    delay: Duration,
    grace_period: Duration,
) {
    signals.recv().await;
    info!("stopping: running requests have {grace_period:?} to end, or until a second signal");
    registry.drain();
    stage.send_replace(Stage::Draining);
    let drained = async {
        sleep(delay).await;
        stage.send_replace(Stage::Closing);
        stage.closed().await;
    };
    tokio::select! {
        () = drained => {}
        _ = timeout(grace_period, signals.recv()) => {}
    }
}

fn start_metrics(labels: &[ModelLabel], checked: &CheckedModels) -> Result<PrometheusHandle, LoadError> {
    let most =
        |limit: fn(&RequestLimits) -> usize| checked.plans().map(|it| limit(&it.validator.limits)).max().unwrap_or(1);
    let metrics = install_recorder(labels, most(|limits| limits.input_tokens), most(|limits| limits.total_tokens));
    let metrics = metrics.map_err(system_error("start the metrics"))?;
    let handle = metrics.clone();
    tokio::spawn(async move {
        loop {
            sleep(UPKEEP_INTERVAL).await;
            handle.run_upkeep();
        }
    });
    Ok(metrics)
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

fn announce(address: SocketAddr, needs_key: bool, (route, body): (&str, &str), took: Duration) {
    let host = if address.ip().is_unspecified() { IpAddr::from([127, 0, 0, 1]) } else { address.ip() };
    let (local, key) =
        (SocketAddr::new(host, address.port()), if needs_key { " -H \"Authorization: Bearer $API_KEY\"" } else { "" });
    if !needs_key && !address.ip().to_canonical().is_loopback() {
        warn!("there is no --api-key, so anyone who can reach port {} can use the model", address.port());
    }
    if !needs_key && std::env::var_os("VLLM_API_KEY").is_some_and(|key| !key.is_empty()) {
        warn!("VLLM_API_KEY is read only by `penstock serve MODEL`, so this server needs no key; set API_KEY");
    }
    info!("listening on http://{address}, {:.1} s after the start", took.as_secs_f64());
    info!("try: curl {local}{route}{key} {} '{body}'", if body.starts_with('{') { "--json" } else { "-F" });
}
