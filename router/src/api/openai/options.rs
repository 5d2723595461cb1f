//! The fields that OpenAI's chat and completions routes share.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::extras::ExtrasWriter;
use super::logprobs::LogprobWriter;
use super::reply::StreamUsage;
use crate::error::{Error, require};
use crate::grammar::{Constraint, Format, StructuredOutputs};
use crate::service::{ApiRules, SamplingParams, Service, Settings};

/// The fields that both routes read, and that other routes refuse.
pub(super) const OWN_FIELDS: &[&str] = &[
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "logprobs",
    "n",
    "prompt_logprobs",
    "response_format",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "structured_outputs",
];

#[derive(Deserialize, ToSchema)]
pub(super) struct Options {
    /// A model or an adapter of /v1/models. A server of one model without adapters answers any name.
    pub(super) model: Option<String>,
    n: Option<u32>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    response_format: Option<Format>,
    structured_outputs: Option<StructuredOutputs>,
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    /// Spell each token of the logprobs as `token_id:` and its id.
    return_tokens_as_token_ids: Option<bool>,
    /// Add the ids of the prompt's tokens and of the output's to the reply.
    return_token_ids: Option<bool>,
    /// Score the prompt, and report this many of the likeliest tokens beside each of its own.
    #[schema(minimum = 0)]
    prompt_logprobs: Option<i64>,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
    /// With `include_usage`, every chunk has the usage of its prompt so far.
    continuous_usage_stats: Option<bool>,
}

impl Options {
    pub(super) fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    pub(super) fn streams_usage(&self) -> StreamUsage {
        match self.stream_options.as_ref().filter(|options| options.include_usage == Some(true)) {
            None => StreamUsage::Never,
            Some(options) if options.continuous_usage_stats == Some(true) => StreamUsage::Continuous,
            Some(_) => StreamUsage::AtTheEnd,
        }
    }

    pub(super) fn extras_writer(&self, service: &Service, params: &SamplingParams) -> Result<ExtrasWriter, Error> {
        const FIELD: &str = "prompt_logprobs";
        let most = service.validator.limits.top_tokens;
        require(FIELD, self.prompt_logprobs.map(i128::from), 0..=most as i128, format_args!("from 0 to {most}"))?;
        if self.prompt_logprobs.is_some() && service.has_encoder() {
            return Err(Error::invalid(FIELD, "needs a decoder: an encoder-decoder gives its input no logprobs"));
        }
        Ok(ExtrasWriter {
            service: service.clone(),
            returns_token_ids: self.return_token_ids == Some(true),
            prompt_top: self.prompt_logprobs.map(|top| top as usize),
            stop_tokens: params.stop_token_ids.clone().unwrap_or_default(),
        })
    }

    fn constraint(&self) -> Result<Option<Constraint>, Error> {
        let (json, regex, choice) = (self.guided_json.clone(), self.guided_regex.clone(), self.guided_choice.clone());
        let older = StructuredOutputs { json, regex, choice, grammar: self.guided_grammar.clone(), json_object: None };
        let newer = self.structured_outputs.as_ref().map(|it| it.constraints(["structured_outputs"; 4])).transpose()?;
        let format = self.response_format.as_ref().map(|format| format.constraint("response_format")).transpose()?;
        let older = older.constraints(["guided_json", "guided_regex", "guided_choice", "guided_grammar"])?;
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
            score_prompt: self.prompt_logprobs.is_some(),
            prompt_top: self.prompt_logprobs.and_then(|top| top.try_into().ok()),
            constraint: self.constraint()?,
            rules: ApiRules { top_field, ..usual.rules },
            ..usual
        })
    }
}
