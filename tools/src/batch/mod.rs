//! `penstock batch`: a file of records, with no port opened.
//!
//! A record goes from `input` through `prompt` and `processor` to the typed core, and its answer to `output`. There is
//! no graceful shutdown: whatever ends a run, the next one finds out from the output's journal how far it came.

mod client;
mod fingerprint;
mod flags;
mod generation;
mod input;
mod openai;
mod output;
mod pipeline;
mod processor;
mod progress;
mod prompt;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use penstock_protocol::{Folders, LoadError};
use penstock_router::service::Service;
use tokio::runtime::Handle;
use tracing::{info, warn};

use self::client::{Client, engine_failure};
pub use self::fingerprint::EngineSettings;
use self::fingerprint::Fingerprint;
pub use self::flags::JobFlags;
use self::generation::Generation;
use self::input::Input;
use self::output::{Counts, Destination, RowFormat};
use self::processor::Processor;
use self::progress::counted;
use self::prompt::PromptBuilder;

/// The exit status when some records failed. Unlike 1, it says that running the command again would change nothing.
const BAD_RECORDS: u8 = 3;

/// A job that has passed every check that needs no model.
pub struct Job {
    input: Input,
    output: PathBuf,
    prompts: PromptBuilder,
    generation: Generation,
    destination: Destination,
    fingerprint: Fingerprint,
    resumed_dtype: Option<String>,
}

impl JobFlags {
    /// Whether the output is a file, so that a run that is stopped can be resumed.
    pub fn is_resumable(&self) -> bool {
        output::is_file(&self.output)
    }
}

impl Job {
    /// It reads the whole input, so it blocks.
    pub fn prepare(flags: &JobFlags, engine: &EngineSettings) -> Result<Self, LoadError> {
        let (generation, mut prompts) = (flags.generation.read()?, PromptBuilder::new(&flags.prompt)?);
        let destination = Destination::new(flags)?;
        let begun = destination.begun();
        let input = Input::read(&flags.input, &mut prompts, begun.as_ref().is_some_and(Fingerprint::is_format_1))?;
        prompts.check()?;
        generation.check_for(&prompts)?;
        destination.check_for(&input, &prompts)?;
        let fingerprint = Fingerprint::new(flags, engine, &input, &generation, destination.format, begun.as_ref())?;
        destination.check_resuming(&fingerprint)?;
        let (output, resumed_dtype) = (flags.output.clone(), begun.and_then(|it| it.dtype()));
        Ok(Self { input, output, prompts, generation, destination, fingerprint, resumed_dtype })
    }

    pub fn resumes_format_1(&self) -> bool {
        self.fingerprint.is_format_1()
    }

    /// The type of the weights that the output was begun with, as `--dtype` or `--quantize` names it.
    pub fn resumed_dtype(&self) -> Option<&str> {
        self.resumed_dtype.as_deref()
    }

    /// `files` keeps the model's `folders` on the disk. It is dropped once they have been hashed.
    pub async fn run(
        self,
        service: Service,
        folders: Folders,
        files: impl Send + 'static,
    ) -> Result<ExitCode, LoadError> {
        let Self { input, output: path, prompts, generation, destination, fingerprint, .. } = self;
        let (model, max_concurrent) = (service.identity.clone(), service.validator.limits.concurrent_requests);
        let (client, has_finish_reason) = (Client::new(service), !fingerprint.is_format_1());
        let (processor, runtime) = (Processor { client, prompts, generation, has_finish_reason }, Handle::current());
        processor.check_flags().await?;
        let work = move || {
            let row_format = RowFormat::new(destination.format, &input.names, processor.results());
            let mut output = destination.open(|| fingerprint.with_model(&model, &folders), &input, &row_format)?;
            drop(files);
            pipeline::run(&input, &mut output, processor, row_format, max_concurrent, &runtime)?;
            Ok(report(output.counts, &path))
        };
        tokio::task::spawn_blocking(work).await.map_err(engine_failure)?
    }
}

fn report(Counts { records, failed, first_failed }: Counts, output: &Path) -> ExitCode {
    let output = output::display_name(output);
    let Some(first) = first_failed else {
        info!("{output} has {}, and none failed", counted(records));
        return ExitCode::SUCCESS;
    };
    warn!("{output} has {}, and {failed} failed; see the `error` of record {first}, the first", counted(records));
    ExitCode::from(BAD_RECORDS)
}
