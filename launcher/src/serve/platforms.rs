//! What SageMaker's and Triton's routes are told of the deployment.

use std::path::PathBuf;
use std::sync::Arc;

use penstock_protocol::LoadError;
use penstock_router::api::Platforms;
use penstock_router::api::kserve::Repository;
use penstock_router::api::sagemaker::{Pipeline, SageMaker};
use penstock_router::service::Service;
use serde_json::Value;
use tracing::warn;

use super::{sagemaker, triton};
use crate::cli::flags::Flags;

/// All that is known before the model is loaded.
pub struct Deployment {
    sagemaker: SageMaker,
    repository: Repository,
    /// `HF_TASK`.
    task: Option<String>,
}

impl Deployment {
    /// Names a repository's model in `flags`, and makes room there for a job's calls.
    pub fn prepare(flags: &mut Flags, task: Option<String>) -> Result<Self, LoadError> {
        let (job, limit) = (sagemaker::batch_job()?, &mut flags.connections.payload_limit);
        *limit = job.largest_call().unwrap_or(0).max(*limit);

        refuse_toolkit_variables()?;
        let given = |value: Option<String>| value.filter(|value| !value.is_empty());
        let (id, name) = (&mut flags.engine.model.model_id, given(flags.platforms.model_name.take()));
        let repository = match (given(flags.platforms.model_repository.take()).map(PathBuf::from), given(id.clone())) {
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
        let parameters = flags.platforms.invocation_parameters.take().unwrap_or_default();
        Ok(Self { sagemaker: SageMaker { job, parameters, ..SageMaker::default() }, repository, task })
    }

    /// Refuses what describes a server's only model, if it has several `models`.
    pub fn check_count(&self, models: usize) -> Result<(), LoadError> {
        let (what, remedy) = match (&self.task, &self.repository.name) {
            (Some(_), _) if models > 1 => ("HF_TASK", "Unset it."),
            (_, Some(_)) if models > 1 => {
                ("--model-name or --model-repository", "Leave it out, and name each model in the --models-file.")
            }
            _ => return Ok(()),
        };
        Err(LoadError::new(format!("{what} is for a server of one model, and this one has {models}"), remedy))
    }

    /// `config` is the model's `config.json`.
    pub fn serving(
        mut self,
        service: &Service,
        config: &Value,
        response_store_bytes: usize,
    ) -> Result<Platforms, LoadError> {
        if let Some(task) = &self.task {
            let config = if service.has_encoder() { config } else { &Value::Null };
            self.sagemaker.pipeline = Pipeline::new(task, service, config)?;
        }
        Ok(Platforms { sagemaker: Arc::new(self.sagemaker), repository: self.repository, response_store_bytes })
    }
}

/// Refuses the variables with which SageMaker's own containers would answer in another way.
fn refuse_toolkit_variables() -> Result<(), LoadError> {
    const ALL: [(&str, &[&str], &str); 3] = [
        ("SAGEMAKER_PROGRAM", &[], "Penstock runs no script; INPUT_KEY and INVOCATION_PARAMETERS do what most do"),
        ("SAGEMAKER_MULTI_MODEL", &["false"], "Penstock loads no model that a call names; list them in MODELS_FILE"),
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
