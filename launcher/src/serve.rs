//! From flags to a listening server, and down again.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::serve::ListenerExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use penstock_protocol::{Compute, LoadError, Setup};
use penstock_router::{
    Access, BatchLimits, Engine, Identity, ModelFacts, RequestLimits, Service, Tokenizer, Validator, routes,
};
use penstock_shard::Model;
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::flags::Flags;
use crate::limits::{self, Capacity};
use crate::shard::Shard;
use crate::source::{self, Source};
use crate::system_error;
use crate::text::{TokenizerConfig, generation_defaults};

const BACKLOG: u32 = 1024;
const MIB: usize = 1 << 20;

/// A model that is ready for requests.
struct Loaded {
    service: Service,
    shard: Shard,
    engine_ended: oneshot::Receiver<std::io::Result<()>>,
    example: &'static str,
}

pub async fn run(flags: Flags) -> Result<(), LoadError> {
    let started = Instant::now();
    flags.check()?;
    let mut stop = std::pin::pin!(stop_signal().map_err(system_error("listen for signals"))?);
    // Binding finds a taken port before a long download does. Until `listen`, connections are still refused.
    let address = SocketAddr::new(flags.server.address(), flags.server.port);
    let socket = bind(address).map_err(port_error(address))?;
    let metrics = PrometheusBuilder::new().install_recorder().map_err(std::io::Error::other);
    let metrics = metrics.map_err(system_error("start the metrics"))?;
    let Loaded { service, mut shard, engine_ended, example } = tokio::select! {
        loaded = load(&flags) => loaded?,
        () = &mut stop => return Ok(()),
    };

    let listener = socket.listen(BACKLOG).map_err(port_error(address))?;
    let address = listener.local_addr().map_err(port_error(address))?;
    announce(address, flags.server.api_key.is_some(), example, started.elapsed());
    let server = flags.server;
    let access =
        Access { api_key: server.api_key, origins: server.cors_allow_origin, payload_limit: server.payload_limit };
    let (drain, draining) = oneshot::channel();
    // Each token is a small write that should leave at once.
    let serving = axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), routes(service, access, metrics));
    let serving = serving.with_graceful_shutdown(async { _ = draining.await });
    let patience = Duration::from_secs(server.graceful_termination_timeout);
    let out_of_patience = async {
        stop.await;
        info!("stopping: running requests have {patience:?} to end");
        _ = drain.send(());
        tokio::time::sleep(patience).await;
    };
    let result = tokio::select! {
        biased;
        served = serving => served.map_err(system_error("serve")),
        () = out_of_patience => Err(LoadError::new("stopped with requests still running", "Raise --graceful-termination-timeout.")),
        death = shard.death() => Err(death),
        () = engine_fault(engine_ended) => Err(LoadError::new("the engine has stopped", "Its last words are above.")),
    };
    shard.stop().await;
    result
}

/// Resolves if the engine's thread has ended for a reason of its own. A shard's death tells its own cause.
async fn engine_fault(ended: oneshot::Receiver<std::io::Result<()>>) {
    if ended.await.is_ok() {
        std::future::pending::<()>().await;
    }
}

async fn load(flags: &Flags) -> Result<Loaded, LoadError> {
    let source = source::find(&flags.model).await?;
    let model = Model::open(&source.folder, &source.weights_folder, flags.model.precision())?;
    if !model.fallbacks().is_empty() {
        info!("weights: {}", model.fallbacks().join("; "));
    }
    if let unused @ [first, ..] = model.unused_tensors() {
        warn!("{} saved tensors are not used by this config, such as `{first}`", unused.len());
    }
    let config = TokenizerConfig::read(&source.folder, flags.model.tokenizer_config_path.as_deref())?;
    let template = config.chat_template(&source.folder)?;
    if let Some(fault) = template.fault() {
        warn!("the chat template does not compile, so chat requests will be refused: {fault}");
    }
    let (defaults, defaults_file) = generation_defaults(&source.folder, model.has_encoder())?;
    let capacity = Capacity {
        has_encoder: model.has_encoder(),
        positions: model.positions(),
        tokenizer_length: config.max_length(),
        layout: model.cache_layout(),
        block_bytes: model.block_bytes(),
        spare_bytes: limits::available_memory().saturating_sub(model.weight_bytes()),
    };
    let (limits, batch) = limits::derive(&flags.limits, &capacity)?;

    let setup = setup(flags, &source, &batch, if model.has_encoder() { limits.input_tokens } else { 0 });
    let threads = setup.compute.threads;
    let validator = async {
        let folder = source.folder.clone();
        let tokenizer = tokio::task::spawn_blocking(move || Tokenizer::load(&folder)).await;
        let tokenizer =
            Arc::new(tokenizer.map_err(std::io::Error::other).map_err(system_error("load the tokenizer"))??);
        let defaults =
            defaults.or_end_token(config.special_token("eos_token").and_then(|token| tokenizer.id_of(token)));
        let model =
            ModelFacts { input_vocabulary: model.input_vocabulary(), output_vocabulary: model.output_vocabulary() };
        let validator = Validator { tokenizer, template, defaults, model, limits, batch: batch.clone() };
        validator.check_defaults(defaults_file).map(|()| validator)
    };
    let ((shard, socket, ready), validator) = tokio::try_join!(Shard::start(setup, flags.json_output), validator)?;
    let (weights, cache) = (model.weight_bytes().div_ceil(MIB), batch.blocks * capacity.block_bytes / MIB);
    info!("{}: {weights} MiB of {} weights, and a KV cache of up to {cache} MiB", source.id, model.precision());
    info!("the shard runs {} kernels on {threads} threads, in process {}", ready.kernels, shard.process_id());
    let RequestLimits { input_tokens, total_tokens, .. } = validator.limits;
    info!("--max-input-tokens is {input_tokens}, and --max-total-tokens is {total_tokens}");

    let (engine, engine_ended) = Engine::start(socket, batch).map_err(system_error("start the engine"))?;
    let identity = Identity {
        model_id: source.id,
        sha: source.sha,
        pipeline_tag: source.pipeline_tag,
        dtype: model.precision().to_string(),
        device: "cpu".into(),
        validation_workers: flags.server.validation_workers,
    };
    let example = if model.has_encoder() { "translate English to German: Good morning." } else { "Once upon a time" };
    Ok(Loaded { service: Service::new(identity, validator, engine), shard, engine_ended, example })
}

fn setup(flags: &Flags, source: &Source, batch: &BatchLimits, longest_source: usize) -> Setup {
    let threads = flags.compute.threads.map_or_else(limits::compute_threads, usize::from);
    Setup {
        folder: source.folder.clone(),
        weights_folder: source.weights_folder.clone(),
        precision: flags.model.precision(),
        compute: Compute { kernels: flags.compute.kernels.clone(), threads },
        blocks: batch.blocks,
        step_tokens: batch.prefill_tokens + batch.sequences,
        source_tokens: batch.prefill_tokens.max(longest_source),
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

fn announce(address: SocketAddr, needs_key: bool, example: &str, took: Duration) {
    let host = if address.ip().is_unspecified() { IpAddr::from([127, 0, 0, 1]) } else { address.ip() };
    let (local, key) =
        (SocketAddr::new(host, address.port()), if needs_key { " -H \"Authorization: Bearer $API_KEY\"" } else { "" });
    info!("listening on http://{address}, {:.1} s after the start", took.as_secs_f64());
    info!(
        r#"try: curl {local}/generate{key} --json '{{"inputs": "{example}", "parameters": {{"max_new_tokens": 20}}}}'"#
    );
}

fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
