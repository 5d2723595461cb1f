//! `penstock batch`: a file of records, with no port opened.
//!
//! A record goes down and comes back once: `input` → `prompt` → `asker` → the server's own routes → `output`. There is
//! no orderly way to stop. Whatever ends a run, the next one finds out from `output` how far it came.

mod asker;
mod client;
mod flags;
mod generation;
mod identity;
mod input;
mod openai;
mod output;
mod progress;
mod prompt;
mod work;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use penstock_protocol::{Folders, LoadError};
use penstock_router::service::Service;
use tokio::runtime::Handle;
use tracing::{info, warn};

use self::asker::Asker;
use self::client::{Client, failure};
pub use self::flags::JobFlags;
use self::generation::Generation;
pub use self::identity::EngineSettings;
use self::identity::Identity;
use self::input::Input;
use self::output::{Destination, Shape, Tally};
use self::progress::counted;
use self::prompt::Prompter;

/// The exit status when some records failed. Unlike 1, it says that running the command again would change nothing.
const BAD_RECORDS: u8 = 3;

/// A job that has passed every check that needs no model.
pub struct Job {
    input: Input,
    output: PathBuf,
    prompter: Prompter,
    generation: Generation,
    destination: Destination,
    identity: Identity,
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
        let (generation, mut prompter) = (flags.generation.read()?, Prompter::new(&flags.prompt)?);
        let destination = Destination::new(flags)?;
        let input = Input::read(&flags.input, &mut prompter)?;
        prompter.check()?;
        generation.check_for(&prompter)?;
        destination.check_for(&input, &prompter)?;
        let begun = destination.begun();
        let identity = Identity::new(flags, engine, &input, &generation, destination.format, begun.as_ref())?;
        destination.check_resuming(&identity)?;
        let (output, resumed_dtype) = (flags.output.clone(), begun.and_then(|it| it.dtype()));
        Ok(Self { input, output, prompter, generation, destination, identity, resumed_dtype })
    }

    pub fn resumes_format_1(&self) -> bool {
        self.identity.is_format_1()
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
        let Self { input, output: path, prompter, generation, destination, identity, .. } = self;
        let client = Client::new(service).await?;
        let (info, runtime) = (client.info.clone(), Handle::current());
        let asker = Asker::new(client, prompter, generation, !identity.is_format_1()).await?;
        let work = move || {
            let shape = Shape::new(destination.format, &input.names, asker.results());
            let mut output = destination.open(|| identity.with_model(&info, &folders), &input, &shape)?;
            drop(files);
            work::run(&input, &mut output, asker, shape, info.max_concurrent_requests, &runtime)?;
            Ok(report(output.tally, &path))
        };
        tokio::task::spawn_blocking(work).await.map_err(failure)?
    }
}

fn report(Tally { records, failed, first_failed }: Tally, output: &Path) -> ExitCode {
    let output = output::display_name(output);
    let Some(first) = first_failed else {
        info!("{output} has {}, and none failed", counted(records));
        return ExitCode::SUCCESS;
    };
    warn!("{output} has {}, and {failed} failed; see the `error` of record {first}, the first", counted(records));
    ExitCode::from(BAD_RECORDS)
}
