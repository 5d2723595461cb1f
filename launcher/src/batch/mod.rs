//! `penstock batch`: a file of records, with no port opened.
//!
//! A record goes down and comes back once: `input` → `prompt` → `asker` → the server's own routes → `output`. There is
//! no orderly way to stop. Whatever ends a run, the next one finds out from `output` how far it came.

mod asker;
mod begun;
mod client;
mod flags;
mod generation;
mod identity;
mod input;
mod openai;
mod output;
mod progress;
mod prompt;
mod record;
mod work;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use penstock_protocol::LoadError;
use tokio::runtime::Handle;
use tracing::{info, warn};

use self::asker::Asker;
use self::client::Client;
pub use self::flags::BatchFlags;
use self::flags::JobFlags;
use self::generation::Generation;
use self::identity::Identity;
use self::input::Input;
use self::output::{Destination, Shape, Tally};
use self::prompt::Prompter;
use self::record::counted;
use crate::flags::EngineFlags;
use crate::load::{Files, Loaded, load};
use crate::stop::Stop;
use crate::supervisor::Supervisor;
use crate::system_error;

/// Unlike 1, it says that running the command again would change nothing.
const BAD_RECORDS: u8 = 3;
/// Of records that are done. Most are never seen again, and would have the cache grow for as long as the run lasts.
const CACHED_TOKENS: usize = 32768;

pub async fn run(BatchFlags { job, engine }: BatchFlags) -> Result<ExitCode, LoadError> {
    engine.check()?;
    let mut stop = Stop::listen()?;
    let (resumes, mut supervisor) = (output::is_file(&job.output), None::<Supervisor>);
    let unfinished = |LoadError { cause, remedy }| {
        let again = if resumes { " The same command goes on from where this one stopped." } else { "" };
        LoadError::new(cause, format!("{remedy}{again}"))
    };
    let whole = async {
        let (mut engine, output) = (engine, job.output.clone());
        let (plan, engine) = blocking(move || Ok((Plan::read(&job, &mut engine)?, engine))).await?;
        let Loaded { service, supervisor: its, files } = load(Arc::new(engine)).await?.start()?;
        let service = service.truncating_as_in_batch_format_1(plan.identity.is_format_1());
        let supervisor = supervisor.insert(its);
        supervisor.engine().limit_prefix_cache(CACHED_TOKENS);
        tokio::select! {
            tally = async { plan.carry_out(Client::new(service).await?, files).await } => Ok(report(tally?, &output)),
            given_up = supervisor.run() => Err(unfinished(given_up)),
        }
    };
    let result = tokio::select! {
        result = whole => result,
        () = stop.signal() => Err(unfinished(LoadError::new("a signal has stopped the run", "Not every record is done."))),
    };
    if let Some(supervisor) = supervisor {
        supervisor.stop().await;
    }
    result
}

/// All that can be checked without the model.
struct Plan {
    input: Input,
    prompter: Prompter,
    generation: Generation,
    destination: Destination,
    identity: Identity,
}

impl Plan {
    fn read(job: &JobFlags, engine: &mut EngineFlags) -> Result<Self, LoadError> {
        let (generation, mut prompter) = (job.generation.read()?, Prompter::new(&job.prompt)?);
        let destination = Destination::new(job)?;
        let begun = destination.begun();
        let input = Input::read(&job.input, &mut prompter, begun.as_ref().is_some_and(Identity::is_format_1))?;
        prompter.check()?;
        generation.check_for(&prompter)?;
        destination.check_for(&input, &prompter)?;
        let identity = Identity::new(job, engine, &input, &generation, destination.format, begun.as_ref())?;
        destination.check_resuming(&identity)?;
        begun.map_or(Ok(()), |begun| begun::restore_defaults(engine, &begun))?;
        Ok(Self { input, prompter, generation, destination, identity })
    }

    async fn carry_out(self, client: Client, files: Files) -> Result<Tally, LoadError> {
        let Self { input, prompter, generation, destination, identity } = self;
        let (info, runtime) = (client.info.clone(), Handle::current());
        let asker = Asker::new(client, prompter, generation, !identity.is_format_1()).await?;
        blocking(move || {
            let shape = Shape::new(destination.format, &input.names, asker.results());
            let mut output = destination.open(|| identity.with_model(&info, &files.folders), &input, &shape)?;
            drop(files);
            work::run(&input, &mut output, asker, shape, info.max_concurrent_requests, &runtime)?;
            Ok(output.tally)
        })
        .await
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, LoadError> + Send + 'static,
) -> Result<T, LoadError> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other).map_err(system_error("run the batch"))?
}

fn report(Tally { records, failed, first_failed }: Tally, output: &Path) -> ExitCode {
    let output = output::name(output);
    let Some(first) = first_failed else {
        info!("{output} has {}, and none failed", counted(records));
        return ExitCode::SUCCESS;
    };
    warn!("{output} has {}, and {failed} failed; see the `error` of record {first}, the first", counted(records));
    ExitCode::from(BAD_RECORDS)
}
