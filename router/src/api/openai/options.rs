//! The fields that OpenAI's chat and completions routes share.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::logprobs::LogprobWriter;
use crate::error::Error;
use crate::grammar::{Constraint, Format, StructuredOutputs};
use crate::service::{ApiRules, SamplingParams, Service, Settings};

/// The fields that both routes read, and that other routes refuse.
pub(super) const OWN_FIELDS: &[&str] = &[
    "guided_choice",
    "guided_json",
    "guided_regex",
    "logprobs",
    "n",
    "response_format",
    "return_tokens_as_token_ids",
    "structured_outputs",
];

#[derive(Deserialize, ToSchema)]
pub(super) struct Options {
    /// Any name is answered by the one model that the server has.
    pub(super) model: Option<String>,
    n: Option<u32>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    response_format: Option<Format>,
    structured_outputs: Option<StructuredOutputs>,
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    /// Spell each token of the logprobs as `token_id:` and its id.
    return_tokens_as_token_ids: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl Options {
    pub(super) fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    pub(super) fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    fn constraint(&self) -> Result<Option<Constraint>, Error> {
        let (json, regex, choice) = (self.guided_json.clone(), self.guided_regex.clone(), self.guided_choice.clone());
        let older = StructuredOutputs { json, regex, choice, json_object: None };
        let newer = self.structured_outputs.as_ref().map(|it| it.constraints(["structured_outputs"; 3])).transpose()?;
        let format = self.response_format.as_ref().map(|format| format.constraint("response_format")).transpose()?;
        let older = older.constraints(["guided_json", "guided_regex", "guided_choice"])?;
        Constraint::only(format.flatten().into_iter().chain(newer.into_iter().flatten()).chain(older))
    }

    pub(super) fn logprob_writer(&self, service: &Service, top: usize) -> LogprobWriter {
        LogprobWriter { service: service.clone(), top, spells_ids: self.return_tokens_as_token_ids == Some(true) }
    }

    /// `top` is the value of the field `top_field`, if logprobs are wanted.
    pub(super) fn settings(
        &self,
        params: SamplingParams,
        input_field: &'static str,
        top_field: &'static str,
        top: Option<usize>,
    ) -> Result<Settings, Error> {
        let length_field = params.max_completion_tokens.map_or("max_tokens", |_| "max_completion_tokens");
        let usual = Settings::new(params, input_field, length_field);
        Ok(Settings {
            choices: self.n.unwrap_or(1),
            top: top.unwrap_or(0),
            logprobs_before_cuts: top.is_some(),
            constraint: self.constraint()?,
            rules: ApiRules { top_field, ..usual.rules },
            ..usual
        })
    }
}
