//! `HF_TASK`: the pipeline that Hugging Face's inference toolkit would run.

use penstock_protocol::LoadError;
use serde_json::Value;

use super::Parameters;
use crate::service::Service;

const TASKS: &str = "text-generation, text2text-generation, summarization, translation, translation_XX_to_YY, \
                     text-classification, sentiment-analysis or feature-extraction";

/// What a task adds to a record.
pub struct Pipeline {
    /// The reply's name for the text.
    pub(super) field: &'static str,
    pub(super) prefix: String,
    pub(super) parameters: Parameters,
}

impl Default for Pipeline {
    fn default() -> Self {
        Self { field: "generated_text", prefix: String::new(), parameters: Parameters::default() }
    }
}

/// The name of the [`Task`](crate::Task) that serves `task`, and the reply's name for a text.
fn served_by(task: &str) -> Result<(&'static str, &'static str), LoadError> {
    Ok(match task {
        "text-generation" | "text2text-generation" => ("text-generation", "generated_text"),
        "summarization" => ("text-generation", "summary_text"),
        _ if task == "translation" || languages(task).is_some() => ("text-generation", "translation_text"),
        "text-classification" | "sentiment-analysis" => ("text-classification", ""),
        "feature-extraction" => ("feature-extraction", ""),
        _ => {
            let cause = format!("HF_TASK is {task:?}, which Penstock does not do");
            return Err(LoadError::new(cause, format!("Unset it, or set it to {TASKS}.")));
        }
    })
}

fn languages(task: &str) -> Option<(&str, &str)> {
    task.strip_prefix("translation_")?.split_once("_to_")
}

impl Pipeline {
    /// Refuses a task that no model would do, before one is loaded.
    pub fn check(task: &str) -> Result<(), LoadError> {
        served_by(task).map(drop)
    }

    /// `config` is the model's config.json, where T5 and others keep a prefix and settings for each task.
    pub fn new(task: &str, service: &Service, config: &Value) -> Result<Self, LoadError> {
        let ((needed, field), own) = (served_by(task)?, service.task().name());
        if needed != own {
            return Err(LoadError::new(
                format!("HF_TASK is {task:?}, and this model was saved for {own}"),
                format!("Unset HF_TASK or set it to {own}, or serve a model that was saved for {needed}."),
            ));
        }
        let mut saved = config["task_specific_params"].as_object().into_iter().flatten();
        // As in transformers, a bare `translation` is the first pair of languages that the config has.
        let found = saved.find(|(name, _)| *name == task || task == "translation" && languages(name).is_some());
        let found = found.and_then(|(_, settings)| settings.as_object()).filter(|_| service.has_encoder());
        let mut parameters = found.cloned().unwrap_or_default();
        let prefix = parameters.remove("prefix").and_then(|it| it.as_str().map(str::to_owned)).unwrap_or_default();
        if let Some((source, target)) = languages(task).filter(|_| service.validator.tokenizer.languages.is_some()) {
            parameters.extend([("src_lang".into(), source.into()), ("tgt_lang".into(), target.into())]);
        }
        Ok(Self { field, prefix, parameters: Parameters(parameters) })
    }
}
