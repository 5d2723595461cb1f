//! `penstock serve`: the server as SageMaker starts it, with its variables and its model folder.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::Command;
use penstock_hub::within_archive;
use penstock_protocol::LoadError;
use penstock_router::api::sagemaker::{BatchJob, Pipeline};
use tracing::warn;

use crate::cli::flags::Flags;

pub const COMMAND: &str = "serve";
const ARCHIVE: &str = "model.tar.gz";

/// Each flag, and the variable that replaces its own where it is set.
const VARIABLES: [(&str, &str); 4] = [
    ("model_id", "HF_MODEL_ID"),
    ("revision", "HF_MODEL_REVISION"),
    ("num_shard", "SM_NUM_GPUS"),
    ("quantize", "HF_MODEL_QUANTIZE"),
];
const PORT: &str = "SAGEMAKER_BIND_TO_PORT";
const MODEL_FOLDER: &str = "/opt/ml/model";

const DEFAULTS: [(&str, &str); 3] = [
    ("port", "8080"),
    // SIGKILL follows SIGTERM by 30 seconds.
    ("graceful_termination_timeout", "25"),
    // The most that an endpoint passes on.
    ("payload_limit", "26214400"),
];

fn given(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Gives the subcommand's flags SageMaker's variables and defaults.
pub fn conventions(serve: Command) -> Command {
    // SageMaker gives no flags, and calls from outside the container. A person who types `serve` with flags does not.
    let is_sagemaker = std::env::args_os().len() == 2 || given(PORT).is_some();
    let serve = if is_sagemaker { serve.mut_arg("default_address", |it| it.default_value("0.0.0.0")) } else { serve };
    serve.mut_args(|flag| {
        let find = |table: &[(&str, &'static str)]| table.iter().find(|(id, _)| flag.get_id() == id).map(|it| it.1);
        let (variable, default) = (find(&VARIABLES), find(&DEFAULTS));
        // An instance without a GPU has none to count.
        let is_set = |name: &&str| given(name).is_some_and(|value| (*name, &*value) != ("SM_NUM_GPUS", "0"));
        let flag = match variable.filter(is_set) {
            Some(name) => flag.env(name),
            // PORT is the image's 80, on which SageMaker never calls.
            None if flag.get_id() == "port" => flag.env(given(PORT).map(|_| PORT)),
            None => flag,
        };
        default.into_iter().fold(flag, clap::Arg::default_value)
    })
}

/// Points `flags` at the model that SageMaker provides, and returns `HF_TASK`.
pub fn prepare(flags: &mut Flags) -> Result<Option<String>, LoadError> {
    let task = given("HF_TASK");
    task.as_deref().map_or(Ok(()), Pipeline::check)?;
    let id = &mut flags.engine.model.model_id;
    let named = id.take().filter(|id| !id.is_empty());
    *id = match named {
        Some(id) if !Path::new(&id).is_dir() => Some(id),
        None if flags.platforms.model_repository.as_ref().is_some_and(|folder| !folder.is_empty()) => None,
        None if flags.several.models_file.as_ref().is_some_and(|file| !file.is_empty()) => None,
        None if !Path::new(MODEL_FOLDER).is_dir() => {
            let remedy =
                "Give the SageMaker model an artifact (ModelDataUrl), or set HF_MODEL_ID to a hub id or a folder.";
            return Err(LoadError::new(format!("no model is named, and there is no {MODEL_FOLDER}"), remedy));
        }
        folder => Some(model_in(Path::new(folder.as_deref().unwrap_or(MODEL_FOLDER)))?.to_string_lossy().into()),
    };
    if !flags.server.api_key.is_empty() || flags.server.api_keys_file.is_some() {
        warn!("SageMaker passes on no header that could hold the API key, so its calls to /invocations will get 401");
    }
    Ok(task)
}

/// The model in an artifact: at its root, in a folder below, or in an archive that was left packed.
fn model_in(folder: &Path) -> Result<PathBuf, LoadError> {
    if folder.join("code/inference.py").exists() {
        warn!("code/inference.py is not run; --input-key (INPUT_KEY) names the key that a record has its text under");
    }
    within_archive(folder, &folder.to_string_lossy()).or_else(|error| {
        let files = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_archive =
            |file: &PathBuf| [".tar.gz", ".tgz", ".tar"].iter().any(|it| file.to_string_lossy().ends_with(it));
        match &files.filter(is_archive).collect::<Vec<_>>()[..] {
            [only] => Ok(only.clone()),
            several => several.iter().find(|file| file.ends_with(ARCHIVE)).cloned().ok_or(error),
        }
    })
}

/// What SageMaker's variables say of a batch transform.
pub fn batch_job() -> Result<BatchJob, LoadError> {
    Ok(BatchJob {
        is_running: given("SAGEMAKER_BATCH").is_some_and(|value| value.eq_ignore_ascii_case("true")),
        strategy: parsed("SAGEMAKER_BATCH_STRATEGY")?,
        payload_megabytes: parsed("SAGEMAKER_MAX_PAYLOAD_IN_MB")?,
        concurrent_calls: parsed("SAGEMAKER_MAX_CONCURRENT_TRANSFORMS")?.filter(|&count| count > 0),
    })
}

fn parsed<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>, LoadError> {
    let parse = |value: String| {
        value.parse().map_err(|error| LoadError::new(format!("{name} is {value:?}: {error}"), "Correct or unset it."))
    };
    given(name).map(parse).transpose()
}
