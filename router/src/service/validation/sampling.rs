//! Checks a request's sampling parameters, fills in the model's defaults, and chooses greedy search, sampling or beam
//! search.

use penstock_protocol::{RandomSampling, SamplingMetadata, Token};
use penstock_scheduler::{Beams, EarlyStopping, Search};

use super::{Validator, within};
use crate::error::{Error, require};
use crate::service::params::{self, LogitBias, OneOrMany, SamplingParams};
use crate::service::request::Settings;

pub(super) struct Plan {
    pub(super) search: Search,
    params: SamplingParams,
    sample: bool,
}

impl Validator {
    pub(super) fn check_model_tokens(&self) -> Result<(), Error> {
        let (defaults, rows) = (&self.defaults, self.model.output_vocabulary);
        within("decoder_start_token_id", &defaults.start_token, rows)?;
        let runs = defaults.bounds.sequence_bias.iter().flat_map(|(run, _)| run);
        within("bad_words_ids` or `sequence_bias", runs, rows)
    }

    pub(super) fn check_params(&self, params: &SamplingParams) -> Result<(), Error> {
        let (most, rows) = (self.limits.beams, self.model.output_vocabulary);
        require("temperature", params.temperature, 0.0..f32::INFINITY, "finite and at least 0")?;
        require("top_k", params.top_k, -1.., "at least -1")?;
        require("top_p", params.top_p, 0.0..=1.0, "from 0 to 1")?;
        require("min_p", params.min_p, 0.0..=1.0, "from 0 to 1")?;
        require("typical_p", params.typical_p, 0.0..=1.0, "from 0 to 1")?;
        require("repetition_penalty", params.repetition_penalty, 1e-6..=1e6, "from 0.000001 to 1000000")?;
        require("frequency_penalty", params.frequency_penalty, -2.0..=2.0, "from -2 to 2")?;
        require("presence_penalty", params.presence_penalty, -2.0..=2.0, "from -2 to 2")?;
        require("length_penalty", params.length_penalty, -10.0..=10.0, "from -10 to 10")?;
        require("num_beams", params.num_beams, 1..=most, format_args!("from 1 to {most} (--max-beams)"))?;
        within("forced_bos_token_id", &params.forced_bos_token_id, rows)?;
        within("forced_eos_token_id", &OneOrMany::list(params.forced_eos_token_id.clone()), rows)
    }

    pub(super) fn plan(&self, settings: &Settings) -> Result<Plan, Error> {
        self.check_params(&settings.params)?;
        let (defaults, asked_beams) = (&self.defaults, settings.params.num_beams);
        let mut params = settings.params.clone().or(&defaults.params);
        if settings.constraint.is_some() {
            // A summarizer's own minimum length and n-gram ban would leave a grammar no way to its end.
            let SamplingParams { min_length, min_new_tokens, no_repeat_ngram_size, .. } = settings.params;
            params = SamplingParams { min_length, min_new_tokens, no_repeat_ngram_size, ..params };
        }
        // If a request asks for sampling or for beams, the other is turned off where it is only a default.
        let is_decoder = defaults.start_token.is_none();
        if settings.sample == Some(true) || is_decoder && settings.choices > 1 {
            params.num_beams = asked_beams;
        }
        let is_routes_choice = is_decoder && params.num_beams.is_none_or(|beams| beams == 1);
        let by_default = defaults.params.do_sample.unwrap_or(is_routes_choice && settings.sample_by_default);
        let sample = settings.sample.unwrap_or(by_default && asked_beams.is_none_or(|beams| beams == 1));
        let sample = sample && params.temperature != Some(0.0);

        let search = match params.num_beams.filter(|&beams| beams > 1) {
            None => Search::Choices(settings.choices),
            Some(width) if sample => {
                let reason = format!(
                    "is {width}{}, and beams cannot sample. To sample, set it to 1; for beams set `do_sample` to false, and \
                     leave out `temperature`, `top_k`, `top_p`, `min_p` and `typical_p`",
                    asked_beams.map_or(" in the model's generation config", |_| "")
                );
                return Err(Error::invalid("num_beams", reason));
            }
            Some(width) if settings.choices > 1 => {
                let reason =
                    format!("must be 1 in a beam search (`num_beams` is {width}). Given: {}", settings.choices);
                return Err(Error::invalid(settings.rules.choices_field, reason));
            }
            Some(width) if !self.batch.has_slots_for(width) => {
                let most = (1..width).rfind(|&beams| self.batch.has_slots_for(beams)).unwrap_or(1);
                let reason = format!(
                    "must be at most {most}, which is how many beams' recurrent states the cache \
                     (--max-batch-total-tokens) holds. Given: {width}"
                );
                return Err(Error::invalid("num_beams", reason));
            }
            Some(width) => Search::Beams(Beams {
                width,
                length_penalty: params.length_penalty.unwrap_or(1.0),
                early_stopping: match params.early_stopping {
                    Some(params::EarlyStopping::Switch(true)) => EarlyStopping::AtOnce,
                    Some(params::EarlyStopping::Switch(false)) | None => EarlyStopping::WhenUnlikely,
                    Some(params::EarlyStopping::Never(_)) => EarlyStopping::WhenImpossible,
                },
            }),
        };
        Ok(Plan { search, params, sample })
    }

    /// The model's end tokens or those in their place, whatever `ignore_eos` says, and the request's stop tokens.
    pub(super) fn end_tokens(&self, params: &SamplingParams) -> Result<Vec<Token>, Error> {
        let (own, stops) = (params.eos_token_id.clone().map(|it| OneOrMany::list(Some(it))), &params.stop_token_ids);
        for (field, tokens) in [("eos_token_id", &own), ("stop_token_ids", stops)] {
            let most = self.limits.stop_sequences;
            require(field, tokens.as_ref().map(Vec::len), ..=most, format_args!("at most {most} tokens"))?;
            within(field, tokens.iter().flatten(), self.model.output_vocabulary)?;
        }
        let ends = own.as_ref().unwrap_or(&self.defaults.end_tokens).iter();
        let mut all: Vec<Token> = ends.chain(stops.iter().flatten()).copied().collect();
        all.sort_unstable();
        all.dedup();
        Ok(all)
    }

    /// Builds the logits processors for a decoder that starts from `prompt` tokens and may add `length`.
    pub(super) fn decoding(
        &self,
        plan: Plan,
        settings: &Settings,
        end_tokens: &[Token],
        prompt: usize,
        length: usize,
    ) -> Result<SamplingMetadata, Error> {
        let (Plan { params, sample, .. }, bounds) = (plan, &self.defaults.bounds);
        // As in transformers, the first token is forced only where it follows a lone start token.
        let first = params.forced_bos_token_id.filter(|_| prompt == 1).map(|token| (0, token));
        let last = OneOrMany::list(params.forced_eos_token_id).into_iter().min().map(|token| (length - 1, token));
        let shortest = params.min_new_tokens.unwrap_or(params.min_length.unwrap_or(0).saturating_sub(prompt));
        let producible = |token: &&Token| (**token as usize) < self.model.output_vocabulary;
        // A minimum length also bans the end tokens that `ignore_eos` would skip.
        let ends = end_tokens.iter().filter(producible).map(|&token| (token, shortest));
        let opening = 1 + usize::from(first.is_some());
        let beginnings = bounds.begin_suppress_tokens.iter().filter(producible).map(|&token| (token, opening));
        let always = bounds.suppress_tokens.iter().filter(producible).map(|&token| (token, usize::MAX));
        Ok(SamplingMetadata {
            logit_bias: self.logit_bias(params.logit_bias)?,
            sequence_bias: bounds.sequence_bias.clone(),
            repetition_penalty: params.repetition_penalty.filter(|&it| it != 1.0),
            frequency_penalty: params.frequency_penalty.filter(|&it| it != 0.0).map(settings.rules.frequency_penalty),
            presence_penalty: params.presence_penalty.filter(|&it| it != 0.0),
            no_repeat_ngram: params.no_repeat_ngram_size.filter(|&size| size > 0),
            banned_until: ends.chain(beginnings).chain(always).filter(|&(_, until)| until > 0).collect(),
            bad_words: self.bad_words(params.bad_words.as_deref().unwrap_or_default())?,
            allowed: self.allowed_tokens(params.allowed_token_ids.as_deref().unwrap_or_default())?,
            timestamps: None,
            forced: first.into_iter().chain(last).collect(),
            renormalize: bounds.renormalize_logits,
            random: sample.then(|| RandomSampling {
                // A seed has 53 bits, so that a JavaScript client can send back the one that it was told.
                seed: params.seed.map_or_else(|| rand::random::<u64>() >> 11, u64::from),
                temperature: params.temperature.unwrap_or(1.0),
                top_k: params.top_k.and_then(|k| usize::try_from(k).ok()).filter(|&k| k > 0),
                top_p: params.top_p.filter(|&it| it < 1.0),
                min_p: params.min_p.filter(|&it| it > 0.0),
                typical_p: params.typical_p.filter(|&it| it < 1.0),
                logprobs_before_cuts: settings.logprobs_before_cuts,
            }),
            top: settings.top,
            prompt_top: if settings.prompt_top.is_some() { self.limits.top_tokens } else { settings.top },
            alignment: None,
        })
    }

    fn logit_bias(&self, bias: Option<LogitBias>) -> Result<Vec<(Token, f32)>, Error> {
        const FIELD: &str = "logit_bias";
        let Some(LogitBias::ByToken(by_token)) = bias else { return Ok(Vec::new()) };
        let entry = |(key, bias): (String, f32)| {
            let token =
                key.parse().map_err(|_| Error::invalid(FIELD, format!("has the key {key:?}, which is no token id")))?;
            within(FIELD, &[token], self.model.output_vocabulary)?;
            require(FIELD, Some(bias), -100.0..=100.0, "from -100 to 100")?;
            Ok((token, bias))
        };
        by_token.into_iter().map(entry).collect()
    }
}
