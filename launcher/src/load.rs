//! From flags to warm shards, with a service in front of them.

use std::sync::Arc;
use std::time::Instant;

use indicatif::HumanBytes;
use penstock_hub::{Source, Unpacked};
use penstock_model::{Capacity, Machine, Model, ModelKind};
use penstock_protocol::{
    CacheSize, Compute, Device, Folders, FreeMemory, GpuSetup, LargestStep, LoadError, Setup, WorkerSize,
};
use penstock_router::adapters::{AdapterStore, Adapters};
use penstock_router::engine::{Engine, EngineOptions};
use penstock_router::service::{Defaults, GrammarLimits, Identity, Service, Task, Validator};
use penstock_router::telemetry::ModelLabel;
use penstock_scheduler::Speculation;
use serde_json::{Value, json};
use tracing::{Span, info, warn};

use crate::adapters::Store;
use crate::checked::{Checked, Need, check_room};
use crate::cli::flags::EngineFlags;
use crate::error::system_error;
use crate::limits::derive;
use crate::machine::{cores, device};
use crate::speculation::DraftModel;
use crate::supervisor::{LaunchConfig, RestartPolicy, Shards, Supervisor};

const FALLBACKS_LOGGED: usize = 5;

/// A model that is ready for requests. Its supervisor must be run beside them.
pub struct Loaded {
    pub service: Service,
    pub supervisor: Supervisor,
    pub files: Files,
}

/// The served model's. Dropping it removes those that were unpacked, which the shards no longer need.
pub struct Files {
    pub folders: Folders,
    _unpacked: Vec<Unpacked>,
}

/// A model that has been checked, with the limits that it will have.
pub struct Plan {
    flags: Arc<EngineFlags>,
    model: Model,
    source: Source,
    draft: Option<Source>,
    adapters: Option<Store>,
    /// The part of each GPU's memory that it may take.
    memory_fraction: f64,
    /// The blocks that its KV cache would have if it had the host's memory to itself.
    wanted_blocks: usize,
    pub machine: Machine,
    hardware: String,
    pub validator: Validator,
    pub capacity: Capacity,
    speculation: Speculation,
    identity: Identity,
    pub task: Task,
}

impl Plan {
    /// Checks a model, and downloads it if need be. On the CPU it is planned for this `memory`, or else for what is
    /// free.
    pub async fn read(flags: Arc<EngineFlags>, memory: Option<usize>) -> Result<Self, LoadError> {
        let span = Span::current();
        let planned = tokio::task::spawn_blocking(move || span.in_scope(|| plan(flags, memory))).await;
        planned.map_err(std::io::Error::other).map_err(system_error("read the model"))?
    }

    /// Makes the service. Unless it `starts` the shards too, requests wait until the supervisor does, which it can
    /// only on the CPU.
    pub async fn load(self, label: ModelLabel, starts: bool) -> Result<Loaded, LoadError> {
        let (mut plan, began) = (self, Instant::now());
        let (mut launch, on_gpu) = (plan.launch(), plan.machine.on_gpu);
        let mut shards = starts.then(|| launch.spawn()).transpose()?;
        let compute = match &mut shards {
            None => "it is loaded when a request needs it".into(),
            Some(shards) => format!(
                "{}; shard processes: {}",
                plan.start(&mut launch, shards).await?,
                shards.process_ids().join(" ")
            ),
        };
        plan.log_limits();
        info!("{compute}");

        let Plan { flags, hardware, mut validator, speculation, identity, task, source, draft, adapters, .. } = plan;
        let files = Files {
            folders: source.folders(),
            _unpacked: [source].into_iter().chain(draft).flat_map(Source::into_unpacked).collect(),
        };
        let (text, step_timeout) = (&flags.text, flags.failure.step_timeout(on_gpu));
        let options =
            EngineOptions { speculation, overlaps: on_gpu, step_timeout, unread_tokens: text.max_unread_tokens };
        let engine =
            Engine::spawn(validator.batch.clone(), options, label).map_err(system_error("start the engine"))?;
        if !flags.compute.caches_prefixes() {
            engine.limit_prefix_cache(0);
        }
        let policy = RestartPolicy { step_timeout, restarts: flags.failure.max_restarts };
        let mut supervisor = Supervisor::new(engine.clone(), launch, policy);
        shards.map_or(Ok(()), |shards| supervisor.adopt(shards, began.elapsed()))?;
        validator.template.limit_steps(text.max_template_steps);
        let limits = GrammarLimits {
            bytes: text.max_schema_bytes,
            time: text.grammar_timeout.duration(),
            trial: Some(crate::grammar_trial::command),
        };
        let grammars = (!text.disable_grammar_support).then_some(limits);
        let adapters = adapters.map(|store| Adapters::new(Arc::new(store), &engine));
        let mut service = Service::new(identity, validator, task, engine, grammars);
        (service.compute_type, service.adapters) = (hardware, adapters);
        Ok(Loaded { service, supervisor, files })
    }
}

fn plan(flags: Arc<EngineFlags>, memory: Option<usize>) -> Result<Plan, LoadError> {
    let (mut machine, hardware) = device::choose(&flags.compute)?;
    machine.memory = memory.filter(|_| !machine.on_gpu).unwrap_or(machine.memory);
    let memory_fraction = if machine.on_gpu { device::memory_fraction(&flags.compute)? } else { 1.0 };
    let Checked { id, source, model, task, draft, adapters, validator, capacity, speculation, warnings } =
        Checked::read_with(&flags.model, &flags.speculation, &flags.limits, Need::Values, machine)?;
    log_fallbacks(&model);
    warnings.iter().for_each(|warning| warn!("{warning}"));
    info!("{id}: {}", describe(&model));
    if let Some(images) = validator.batch.images {
        let bytes = HumanBytes(model.tower_bytes(1)[0] as u64);
        info!("a vision tower of {bytes}, for images of up to {} tokens a tile", images.most_rows());
    }
    if let Some(dtype) = model.kv_cache_dtype().filter(|_| !task.pools()) {
        info!("the KV cache is quantized to {dtype}");
    }
    if let Some(output) = model.output() {
        info!("{}: {}", task.name(), output.description);
    }
    if let Defaults { origin, settings, .. } = &validator.defaults
        && !settings.is_empty()
    {
        info!("what a request leaves out is taken from {origin}: {:.2000}", json!(settings).to_string());
    }
    if let Some(DraftModel { id, model, .. }) = &draft {
        info!("drafts from {id}: {}", describe(model));
    }
    adapters.iter().for_each(|store| info!("{}", store.describe()));
    let identity = Identity {
        model_id: id,
        sha: source.sha(),
        pipeline_tag: source.pipeline_tag(),
        dtype: model.dtype_name(),
        device: if machine.on_gpu { "cuda" } else { "cpu" }.into(),
        validation_workers: flags.text.validation_workers,
    };
    let draft = draft.and_then(|draft| draft.source);
    let wanted_blocks = validator.batch.blocks;
    Ok(Plan {
        wanted_blocks,
        flags,
        model,
        source,
        draft,
        adapters,
        memory_fraction,
        machine,
        hardware,
        validator,
        capacity,
        speculation,
        identity,
        task,
    })
}

impl Plan {
    pub fn on_gpu(&self) -> bool {
        self.machine.on_gpu
    }

    /// All the memory of its smallest GPU.
    pub fn gpu_bytes(&self) -> usize {
        (self.machine.memory as f64 / self.memory_fraction) as usize
    }

    /// The fields of its `config.json`.
    pub fn config(&self) -> Result<Value, LoadError> {
        Ok(self.source.config().fields()?.into())
    }

    /// Shrinks the limits to this `share` of the memory, which comes on top of the weights.
    pub fn keep_to(&mut self, share: usize) -> Result<(), LoadError> {
        let memory = self.machine.memory - self.capacity.spare_bytes + share;
        (self.memory_fraction, self.machine.memory) = (memory as f64 / self.gpu_bytes() as f64, memory);
        self.capacity.keep_to(share);
        (self.validator.limits, self.validator.batch) = derive(&self.flags.limits, &self.capacity)?;
        check_room(&self.model, &self.validator.limits)
    }

    /// The most blocks that a KV cache on the CPU may have, with those that it borrows from other models.
    pub fn most_blocks(&self) -> usize {
        self.wanted_blocks.max(self.validator.batch.blocks)
    }

    fn launch(&self) -> LaunchConfig {
        let archives = [&self.source].into_iter().chain(&self.draft).flat_map(Source::archives).collect();
        LaunchConfig::new(self.machine, self.flags.json_output, self.setups(), archives)
    }

    /// Loads the model into new `shards`, and says what they compute with.
    async fn start(&mut self, launch: &mut LaunchConfig, shards: &mut Shards) -> Result<String, LoadError> {
        if self.machine.on_gpu {
            return self.start_on_gpus(launch, shards).await;
        }
        let threads: usize = cores::divide(&self.flags.compute, self.machine.shards).iter().map(|it| it.threads).sum();
        Ok(format!("{} kernels on {threads} threads", launch.load(shards).await?))
    }

    fn log_limits(&self) {
        let Self { validator: Validator { limits, batch, .. }, capacity, flags, .. } = self;
        if self.task.pools() {
            return info!("--max-input-tokens is {}", limits.input_tokens);
        }
        let bytes = |count: usize, each: usize| HumanBytes(count.saturating_mul(each) as u64);
        let place = if self.machine.on_gpu { " a GPU" } else { "" };
        let tokens = batch.blocks / batch.layout.groups.len() * batch.layout.block_tokens;
        info!("a KV cache for {tokens} tokens, of up to {}{place}", bytes(batch.blocks, capacity.block_bytes));
        if batch.slots > 0 {
            let states = bytes(batch.slots, capacity.slot_bytes);
            info!("recurrent state for {} sequences and snapshots, of up to {states}{place}", batch.slots);
        }
        info!("--max-input-tokens is {}, and --max-total-tokens is {}", limits.input_tokens, limits.total_tokens);
        if let Some(native) = capacity.native_source_length().filter(|&native| limits.input_tokens < native)
            && flags.limits.max_input_tokens.or(flags.limits.max_input_length).is_none()
        {
            info!("the model's source of {native} tokens is cut to the {} that fit in memory", limits.input_tokens);
        }
        if flags.limits.max_total_tokens.is_none() && limits.total_tokens < capacity.native_length() {
            let more =
                flags.limits.max_batch_total_tokens.map_or("more memory", |_| "a larger --max-batch-total-tokens");
            info!(
                "the model's context of {} tokens is cut to the {} that fit in the KV cache; a longer one needs {more}",
                capacity.native_length(),
                limits.total_tokens
            );
        }
    }

    fn largest_step(&self) -> LargestStep {
        let Validator { limits, batch, .. } = &self.validator;
        LargestStep {
            sequences: batch.sequences,
            // Only a small step has drafts, so they need no rows on top of a prompt's.
            prefill_tokens: batch.prefill_tokens.max(self.speculation.most_rows()),
            source_tokens: if self.capacity.kind != ModelKind::Decoder {
                batch.prefill_tokens.max(limits.input_tokens)
            } else {
                0
            },
            length: limits.total_tokens,
            source_length: limits.input_tokens,
            top: limits.top_tokens,
        }
    }

    fn gpu_setup(&self) -> GpuSetup {
        let compute = &self.flags.compute;
        GpuSetup {
            batch_invariant: compute.batch_invariant,
            graphs: compute.cuda_graphs.as_deref() != Some("0"),
            memory_fraction: self.memory_fraction,
            largest_step: self.largest_step(),
        }
    }

    fn setups(&self) -> Vec<Setup> {
        let (Self { model, source, .. }, draft) = (self, self.draft.as_ref());
        let (largest, gpu) = (self.largest_step(), self.machine.on_gpu.then(|| self.gpu_setup()));
        let CacheSize { blocks, slots } = gpu.map_or(self.validator.batch.cache_size(), |_| CacheSize::SMALLEST);
        let (prefaults, blocks) =
            (self.most_blocks() == blocks, if gpu.is_some() { blocks } else { self.most_blocks() });
        let setup = |compute| Setup {
            folders: source.folders(),
            draft: draft.map(Source::folders),
            own_head: draft.is_none() && self.speculation.model_is_head,
            serves_adapters: self.adapters.is_some(),
            precision: self.flags.model.precision(),
            quantization: model.quantization(),
            kv_cache_dtype: model.kv_cache_dtype(),
            vision: self.validator.vision_setup(),
            device: gpu.map_or(Device::Cpu(Compute { prefaults, ..compute }), Device::Gpu),
            peers: None,
            size: WorkerSize {
                blocks,
                slots,
                step_tokens: largest.prefill_tokens + largest.sequences,
                source_tokens: largest.source_tokens,
            },
        };
        cores::divide(&self.flags.compute, self.machine.shards).into_iter().map(setup).collect()
    }

    /// The shards warm up for the limits that could be hoped for. Those then shrink to the least room that any has.
    async fn start_on_gpus(&mut self, launch: &mut LaunchConfig, shards: &mut Shards) -> Result<String, LoadError> {
        let gpu = self.gpu_setup();
        let size = |rooms: &[FreeMemory]| {
            rooms.iter().enumerate().for_each(|(rank, room)| info!("GPU {rank}: {}", room.card));
            // Heads may be split unevenly, so the slots of one shard and the blocks of another may be the largest.
            let least = rooms.iter().min_by_key(|room| room.bytes / room.block_bytes).expect("there is a shard");
            let slot_bytes = |room: &FreeMemory| (room.slot_bytes * least.block_bytes).div_ceil(room.block_bytes);
            let spare = least.bytes.saturating_sub(self.adapters.as_ref().map_or(0, Store::budget));
            (self.capacity.spare_bytes, self.capacity.block_bytes) = (spare, least.block_bytes);
            self.capacity.slot_bytes = rooms.iter().map(slot_bytes).max().unwrap_or(0);
            (self.validator.limits, self.validator.batch) = derive(&self.flags.limits, &self.capacity)?;
            Ok(self.validator.batch.cache_size())
        };
        let kernels = launch.load_on_gpus(shards, size).await?;
        let said = |holds: bool, words: &'static str| if holds { words } else { "" };
        let (invariant, eager) = (said(gpu.batch_invariant, "batch-invariant "), said(!gpu.graphs, " without graphs"));
        Ok(format!("{invariant}{kernels} kernels{eager}"))
    }
}

fn describe(model: &Model) -> String {
    format!("{}, {} of {} weights", model.family, HumanBytes(model.weight_bytes() as u64), model.dtype_name())
}

fn log_fallbacks(model: &Model) {
    match model.fallbacks() {
        [] => {}
        few if few.len() <= FALLBACKS_LOGGED => info!("weights: {}", few.join("; ")),
        many => info!("weights: {}; `penstock inspect` lists all {}", many[..FALLBACKS_LOGGED].join("; "), many.len()),
    }
}
