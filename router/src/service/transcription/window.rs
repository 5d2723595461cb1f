//! The passes of the decoder over one window of audio. Each is a request to the engine, and all but the first find the
//! encoder's output in the prefix cache.

use std::io::Write;
use std::sync::Arc;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use penstock_protocol::{Alignment, Audio, Sampled, SamplingMetadata, Token, TokenLogprob};
use penstock_scheduler::{Beams, EarlyStopping, Event, Request, Search};

use super::text::Text;
use crate::error::Error;
use crate::keys::TokenCounter;
use crate::service::core::Service;
use crate::service::params::{SamplingParams, Seed};
use crate::service::request::Settings;
use crate::service::transcriber::{Language, LongFormRules, Transcriber};
use crate::telemetry::RequestMetrics;

/// What a window is decoded at after greedy decoding, until its text passes the checks.
const FALLBACK_TEMPERATURES: [f32; 5] = [0.2, 0.4, 0.6, 0.8, 1.0];
/// Transformers samples from this many tokens unless it is told otherwise.
const TOP_K: usize = 50;

pub(super) struct Window<'a> {
    pub(super) service: &'a Service,
    pub(super) transcriber: &'a Transcriber,
    pub(super) audio: Arc<Audio>,
    pub(super) params: &'a SamplingParams,
    pub(super) metrics: &'a mut RequestMetrics,
    pub(super) usage: TokenCounter,
}

/// One decoding of a window.
pub(super) struct Attempt {
    /// They include the end token, if the output came to one.
    pub(super) tokens: Vec<Token>,
    pub(super) has_ended: bool,
    pub(super) temperature: f32,
    pub(super) avg_logprob: f32,
    /// How many of the tokens are in the text already.
    pub(super) written: usize,
    /// It is known only if the rules for silence have needed it.
    pub(super) no_speech_prob: Option<f32>,
}

/// The settings for decoding at a `temperature`, of which 0 is greedy decoding or beam search.
pub(super) fn settings(mut params: SamplingParams, temperature: f32) -> Settings {
    params.temperature = Some(temperature);
    if temperature > 0.0 {
        (params.num_beams, params.do_sample) = (Some(1), Some(true));
        params.top_k.get_or_insert(TOP_K as i64);
    }
    Settings { top: if temperature > 0.0 { TOP_K } else { 0 }, ..Settings::new(params, "prompt", "max_tokens") }
}

pub(super) fn compression_ratio(bytes: &[u8]) -> f32 {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    let compressed = encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("a vector takes any bytes");
    bytes.len() as f32 / compressed.len() as f32
}

impl Window<'_> {
    pub(super) async fn detect_language(&mut self) -> Result<Language, Error> {
        let languages = &self.transcriber.languages;
        let best = self.likeliest(&[self.transcriber.start], languages.iter().flat_map(|it| it.token)).await?;
        languages.iter().find(|language| language.token == Some(best.token)).cloned().ok_or(Error::Incomplete)
    }

    /// The model's chance that nobody speaks. It says so in place of the language.
    pub(super) async fn no_speech_prob(&mut self, prompt: &[Token]) -> Result<f32, Error> {
        let start = prompt.iter().rposition(|&token| token == self.transcriber.start).unwrap_or(0);
        Ok(self.likeliest(&prompt[..=start], [self.transcriber.no_speech()].into_iter()).await?.logprob.exp())
    }

    /// Decodes at rising temperatures until the `rules` are met, and returns `None` for silence. Without any rule, no
    /// token is taken back, so each goes to `text` at once.
    pub(super) async fn transcribe(
        &mut self,
        prompt: &[Token],
        has_timestamps: bool,
        rules: LongFormRules,
        text: &mut Text,
    ) -> Result<Option<Attempt>, Error> {
        let LongFormRules { compression_ratio_threshold, logprob_threshold, no_speech_threshold, .. } = rules;
        let mut text =
            compression_ratio_threshold.or(logprob_threshold).or(no_speech_threshold).is_none().then_some(text);
        let asked = self.params.temperature.unwrap_or(0.0);
        let (mut failed, mut has_speech) = (Vec::new(), false);
        for temperature in [asked].into_iter().chain(FALLBACK_TEMPERATURES.into_iter().filter(|_| asked == 0.0)) {
            let mut attempt = self.decode(prompt, has_timestamps, temperature, text.take()).await?;
            let is_below = |threshold: Option<f32>| threshold.is_some_and(|least| attempt.avg_logprob < least);
            let is_unlikely = is_below(logprob_threshold);
            let may_be_silence = is_below(logprob_threshold.or(LongFormRules::USUAL.logprob_threshold));
            // Transformers forgets the earlier attempts, so one unlucky sample drops a window that was clearly heard.
            has_speech |= attempt.has_ended && !may_be_silence;
            if let Some(most) = no_speech_threshold
                && may_be_silence
                && !has_speech
                && *attempt.no_speech_prob.insert(self.no_speech_prob(prompt).await?) > most
            {
                return Ok(None);
            }
            let repeats = compression_ratio_threshold.is_some_and(|most| self.repetition(&attempt.tokens) > most);
            if !is_unlikely && !repeats {
                return Ok(Some(attempt));
            }
            failed.push(attempt);
        }
        // Transformers would keep the last and wildest, and so garble speech that really does repeat itself. An output
        // that is caught in a loop is likely too, but never ends.
        Ok(failed
            .into_iter()
            .max_by(|a, b| a.has_ended.cmp(&b.has_ended).then(a.avg_logprob.total_cmp(&b.avg_logprob))))
    }

    /// The encoder's position at which each of the `output` tokens ends.
    pub(super) async fn align(
        &mut self,
        prompt: &[Token],
        output: &[Token],
        positions: usize,
    ) -> Result<Vec<u32>, Error> {
        // The last token was never an input, so it has no attention weights of its own.
        let [inputs @ .., _] = output else { return Ok(Vec::new()) };
        if inputs.is_empty() {
            return Ok(vec![0]);
        }
        let filter_width = self.transcriber.model.median_filter_width;
        let alignment = Some(Alignment { skipped: prompt.len(), positions, filter_width });
        let request = self.probe(&[prompt, inputs].concat(), SamplingMetadata { alignment, ..Default::default() })?;
        let mut handle =
            self.service.engine.submit(Request { score_prompt: true, search: Search::Choices(1), ..request }, None);
        loop {
            match handle.next().await? {
                Event::Aligned(ends) => return Ok([&ends[..], &ends[ends.len() - 1..]].concat()),
                Event::Failed(failure) => return Err(failure.into()),
                _ => {}
            }
        }
    }

    /// Transformers compresses the tokens' ids, each in as few bytes as the vocabulary allows.
    fn repetition(&self, tokens: &[Token]) -> f32 {
        let width = self.transcriber.model.vocabulary.ilog2() as usize / 8 + 1;
        compression_ratio(&Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes().into_iter().take(width))))
    }

    async fn decode(
        &mut self,
        prompt: &[Token],
        has_timestamps: bool,
        temperature: f32,
        mut text: Option<&mut Text>,
    ) -> Result<Attempt, Error> {
        let mut params = self.params.clone();
        // A fallback that nobody asked for must not make the reply random. Each attempt has numbers of its own.
        let seed = params.seed.map(u64::from).or((params.temperature.unwrap_or(0.0) == 0.0).then_some(0));
        let own = u64::from_le_bytes(std::array::from_fn(|at| self.audio.hash[at])) ^ u64::from(temperature.to_bits());
        params.seed = seed.map(|seed| Seed::Unsigned(seed ^ own));
        let (validator, rules) = (&self.service.validator, self.transcriber.timestamps);
        let mut request =
            validator.speech_request(self.audio.clone(), prompt.to_vec(), &settings(params, temperature))?;
        Arc::make_mut(&mut request.sampling).timestamps = has_timestamps.then_some(rules);

        let (mut handle, mut tokens, mut written, mut sum) =
            (self.service.engine.submit(request, None), Vec::new(), 0, 0.0);
        loop {
            let (sampled, finish) = match handle.next().await? {
                Event::Token { sampled, finish, .. } => (sampled, finish),
                other => {
                    self.note(other)?;
                    continue;
                }
            };
            let token = sampled.chosen.token;
            tokens.push(token);
            sum += untempered(&sampled, temperature);
            self.metrics.add_token(0, None);
            self.usage.count_output();
            // What follows a timestamp may yet be left to the next window.
            text = text.filter(|_| token < rules.first);
            if let Some(text) = &mut text {
                text.push(&[token]).await?;
                written += 1;
            }
            if finish.is_some() {
                let (has_ended, avg_logprob) =
                    (validator.defaults.end_tokens.contains(&token), sum / tokens.len() as f32);
                return Ok(Attempt { tokens, has_ended, temperature, avg_logprob, written, no_speech_prob: None });
            }
        }
    }

    /// The likeliest of some `tokens` after `prompt`, with its logprob among all.
    async fn likeliest(
        &mut self,
        prompt: &[Token],
        tokens: impl Iterator<Item = Token>,
    ) -> Result<TokenLogprob, Error> {
        let mut mask = vec![0; self.transcriber.model.vocabulary.div_ceil(32)];
        tokens.for_each(|token| mask[token as usize / 32] |= 1 << (token % 32));
        let request = self.probe(prompt, SamplingMetadata { allowed: Some(mask.into()), ..Default::default() })?;
        let mut handle = self.service.engine.submit(request, None);
        loop {
            match handle.next().await? {
                Event::Token { sampled, .. } => return Ok(sampled.chosen),
                other => self.note(other)?,
            }
        }
    }

    /// A request for one token. It is a search with one beam, whose logprobs are those from before any mask.
    fn probe(&self, prompt: &[Token], sampling: SamplingMetadata) -> Result<Request, Error> {
        let (cache_salt, max_tokens) = (self.params.cache_salt.clone(), Some(1));
        let params = SamplingParams { cache_salt, max_tokens, num_beams: Some(1), ..Default::default() };
        let request =
            self.service.validator.speech_request(self.audio.clone(), prompt.to_vec(), &settings(params, 0.0))?;
        let search = Search::Beams(Beams { width: 1, length_penalty: 1.0, early_stopping: EarlyStopping::AtOnce });
        Ok(Request { sampling: Arc::new(sampling), search, ..request })
    }

    fn note(&mut self, event: Event) -> Result<(), Error> {
        match event {
            Event::Started { cached_tokens } if !self.metrics.has_started() => {
                self.metrics.start(cached_tokens.min(self.audio.positions()));
            }
            Event::Failed(failure) => return Err(failure.into()),
            _ => {}
        }
        Ok(())
    }
}

/// The logprob that a token would have at a temperature of 1, among those that it was sampled from.
fn untempered(Sampled { chosen, top }: &Sampled, temperature: f32) -> f32 {
    if temperature == 0.0 {
        return chosen.logprob;
    }
    let others = top.iter().filter(|other| other.token != chosen.token);
    -others.map(|other| ((other.logprob - chosen.logprob) * temperature).exp()).sum::<f32>().ln_1p()
}
