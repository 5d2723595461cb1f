//! What SageMaker's and Triton's routes are told of the deployment.

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use penstock_protocol::LoadError;
use penstock_router::api::Platforms;
use penstock_router::api::kserve::Repository;
use penstock_router::api::sagemaker::{Parameters, Pipeline, SageMaker};
use penstock_router::service::Service;
use serde_json::Value;
use tracing::warn;

use super::{sagemaker, triton};
use crate::cli::flags::Flags;

#[derive(Args)]
pub struct PlatformFlags {
    /// Parameters for the records of /invocations that leave them out, as JSON or as in
    /// `truncation=true,max_new_tokens=20`.
    #[arg(long, env, value_name = "PARAMETERS")]
    invocation_parameters: Option<Parameters>,
    /// A folder in Triton's layout, NAME/VERSION/, in place of --model-id. The newest version is served.
    #[arg(long, env, value_name = "FOLDER")]
    model_repository: Option<String>,
    /// The model's name on the /v2 routes, and which of a repository's to serve [default: the hub id, or the folder's
    /// name].
    #[arg(long, env, value_name = "NAME")]
    model_name: Option<String>,
}

/// All that is known before the model is loaded.
pub struct Deployment {
    sagemaker: SageMaker,
    repository: Repository,
    /// `HF_TASK`.
    task: Option<String>,
}

impl PlatformFlags {
    pub fn has_repository(&self) -> bool {
        self.model_repository.as_ref().is_some_and(|folder| !folder.is_empty())
    }

    /// Names a repository's model in `flags`, and makes room there for a job's calls.
    pub fn apply(self, flags: &mut Flags, task: Option<String>) -> Result<Deployment, LoadError> {
        let (job, limit) = (sagemaker::batch_job()?, &mut flags.connections.payload_limit);
        *limit = job.largest_call().unwrap_or(0).max(*limit);

        refuse_toolkit_variables()?;
        let given = |value: Option<String>| value.filter(|value| !value.is_empty());
        let (id, name) = (&mut flags.engine.model.model_id, given(self.model_name));
        let repository = match (given(self.model_repository).map(PathBuf::from), given(id.clone())) {
            (Some(root), None) => {
                let (folder, repository) = triton::find(&root, name.as_deref())?;
                *id = Some(folder.to_string_lossy().into());
                repository
            }
            (root, _) => {
                root.inspect(|_| warn!("--model-repository is not read, since there is a --model-id"));
                Repository { name, ..Repository::default() }
            }
        };
        let parameters = self.invocation_parameters.unwrap_or_default();
        Ok(Deployment { sagemaker: SageMaker { job, parameters, ..SageMaker::default() }, repository, task })
    }
}

/// Refuses the variables with which SageMaker's own containers would answer in another way.
fn refuse_toolkit_variables() -> Result<(), LoadError> {
    const ALL: [(&str, &[&str], &str); 3] = [
        ("SAGEMAKER_PROGRAM", &[], "Penstock runs no script; INPUT_KEY and INVOCATION_PARAMETERS do what most do"),
        ("SAGEMAKER_MULTI_MODEL", &["false"], "Penstock serves one model"),
        ("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", &["application/json", "*/*"], "each call's `Accept` names its type"),
    ];
    for (name, harmless, why) in ALL {
        let value = std::env::var(name).unwrap_or_default();
        if !value.is_empty() && !harmless.contains(&&*value.to_lowercase()) {
            return Err(LoadError::new(format!("{name} is {value:?}, but {why}"), "Unset it."));
        }
    }
    Ok(())
}

impl Deployment {
    /// `config` is the model's `config.json`.
    pub fn serving(mut self, service: &Service, config: &Value) -> Result<Platforms, LoadError> {
        if let Some(task) = &self.task {
            let config = if service.has_encoder() { config } else { &Value::Null };
            self.sagemaker.pipeline = Pipeline::new(task, service, config)?;
        }
        Ok(Platforms { sagemaker: Arc::new(self.sagemaker), repository: Arc::new(self.repository) })
    }
}
