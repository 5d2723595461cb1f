//! `penstock batch`: a file of records, with no port opened.
//!
//! A record goes from `input` through `prompt` and `processor` to the typed core, and its answer to `output`. There is
//! no graceful shutdown: whatever ends a run, the next one finds out from the output's journal how far it came.

mod client;
mod fingerprint;
mod flags;
mod generation;
mod images;
mod input;
mod openai;
mod output;
mod pipeline;
mod processor;
mod progress;
mod prompt;
mod speech;

use std::process::ExitCode;

use penstock_protocol::{Folders, LoadError};
use penstock_router::service::Service;
use tracing::{info, warn};

use self::client::engine_failure;
pub use self::fingerprint::EngineSettings;
use self::fingerprint::Fingerprint;
pub use self::flags::JobFlags;
use self::generation::Generation;
use self::input::Input;
use self::output::{Destination, Output, RowFormat};
use self::processor::Processor;
use self::progress::counted;
use self::prompt::PromptBuilder;

/// The exit status when some records failed. Unlike 1, it says that running the command again would change nothing.
const BAD_RECORDS: u8 = 3;

/// A job that has passed every check that needs no model.
pub struct Job {
    input: Input,
    prompts: PromptBuilder,
    generation: Generation,
    destination: Destination,
    fingerprint: Fingerprint,
    /// The type of the weights that the output was begun with, as `--dtype` or `--quantize` names it.
    pub resumed_dtype: Option<String>,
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
        let (generation, mut prompts) =
            (flags.generation.read()?, PromptBuilder::new(&flags.prompt, &flags.input.input)?);
        let destination = Destination::new(flags)?;
        let begun = destination.begun();
        let input = Input::read(&flags.input, &mut prompts, begun.as_ref().is_some_and(Fingerprint::is_format_1))?;
        prompts.check(generation.truncation_field())?;
        destination.check_for(&input, &prompts)?;
        let fingerprint = Fingerprint::new(flags, engine, &input, &generation, destination.format, begun.as_ref())?;
        destination.check_resuming(&fingerprint)?;
        Ok(Self {
            input,
            prompts,
            generation,
            destination,
            fingerprint,
            resumed_dtype: begun.and_then(|it| it.dtype()),
        })
    }

    pub fn resumes_format_1(&self) -> bool {
        self.fingerprint.is_format_1()
    }

    /// `files` keeps the model's `folders` on the disk. It is dropped once they have been hashed.
    pub async fn run(
        self,
        service: Service,
        folders: Folders,
        files: impl Send + 'static,
    ) -> Result<ExitCode, LoadError> {
        let Self { input, prompts, generation, destination, fingerprint, .. } = self;
        let (model, max_concurrent) = (service.identity.clone(), service.validator.limits.concurrent_requests);
        let adapters = service.adapters.clone();
        let processor = Processor::new(service, prompts, generation, !fingerprint.is_format_1())?;
        processor.check_flags().await?;
        let work = move || {
            let row_format = RowFormat::new(destination.format, &input.names, processor.results);
            let mut output = destination.open(
                || fingerprint.with_model(&model, &folders, adapters.as_ref()),
                &input,
                &row_format,
            )?;
            drop(files);
            pipeline::run(&input, &mut output, processor, row_format, max_concurrent)?;
            Ok(report(&output))
        };
        tokio::task::spawn_blocking(work).await.map_err(engine_failure)?
    }
}

fn report(Output { name, counts, .. }: &Output) -> ExitCode {
    let (records, failed) = (counted(counts.records), counts.failed);
    let Some(first) = counts.first_failed else {
        info!("{name} has {records}, and none failed");
        return ExitCode::SUCCESS;
    };
    warn!("{name} has {records}, and {failed} failed; see the `error` of record {first}, the first");
    ExitCode::from(BAD_RECORDS)
}
