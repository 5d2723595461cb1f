//! The order in which a request is checked, and its limits on length.

use std::sync::Arc;

use penstock_protocol::{LoadError, Token};
use penstock_scheduler::{Request, Search};
use penstock_tokenizer::CleanUp;

use super::sampling::Plan;
use super::{Context, TextOptions, Validated, Validator};
use crate::error::{Error, require};
use crate::service::defaults;
use crate::service::params::SamplingParams;
use crate::service::request::{Input, Settings};

/// The limit is in characters, as in vLLM.
const LONGEST_SALT: usize = 1024;

impl Validator {
    /// Checks the model's own defaults, so that their faults are not blamed on each request.
    pub fn check_defaults(&self) -> Result<(), LoadError> {
        self.check_model_tokens()
            .and_then(|()| self.check_params(&self.defaults.params))
            .and_then(|()| self.check_default_languages())
            .map_err(|error| defaults::invalid(&self.defaults.origin, error))
    }

    fn check_default_languages(&self) -> Result<(), Error> {
        let SamplingParams { src_lang, tgt_lang, .. } = self.defaults.params.clone();
        if src_lang.is_none() && tgt_lang.is_none() {
            return Ok(());
        }
        self.direction(&SamplingParams { src_lang, tgt_lang, ..SamplingParams::default() }, Some("")).map(drop)
    }

    /// It tokenizes, so it belongs on a thread that may block.
    pub(crate) fn validate(&self, input: Input, settings: &Settings) -> Result<Validated, Error> {
        let (limits, rules) = (&self.limits, &settings.rules);
        require(rules.length_field, settings.max_new_tokens, "at least 1", |count| count >= rules.least_length)?;
        let truncation = self.truncation(settings)?;
        require(rules.top_field, Some(settings.top), format_args!("at most {}", limits.top_tokens), |top| {
            top <= limits.top_tokens
        })?;
        let (params, cache_salt) = (&settings.params, settings.params.cache_salt.clone());
        let salt_length = cache_salt.as_ref().map(|salt| salt.chars().count());
        require("cache_salt", salt_length, format_args!("1 to {LONGEST_SALT} characters"), |length| {
            (1..=LONGEST_SALT).contains(&length)
        })?;

        let (input, parser, constraint) =
            self.written(input, settings.constraint.as_ref(), params.add_special_tokens)?;
        let context = if self.defaults.start_token.is_some() { Context::Nothing } else { input.context() };
        let direction = self.direction(params, input.framed_text())?;
        let mut directed = Settings { constraint, ..settings.clone() };
        directed.params.forced_bos_token_id = direction.first_token;
        let plan = self.plan(&directed)?;
        let end_tokens = self.end_tokens(params)?;
        let text = self.text_options(&directed, &end_tokens)?;
        let tokens = self.tokens(input, &direction.frame, truncation, settings)?;
        let (source, prompt) = match direction.start_token {
            Some(start) => (tokens, vec![start]),
            None => (Vec::new(), tokens),
        };
        let longest = self.length(settings, &plan, source.len(), prompt.len())?;
        let wanted = settings.max_new_tokens.or(self.defaults.length(prompt.len(), parser.is_some()));
        let (search, max_new_tokens) = (plan.search, wanted.unwrap_or(longest).clamp(1, longest));
        let sampling = Arc::new(self.decoding(plan, settings, prompt.len(), max_new_tokens)?);
        let score_prompt = settings.score_prompt;
        let request =
            Request { source, prompt, max_new_tokens, end_tokens, sampling, search, score_prompt, cache_salt };
        let is_prefill_only = settings.max_new_tokens == Some(0);
        Ok(Validated { request, text, context, constraint: directed.constraint, parser, is_prefill_only })
    }

    fn text_options(
        &self,
        Settings { params, rules, constraint, .. }: &Settings,
        end_tokens: &[Token],
    ) -> Result<TextOptions, Error> {
        let (defaults, most) = (&self.defaults.params, self.limits.stop_sequences);
        let asked = params.stops();
        require("stop", asked.as_ref().map(Vec::len), format_args!("at most {most} strings"), |count| count <= most)?;
        // The model's own stop strings would cut a structured output short.
        let saved = defaults.stops().filter(|_| constraint.is_none());
        let keep_stop = params.include_stop_str_in_output.unwrap_or(rules.keep_stop);
        let skip_special_tokens = params.skip_special_tokens != Some(false);
        // TGI keeps its stop strings by default, but not its end token.
        let is_written = |token: &Token| match self.tokenizer.is_special(*token) {
            true => params.include_stop_str_in_output == Some(true) && !skip_special_tokens,
            false => keep_stop && params.stop_token_ids.as_ref().is_some_and(|stops| stops.contains(token)),
        };
        let clean_up = params.clean_up_tokenization_spaces.or(defaults.clean_up_tokenization_spaces);
        Ok(TextOptions {
            // Clients fill the field with an empty list, which says nothing against the model's own.
            stops: asked.filter(|stops| !stops.is_empty()).or(saved).unwrap_or_default(),
            keep_stop,
            min_tokens: params.min_tokens.unwrap_or(0),
            unwritten: end_tokens.iter().copied().filter(|token| !is_written(token)).collect(),
            skip_special_tokens,
            // A grammar decides every space, so the text must not be cleaned up afterwards.
            clean_up: constraint.as_ref().map_or_else(|| self.tokenizer.clean_up(clean_up), |_| CleanUp::default()),
        })
    }

    /// The most tokens that the output has room for, unless the request asks for more.
    fn length(&self, settings: &Settings, plan: &Plan, source: usize, prompt: usize) -> Result<usize, Error> {
        let (rules, total) = (&settings.rules, self.limits.total_tokens);
        let (field, input) = (rules.length_field, rules.input_field);
        let (room, pooled) =
            (total.saturating_sub(prompt), self.batch.longest_output(source, prompt, plan.search.beams()));
        let asked = settings.max_new_tokens.unwrap_or(1);
        let needed = asked.clamp(1, rules.clip_length_from);
        let reason = if needed > room && source > 0 {
            format!(
                "`{field}` must be at most {room}: an output has at most {total} tokens with its start token. Given: {asked}"
            )
        } else if needed > room {
            format!(
                "`{input}` tokens + `{field}` must be at most {total}. Given: {prompt} `{input}` tokens and {asked} `{field}`"
            )
        } else if needed > pooled {
            let beams = if let Search::Beams(beams) = plan.search {
                format!(" and {} beams", beams.width)
            } else {
                String::new()
            };
            format!(
                "`{field}` must be at most {pooled}, which is what the cache (--max-batch-total-tokens) holds with these \
                 {} `{input}` tokens{beams}. Given: {asked}",
                source.max(prompt)
            )
        } else {
            return Ok(room.min(pooled));
        };
        Err(Error::TooLong { field, reason })
    }
}
