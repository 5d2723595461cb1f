//! From flags to a warm shard, with a service in front of it.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use indicatif::HumanBytes;
use penstock_protocol::{Compute, LoadError, Setup};
use penstock_router::{Engine, Identity, ModelFacts, Service, Validator};
use penstock_shard::Model;
use penstock_source::Source;
use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::checked::{Checked, Need, Text};
use crate::flags::Flags;
use crate::limits::{self, Capacity};
use crate::shard::Shard;
use crate::system_error;

const FALLBACKS_LOGGED: usize = 5;

/// A model that is ready for requests.
pub struct Loaded {
    pub service: Service,
    pub shard: Shard,
    pub engine_ended: oneshot::Receiver<std::io::Result<()>>,
    pub has_encoder: bool,
}

/// All that a shard's start needs.
struct Plan {
    setup: Setup,
    validator: Validator,
    identity: Identity,
    has_encoder: bool,
    /// An unpacked archive lasts as long as this.
    source: Source,
}

pub async fn load(flags: Arc<Flags>) -> Result<Loaded, LoadError> {
    let json_logs = flags.json_output;
    let plan = tokio::task::spawn_blocking(move || plan(&flags)).await;
    let Plan { setup, validator, identity, has_encoder, source } =
        plan.map_err(std::io::Error::other).map_err(system_error("read the model"))??;
    let threads = setup.compute.threads;
    let (shard, socket, ready): (Shard, UnixStream, _) = Shard::start(setup, json_logs).await?;
    drop(source);
    info!("the shard runs {} kernels on {threads} threads, in process {}", ready.kernels, shard.process_id());
    let (engine, engine_ended) =
        Engine::start(socket, validator.batch.clone()).map_err(system_error("start the engine"))?;
    Ok(Loaded { service: Service::new(identity, validator, engine), shard, engine_ended, has_encoder })
}

fn plan(flags: &Flags) -> Result<Plan, LoadError> {
    let checked = Checked::read(&flags.model, Need::Values)?;
    log_fallbacks(&checked.model);
    checked.warnings().iter().for_each(|warning| warn!("{warning}"));
    let Checked { id, source, model, text: Text { tokenizer, config, template }, defaults, defaults_file } = checked;

    let (weights, available) = (model.weight_bytes(), limits::available_memory());
    let [shown_weights, shown_available] = [weights, available].map(|bytes| HumanBytes(bytes as u64));
    if weights >= available {
        let cause = format!(
            "the weights take {shown_weights} in {}, and {shown_available} of memory is free",
            model.precision()
        );
        return Err(LoadError::new(cause, "Give the server more memory. A 16-bit --dtype halves float32 weights."));
    }
    let capacity = Capacity {
        has_encoder: model.has_encoder(),
        positions: model.positions(),
        tokenizer_length: config.max_length(),
        layout: model.cache_layout(),
        block_bytes: model.block_bytes(),
        spare_bytes: available - weights,
    };
    let (limits, batch) = limits::derive(&flags.limits, &capacity)?;
    let cache = HumanBytes(batch.blocks.saturating_mul(capacity.block_bytes) as u64);
    info!("{id}: {}, {shown_weights} of {} weights, and a KV cache of up to {cache}", model.family, model.precision());
    info!("--max-input-tokens is {}, and --max-total-tokens is {}", limits.input_tokens, limits.total_tokens);

    let threads = flags.compute.threads.map_or_else(limits::compute_threads, usize::from);
    let setup = Setup {
        folders: source.folders(),
        precision: flags.model.precision(),
        compute: Compute { kernels: flags.compute.kernels.clone(), threads },
        blocks: batch.blocks,
        step_tokens: batch.prefill_tokens + batch.sequences,
        source_tokens: if model.has_encoder() { batch.prefill_tokens.max(limits.input_tokens) } else { 0 },
    };
    let facts = ModelFacts { input_vocabulary: model.input_vocabulary(), output_vocabulary: model.output_vocabulary() };
    let validator = Validator { tokenizer: Arc::new(tokenizer), template, defaults, model: facts, limits, batch };
    validator.check_defaults(defaults_file)?;
    let identity = Identity {
        model_id: id,
        sha: source.sha(),
        pipeline_tag: source.pipeline_tag(),
        dtype: model.precision().to_string(),
        device: "cpu".into(),
        validation_workers: flags.server.validation_workers,
    };
    Ok(Plan { setup, validator, identity, has_encoder: model.has_encoder(), source })
}

fn log_fallbacks(model: &Model) {
    match model.fallbacks() {
        [] => {}
        few if few.len() <= FALLBACKS_LOGGED => info!("weights: {}", few.join("; ")),
        many => info!("weights: {}; `penstock inspect` lists all {}", many[..FALLBACKS_LOGGED].join("; "), many.len()),
    }
}
