//! From flags to warm shards, with a service in front of them.

use std::sync::Arc;

use indicatif::HumanBytes;
use penstock_protocol::{Compute, LoadError, Setup};
use penstock_router::{Engine, Identity, Service, Validator};
use penstock_shard::Model;
use penstock_source::Source;
use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::checked::{Checked, Need};
use crate::flags::Flags;
use crate::limits::{Machine, available_memory};
use crate::shard::Shards;
use crate::{cores, system_error};

const FALLBACKS_LOGGED: usize = 5;

/// A model that is ready for requests.
pub struct Loaded {
    pub service: Service,
    pub shards: Shards,
    pub engine_ended: oneshot::Receiver<std::io::Result<()>>,
}

/// All that the shards' start needs.
struct Plan {
    setups: Vec<Setup>,
    validator: Validator,
    identity: Identity,
    /// An unpacked archive lasts as long as this.
    source: Source,
}

pub async fn load(flags: Arc<Flags>) -> Result<Loaded, LoadError> {
    let json_logs = flags.json_output;
    let plan = tokio::task::spawn_blocking(move || plan(&flags)).await;
    let Plan { setups, validator, identity, source } =
        plan.map_err(std::io::Error::other).map_err(system_error("read the model"))??;
    let threads: usize = setups.iter().map(|setup| setup.compute.threads).sum();
    let (shards, sockets, ready) = Shards::start(setups, json_logs).await?;
    drop(source);
    info!("{} kernels on {threads} threads; shard processes: {}", ready.kernels, shards.process_ids().join(" "));
    let (engine, engine_ended) =
        Engine::start(sockets, validator.batch.clone()).map_err(system_error("start the engine"))?;
    Ok(Loaded { service: Service::new(identity, validator, engine), shards, engine_ended })
}

fn plan(flags: &Flags) -> Result<Plan, LoadError> {
    let machine = Machine { memory: available_memory(), shards: flags.compute.shards() };
    let Checked { id, source, model, validator, warnings } =
        Checked::read(&flags.model, &flags.limits, Need::Values, machine)?;
    log_fallbacks(&model);
    warnings.iter().for_each(|warning| warn!("{warning}"));
    let Validator { limits, batch, .. } = &validator;
    let [weights, cache] = [model.weight_bytes(), batch.blocks.saturating_mul(model.block_bytes(machine.shards))]
        .map(|it| HumanBytes(it as u64));
    info!("{id}: {}, {weights} of {} weights, and a KV cache of up to {cache}", model.family, model.precision());
    info!("--max-input-tokens is {}, and --max-total-tokens is {}", limits.input_tokens, limits.total_tokens);

    let setup = |compute: Compute| Setup {
        folders: source.folders(),
        precision: flags.model.precision(),
        compute,
        peers: None,
        blocks: batch.blocks,
        step_tokens: batch.prefill_tokens + batch.sequences,
        source_tokens: if model.has_encoder() { batch.prefill_tokens.max(limits.input_tokens) } else { 0 },
    };
    let setups = cores::divide(&flags.compute).into_iter().map(setup).collect();
    let identity = Identity {
        model_id: id,
        sha: source.sha(),
        pipeline_tag: source.pipeline_tag(),
        dtype: model.precision().to_string(),
        device: "cpu".into(),
        validation_workers: flags.server.validation_workers,
    };
    Ok(Plan { setups, validator, identity, source })
}

fn log_fallbacks(model: &Model) {
    match model.fallbacks() {
        [] => {}
        few if few.len() <= FALLBACKS_LOGGED => info!("weights: {}", few.join("; ")),
        many => info!("weights: {}; `penstock inspect` lists all {}", many[..FALLBACKS_LOGGED].join("; "), many.len()),
    }
}
