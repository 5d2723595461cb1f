//! From what a dialect parsed to what the scheduler takes. Nothing that passes here can fail for its shape or size.

mod decoding;
mod grammar;
mod input;
mod languages;

use std::sync::Arc;

use penstock_protocol::{LoadError, Token};
use penstock_scheduler::{Request, Search};

use self::decoding::Plan;
pub(crate) use self::input::{Tokenized, untokenizable};
use crate::chat::Reader;
use crate::error::{Error, require};
use crate::grammar::Constraint;
use crate::knobs::Knobs;
use crate::request::{Input, Settings};
use crate::text::CleanUp;
use crate::{BatchLimits, ChatTemplate, Defaults, Tokenizer, defaults};

/// In characters, as in vLLM.
const LONGEST_SALT: usize = 1024;

#[derive(Clone, Debug)]
pub struct RequestLimits {
    pub concurrent_requests: usize,
    pub input_tokens: usize,
    /// The prompt and the output together. An encoder-decoder's source is not counted.
    pub total_tokens: usize,
    pub choices: u32,
    pub beams: usize,
    pub stop_sequences: usize,
    pub top_tokens: usize,
    pub prompts: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct ModelFacts {
    /// The rows of the embedding that reads a request's tokens.
    pub input_vocabulary: usize,
    pub output_vocabulary: usize,
}

pub struct Validator {
    pub tokenizer: Arc<Tokenizer>,
    pub template: ChatTemplate,
    pub defaults: Defaults,
    pub model: ModelFacts,
    pub limits: RequestLimits,
    pub batch: BatchLimits,
}

pub(crate) struct Validated {
    pub(crate) request: Request,
    pub(crate) text: TextOptions,
    pub(crate) context: Context,
    /// The request's own, or what a chat makes of that and its tools.
    pub(crate) constraint: Option<Constraint>,
    /// For a chat.
    pub(crate) reader: Option<Reader>,
    /// Whether its length is 0. The engine ends a prompt with a token all the same.
    pub(crate) is_mute: bool,
}

/// How the output's tokens become its text.
#[derive(Default)]
pub(crate) struct TextOptions {
    pub(crate) stops: Vec<String>,
    /// Whether the text ends with its stop string or stop token, or before it.
    pub(crate) keep_stop: bool,
    /// No stop string counts within the first so many tokens.
    pub(crate) min_tokens: usize,
    /// The end tokens that are left out of the text.
    pub(crate) unwritten: Vec<Token>,
    pub(crate) skip_special_tokens: bool,
    pub(crate) clean_up: CleanUp,
}

/// What the output's text goes on from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Context {
    Nothing,
    Text,
    /// They may end in the middle of a character.
    Tokens,
}

impl Validator {
    /// Checks the model's own defaults, so that their faults are not blamed on each request.
    pub fn check_defaults(&self) -> Result<(), LoadError> {
        self.check_model_tokens()
            .and_then(|()| self.check_knobs(&self.defaults.knobs))
            .and_then(|()| self.check_default_languages())
            .map_err(|error| defaults::invalid(&self.defaults.origin, error))
    }

    fn check_default_languages(&self) -> Result<(), Error> {
        let Knobs { src_lang, tgt_lang, .. } = self.defaults.knobs.clone();
        if src_lang.is_none() && tgt_lang.is_none() {
            return Ok(());
        }
        self.direction(&Knobs { src_lang, tgt_lang, ..Knobs::default() }, Some("")).map(drop)
    }

    /// It tokenizes, so it belongs on a thread that may block.
    pub(crate) fn validate(&self, input: Input, settings: &Settings) -> Result<Validated, Error> {
        let (limits, customs) = (&self.limits, &settings.customs);
        require(customs.length_field, settings.max_new_tokens, "at least 1", |count| count >= customs.least_length)?;
        let most = limits.input_tokens;
        require("truncate", settings.truncate, format_args!("from 1 to {most}"), |count| (1..=most).contains(&count))?;
        require(customs.top_field, Some(settings.top), format_args!("at most {}", limits.top_tokens), |top| {
            top <= limits.top_tokens
        })?;
        let (knobs, cache_salt) = (&settings.knobs, settings.knobs.cache_salt.clone());
        let salt_length = cache_salt.as_ref().map(|salt| salt.chars().count());
        require("cache_salt", salt_length, format_args!("1 to {LONGEST_SALT} characters"), |length| {
            (1..=LONGEST_SALT).contains(&length)
        })?;

        let (input, reader, constraint) =
            self.written(input, settings.constraint.as_ref(), knobs.add_special_tokens)?;
        let context = if self.defaults.start_token.is_some() { Context::Nothing } else { input.context() };
        let direction = self.direction(knobs, input.framed_text())?;
        let mut directed = Settings { constraint, ..settings.clone() };
        directed.knobs.forced_bos_token_id = direction.first_token;
        let plan = self.plan(&directed)?;
        let end_tokens = self.end_tokens(knobs)?;
        let text = self.text_options(&directed, &end_tokens)?;
        let tokens = self.tokens(input, &direction.frame, settings)?;
        let (source, prompt) = match direction.start_token {
            Some(start) => (tokens, vec![start]),
            None => (Vec::new(), tokens),
        };
        let longest = self.length(settings, &plan, source.len(), prompt.len())?;
        let wanted = settings.max_new_tokens.or(self.defaults.length(prompt.len(), reader.is_some()));
        let (search, max_new_tokens) = (plan.search, wanted.unwrap_or(longest).clamp(1, longest));
        let sampling = Arc::new(self.decoding(plan, settings, prompt.len(), max_new_tokens)?);
        let score_prompt = settings.score_prompt;
        let request =
            Request { source, prompt, max_new_tokens, end_tokens, sampling, search, score_prompt, cache_salt };
        let is_mute = settings.max_new_tokens == Some(0);
        Ok(Validated { request, text, context, constraint: directed.constraint, reader, is_mute })
    }

    fn text_options(
        &self,
        Settings { knobs, customs, constraint, .. }: &Settings,
        end_tokens: &[Token],
    ) -> Result<TextOptions, Error> {
        let (defaults, most) = (&self.defaults.knobs, self.limits.stop_sequences);
        let asked = knobs.stops();
        require("stop", asked.as_ref().map(Vec::len), format_args!("at most {most} strings"), |count| count <= most)?;
        // The model's own stop strings would cut a structured output short.
        let saved = defaults.stops().filter(|_| constraint.is_none());
        let keep_stop = knobs.include_stop_str_in_output.unwrap_or(customs.keep_stop);
        let skip_special_tokens = knobs.skip_special_tokens != Some(false);
        // TGI keeps its stop strings by default, but not its end token.
        let is_written = |token: &Token| match self.tokenizer.is_special(*token) {
            true => knobs.include_stop_str_in_output == Some(true) && !skip_special_tokens,
            false => keep_stop && knobs.stop_token_ids.as_ref().is_some_and(|stops| stops.contains(token)),
        };
        let clean_up = knobs.clean_up_tokenization_spaces.or(defaults.clean_up_tokenization_spaces);
        Ok(TextOptions {
            // Clients fill the field with an empty list, which says nothing against the model's own.
            stops: asked.filter(|stops| !stops.is_empty()).or(saved).unwrap_or_default(),
            keep_stop,
            min_tokens: knobs.min_tokens.unwrap_or(0),
            unwritten: end_tokens.iter().copied().filter(|token| !is_written(token)).collect(),
            skip_special_tokens,
            // A grammar has settled every space.
            clean_up: constraint.as_ref().map_or_else(|| self.tokenizer.clean_up(clean_up), |_| CleanUp::default()),
        })
    }

    /// The most tokens that the output has room for, unless the request asks for more.
    fn length(&self, settings: &Settings, plan: &Plan, source: usize, prompt: usize) -> Result<usize, Error> {
        let (customs, total) = (&settings.customs, self.limits.total_tokens);
        let (field, input) = (customs.length_field, customs.input_field);
        let (room, pooled) =
            (total.saturating_sub(prompt), self.batch.longest_output(source, prompt, plan.search.beams()));
        let asked = settings.max_new_tokens.unwrap_or(1);
        let needed = asked.clamp(1, customs.clip_length_from);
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

/// Refuses a token that has no row in a table of `rows`.
pub(crate) fn within<'a>(field: &str, tokens: impl IntoIterator<Item = &'a Token>, rows: usize) -> Result<(), Error> {
    match tokens.into_iter().find(|&&token| token as usize >= rows) {
        Some(token) => {
            Err(Error::invalid(field, format!("has the token id {token}, and the model's ids are below {rows}")))
        }
        None => Ok(()),
    }
}
