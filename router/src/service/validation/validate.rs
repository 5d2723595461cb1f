//! The order in which a request is checked, and its limits on length.

use std::sync::Arc;

use penstock_protocol::{LoadError, Token};
use penstock_scheduler::{Request, Search};
use penstock_tokenizer::{CleanUp, Detokenizer, Stops};

use super::Validator;
use super::input::Context;
use crate::budget::Held;
use crate::error::{Error, require};
use crate::grammar::Constraint;
use crate::images::PlacedImage;
use crate::service::defaults;
use crate::service::output::OutputProcessor;
use crate::service::params::{OneOrMany, SamplingParams};
use crate::service::request::{Input, Settings};

/// The limit is in characters, as in vLLM.
const LONGEST_SALT: usize = 1024;

/// A request that has passed validation.
pub(crate) struct Validated {
    pub(crate) request: Request,
    /// The request has none of them until they are decoded.
    pub(crate) images: Vec<PlacedImage>,
    /// Their memory, from then on.
    pub(crate) pixels: Option<Held>,
    /// Each choice gets a clone of it.
    pub(crate) processor: OutputProcessor,
    pub(super) context: Context,
    /// The request's own constraint, or what a chat makes of that and its tools.
    pub(super) constraint: Option<Constraint>,
    /// Whether `max_tokens` is 0. The engine samples one token after a prompt all the same, which is then dropped.
    pub(crate) is_prefill_only: bool,
}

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

    /// Validates inputs that have the same `settings`. The settings' lists may be long, so they are read only once.
    pub(crate) fn validate_all(&self, inputs: Vec<Input>, settings: &Settings) -> Result<Vec<Validated>, Error> {
        let mut inputs = inputs.into_iter();
        let mut all = Vec::from_iter(inputs.next().map(|input| self.validate(input, settings)).transpose()?);
        if inputs.len() == 0 {
            return Ok(all);
        }
        let mut brief = settings.clone();
        let params = &mut brief.params;
        (params.logit_bias, params.allowed_token_ids, params.bad_words) = Default::default();
        (params.stop, params.stop_sequences, params.stop_strings, params.stop_sequence) = Default::default();
        if let Some(OneOrMany::Many(tokens)) = &mut params.forced_eos_token_id {
            *tokens = Vec::from_iter(tokens.iter().copied().min());
        }
        for input in inputs {
            let (mut validated, first) = (self.validate(input, &brief)?, &all[0]);
            let (own, shared) = (Arc::make_mut(&mut validated.request.sampling), &first.request.sampling);
            own.logit_bias.clone_from(&shared.logit_bias);
            own.allowed.clone_from(&shared.allowed);
            own.bad_words.clone_from(&shared.bad_words);
            validated.processor.stops = first.processor.stops.clone();
            all.push(validated);
        }
        Ok(all)
    }

    /// It tokenizes, so it belongs on a thread that may block.
    pub(crate) fn validate(&self, input: Input, settings: &Settings) -> Result<Validated, Error> {
        let Settings { params, rules, .. } = settings;
        require(rules.length_field, settings.max_new_tokens, rules.least_length.., "at least 1")?;
        let (truncation, most) = (self.truncation(settings)?, self.limits.top_tokens);
        require(rules.top_field, Some(settings.top), ..=most, format_args!("at most {most}"))?;
        let salt_length = params.cache_salt.as_ref().map(|salt| salt.chars().count());
        require("cache_salt", salt_length, 1..=LONGEST_SALT, format_args!("1 to {LONGEST_SALT} characters"))?;

        let (input, parser, constraint) =
            self.rendered(input, rules.input_field, settings.constraint.as_ref(), params.add_special_tokens)?;
        let context = if self.defaults.start_token.is_some() { Context::Nothing } else { input.context() };
        let direction = self.direction(params, input.framed_text())?;
        let mut directed = Settings { constraint, ..settings.clone() };
        directed.params.forced_bos_token_id = direction.first_token;
        let plan = self.plan(&directed)?;
        let all_ends = self.end_tokens(params)?;
        let mut end_tokens = all_ends.clone();
        end_tokens.retain(|&token| params.ignore_eos != Some(true) || params.stops_at(token));
        let mut processor = OutputProcessor { parser, ..self.processor(&directed, &end_tokens)? };
        let (tokens, images) = self.tokens(input, &direction.frame, truncation, settings)?;
        let (source, prompt) = match direction.start_token {
            Some(start) => (tokens, vec![start]),
            None => (Vec::new(), tokens),
        };
        if context != Context::Nothing {
            processor.detokenizer = Detokenizer::after(&self.tokenizer, &prompt, context == Context::Text)?;
        }
        let longest = self.length(settings, plan.search, source.len(), prompt.len())?;
        let wanted = settings.max_new_tokens.or(self.defaults.length(prompt.len(), processor.parser.is_some()));
        let (search, max_new_tokens) = (plan.search, wanted.unwrap_or(longest).clamp(1, longest));
        let sampling = Arc::new(self.decoding(plan, settings, &all_ends, prompt.len(), max_new_tokens)?);
        let (score_prompt, cache_salt) = (settings.score_prompt, params.cache_salt.clone());
        let request = Request {
            source,
            prompt,
            images: Vec::new(),
            audio: None,
            adapter: None,
            max_new_tokens,
            end_tokens,
            sampling,
            search,
            score_prompt,
            cache_salt,
        };
        let is_prefill_only = settings.max_new_tokens == Some(0);
        Ok(Validated {
            request,
            images,
            pixels: None,
            processor,
            context,
            constraint: directed.constraint,
            is_prefill_only,
        })
    }

    fn processor(&self, settings: &Settings, end_tokens: &[Token]) -> Result<OutputProcessor, Error> {
        let Settings { params, rules, constraint, .. } = settings;
        let (defaults, most) = (&self.defaults.params, self.limits.stop_sequences);
        let asked = params.stops();
        require("stop", asked.as_ref().map(Vec::len), ..=most, format_args!("at most {most} strings"))?;
        // The model's own stop strings would cut a structured output short.
        let saved = defaults.stops().filter(|_| constraint.is_none());
        let keep_stop = params.include_stop_str_in_output.unwrap_or(rules.keep_stop);
        let skip_special_tokens = params.skip_special_tokens != Some(false);
        // TGI keeps its stop strings by default, but not its end token.
        let is_written = |token: &Token| match self.tokenizer.is_special(*token) {
            true => params.include_stop_str_in_output == Some(true) && !skip_special_tokens,
            false => keep_stop && params.stops_at(*token),
        };
        let clean_up = params.clean_up_tokenization_spaces.or(defaults.clean_up_tokenization_spaces);
        Ok(OutputProcessor {
            // Clients fill the field with an empty list, which says nothing against the model's own.
            stops: Stops::new(asked.filter(|stops| !stops.is_empty()).or(saved).unwrap_or_default(), keep_stop),
            min_tokens: params.min_tokens.unwrap_or(0),
            unwritten: end_tokens.iter().copied().filter(|token| !is_written(token)).collect(),
            skip_special_tokens,
            // A grammar decides every space, so the text must not be cleaned up afterwards.
            clean_up: constraint.as_ref().map_or_else(|| self.tokenizer.clean_up(clean_up), |_| CleanUp::default()),
            ..OutputProcessor::plain(self.tokenizer.clone())
        })
    }

    /// The most tokens that the output has room for, unless the request asks for more.
    fn length(&self, settings: &Settings, search: Search, source: usize, prompt: usize) -> Result<usize, Error> {
        let (rules, total) = (&settings.rules, self.limits.total_tokens);
        let (field, input) = (rules.length_field, rules.input_field);
        let (room, pooled) = (total.saturating_sub(prompt), self.batch.longest_output(source, prompt, search.beams()));
        let asked = settings.max_new_tokens.unwrap_or(1);
        let needed = if rules.clips_any_length { 1 } else { asked.clamp(1, rules.clip_length_from) };
        let reason = if needed > room && source > 0 {
            format!(
                "`{field}` must be at most {room}: an output has at most {total} tokens with its start token. Given: {asked}"
            )
        } else if needed > room {
            format!(
                "`{input}` tokens + `{field}` must be at most {total}. Given: {prompt} `{input}` tokens and {asked} `{field}`"
            )
        } else if needed > pooled {
            let beams = if search.beams() > 1 { format!(" and {} beams", search.beams()) } else { String::new() };
            format!(
                "`{field}` must be at most {pooled}, which is what the cache (--max-batch-total-tokens) holds with these \
                 {} `{input}` tokens{beams}. Given: {asked}",
                source.max(prompt)
            )
        } else {
            return Ok(room.min(pooled));
        };
        Err(Error::TooLong { field, reason, overflow: None })
    }
}
