//! `penstock batch`: loads the model and supervises its shards while the batch job runs.

use std::process::ExitCode;

use clap::Args;
use penstock_protocol::LoadError;
use penstock_tools::batch::{EngineSettings, Job, JobFlags};

use crate::checked::{Checked, Need};
use crate::cli::flags::{EngineFlags, GenerationConfig};
use crate::error::system_error;
use crate::load::{Loaded, Plan};
use crate::machine::device;
use crate::signals::StopSignals;
use crate::supervisor::Supervisor;

/// Most finished records are never seen again, so without a limit the prefix cache would grow for as long as the run
/// lasts.
const PREFIX_CACHE_TOKENS: usize = 32768;

#[derive(Args)]
pub struct BatchFlags {
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    pub engine: EngineFlags,
}

pub async fn run(BatchFlags { job, engine }: BatchFlags) -> Result<ExitCode, LoadError> {
    engine.check()?;
    let mut signals = StopSignals::listen()?;
    let (is_resumable, mut supervisor) = (job.is_resumable(), None::<Supervisor>);
    let unfinished = |LoadError { cause, remedy }| {
        let again = if is_resumable { " The same command goes on from where this one stopped." } else { "" };
        LoadError::new(cause, format!("{remedy}{again}"))
    };
    let whole = async {
        let prepared = tokio::task::spawn_blocking(move || prepare(&job, engine)).await;
        let (job, engine) = prepared.map_err(std::io::Error::other).map_err(system_error("run the batch"))??;
        let plan = Plan::read(engine.into(), None).await?;
        let Loaded { service, supervisor: started, files } = plan.load(Default::default(), true).await?;
        let supervisor = supervisor.insert(started);
        service.engine().limit_prefix_cache(PREFIX_CACHE_TOKENS);
        tokio::select! {
            status = job.run(service, files.folders.clone(), files) => status,
            error = supervisor.run() => Err(unfinished(error)),
        }
    };
    let result = tokio::select! {
        result = whole => result,
        () = signals.recv() => Err(unfinished(LoadError::new("a signal has stopped the run", "Not every record is done."))),
    };
    if let Some(mut supervisor) = supervisor {
        supervisor.stop().await;
    }
    result
}

/// Checks the job. An output that is resumed gets the defaults that it was begun with, whatever this release's are.
fn prepare(job: &JobFlags, mut engine: EngineFlags) -> Result<(Job, EngineFlags), LoadError> {
    let EngineFlags { model, limits, compute, .. } = &mut engine;
    let settings = EngineSettings {
        model_id: model.model_id.as_deref(),
        tokenizer_config_path: model.tokenizer_config_path.as_deref(),
        hf_overrides: &model.hf_overrides,
        chat_template: model.chat_template(),
        default_chat_template_kwargs: &model.default_chat_template_kwargs,
        allow_special_tokens_in_chat: model.allow_special_tokens_in_chat,
        ignores_generation_config: model.generation_config == GenerationConfig::None,
        override_generation_config: &model.override_generation_config,
        kv_cache_dtype: model.kv_cache_dtype()?,
        mm_processor_kwargs: &limits.images.mm_processor_kwargs,
        max_input_tokens: limits.max_input_tokens.or(limits.max_input_length),
        max_total_tokens: limits.max_total_tokens,
    };
    let job = Job::prepare(job, &settings)?;
    if job.resumes_format_1() {
        model.generation_config = GenerationConfig::AsInBatchFormat1;
    }
    let has_no_dtype = model.precision().is_none() && model.quantization()?.is_none();
    if let Some(dtype) = job.resumed_dtype.as_deref().filter(|_| has_no_dtype) {
        // Naming the type that is the default anyway would change a model whose weights were saved in several.
        let (machine, _) = device::choose(compute)?;
        if Checked::read(model, limits, Need::Headers, machine)?.model.dtype_name() != dtype {
            model.hold_as(dtype);
        }
    }
    Ok((job, engine))
}
