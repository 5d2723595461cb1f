//! Transcription, as transformers' `generate` does it for Whisper: a recording is decoded a window at a time, and each
//! window starts where the last whole segment of the one before has ended.

mod segments;
mod text;
mod transcript;
mod window;
mod words;

use std::sync::Arc;

use futures::channel::mpsc::Sender;
use penstock_audio::{AudioError, FRAMES_PER_SECOND, Recording, Survey, Windows};
use penstock_protocol::{Audio, Token};
use penstock_tokenizer::Frame;

use self::segments::{Cut, cut};
use self::text::Text;
pub use self::transcript::{Segment, SpeechOptions, Timestamps, Transcript, Word};
use self::window::{Attempt, Window, compression_ratio, settings};
use self::words::words;
use crate::budget::{Account, Held};
use crate::error::{Error, require};
use crate::finish_reason::FinishReason;
use crate::keys::Slots;
use crate::service::core::Service;
use crate::service::task::Task;
use crate::service::transcriber::{Language, LongFormRules, Transcriber, WindowRoom};
use crate::service::validation::{Validator, untokenizable};
use crate::telemetry::{RequestMetrics, counted};

/// The memory of a recording's decoder, its frames and a window's features.
const WORKING_BYTES: usize = 4 << 20;
/// The memory that a token takes in a transcript and in the reply that is made of it.
const TOKEN_BYTES: usize = 256;
/// Only the end of a prompt is read, and no token has so many bytes that this would be too few.
const PROMPT_BYTES: usize = 16 << 10;
/// As in transformers, text that was sampled at this temperature or more is no prompt for the next window.
const WILD_TEMPERATURE: f32 = 0.5;

/// A recording that has been checked from end to end, and waits to be transcribed.
pub struct Transcription {
    job: Job,
    windows: Windows,
    language: Option<Language>,
    metrics: RequestMetrics,
    held: Held,
    _slot: Slots,
}

/// What holds for every window.
struct Job {
    service: Service,
    account: Account,
    transcriber: Arc<Transcriber>,
    options: SpeechOptions,
    /// The tokens of the request's prompt.
    given: Vec<Token>,
}

impl Service {
    /// Refuses `options` that no recording could be transcribed with.
    pub fn check_speech(&self, options: &SpeechOptions) -> Result<(), Error> {
        Job::new(self, options.clone()).map(drop)
    }

    pub async fn transcribe(&self, recording: Recording, options: SpeechOptions) -> Result<Transcription, Error> {
        counted(&self.engine.model, 1, async {
            let (mut job, language) = Job::new(self, options)?;
            let (slot, held) = (self.take_slots(1).await?, job.account.hold(WORKING_BYTES)?);
            job.service.engine = self.engine_for(None).await?;
            let (windows, shape) = (job.survey(recording).await?, job.transcriber.model.window);
            let positions = windows.len.next_multiple_of(shape.frames) / Audio::STRIDE;
            let metrics =
                RequestMetrics::open(&self.engine.model, positions, 1, Some(self.validator.limits.total_tokens));
            Ok(Transcription { job, windows, language, metrics, held, _slot: slot })
        })
        .await
    }
}

impl Transcription {
    /// Sends the text to `deltas` as it becomes certain, and goes on only as fast as they are taken.
    pub async fn run(self, deltas: Option<Sender<String>>) -> Result<Transcript, Error> {
        let Self { job, windows, language, mut metrics, mut held, _slot: slot } = self;
        let text = Text::new(job.service.validator.tokenizer.clone(), job.transcriber.timestamps.end, deltas);
        let transcript = job.run(windows, language, text, &mut metrics, &mut held).await;
        // The slot is free by the time that the metrics show the request as ended.
        drop(slot);
        held.keep();
        transcript.iter().for_each(|_| metrics.finish_choice(FinishReason::EndToken));
        metrics.close(transcript.as_ref().map(drop));
        transcript
    }
}

fn unreadable(error: AudioError) -> Error {
    let flag = if matches!(error, AudioError::TooLong(_)) { " (--max-audio-seconds)" } else { "" };
    Error::invalid("file", format!("{error}{flag}"))
}

fn seconds(frames: usize) -> f64 {
    frames as f64 / FRAMES_PER_SECOND as f64
}

impl Job {
    /// Also returns the language, unless it is to be detected.
    fn new(service: &Service, mut options: SpeechOptions) -> Result<(Self, Option<Language>), Error> {
        let Task::Transcribe(transcriber) = service.task() else {
            return Err(service.task().mismatch("transcribe speech"));
        };
        if options.translates && transcriber.tasks.is_none() {
            return Err(Error::malformed(
                "this model knows only English, and does not translate; ask it to transcribe",
            ));
        }
        if options.timestamps == Timestamps::Words && transcriber.alignment_heads.is_empty() {
            let reason = "cannot have words: the model's generation config names no `alignment_heads` that it has";
            return Err(Error::invalid("timestamp_granularities", reason));
        }
        options.params.temperature =
            options.params.temperature.or((options.params.do_sample == Some(true)).then_some(1.0));
        let (language, params) = (transcriber.language(options.language.as_deref())?, &options.params);
        let temperature = params.temperature.unwrap_or(0.0);
        require("temperature", Some(temperature), 0.0..=2.0, "from 0 to 2")?;
        require("num_beams", params.num_beams.filter(|_| temperature > 0.0), 1..=1, "1 at a temperature above 0")?;

        let mut job = Self {
            service: service.clone(),
            account: service.account(),
            transcriber: transcriber.clone(),
            given: Vec::new(),
            options,
        };
        job.given = job.tokenize(job.options.prompt.as_deref().unwrap_or_default().trim())?;
        let shape = transcriber.model.window;
        let (audio, prompt) =
            (job.audio(vec![0.0; shape.mel_bins * shape.frames], None), [&job.given[..], &[0; 5]].concat());
        service.validator.speech_request(audio, prompt, &settings(job.options.params.clone(), temperature))?;
        Ok((job, language))
    }

    /// Earlier text may take half of the decoder's positions.
    fn recent<'a>(&self, tokens: &'a [Token]) -> &'a [Token] {
        &tokens[tokens.len().saturating_sub((self.service.validator.limits.total_tokens / 2).saturating_sub(1))..]
    }

    fn tokenize(&self, prompt: &str) -> Result<Vec<Token>, Error> {
        let start = (prompt.len().saturating_sub(PROMPT_BYTES)..).find(|&at| prompt.is_char_boundary(at));
        let (spaced, mut tokens) = (format!(" {}", &prompt[start.unwrap_or(0)..]), Vec::new());
        // Every special token has a `|` inside it, so in these pieces one that was typed stays text.
        for piece in spaced.split_inclusive('|').filter(|_| !prompt.is_empty()) {
            let encoded = self.service.validator.tokenizer.encode(&piece.into(), &Frame::default(), None);
            tokens.extend(encoded.map_err(|error| untokenizable("prompt", &error))?);
        }
        tokens.retain(|&token| (token as usize) < self.transcriber.model.vocabulary);
        Ok(self.recent(&tokens).to_vec())
    }

    async fn survey(&self, recording: Recording) -> Result<Windows, Error> {
        let (account, shape, most) = (&self.account, self.transcriber.model.window, self.options.most_seconds);
        let mut survey =
            account.run(WORKING_BYTES, move || Survey::new(recording, shape, most)).await?.map_err(unreadable)?;
        loop {
            let goes_on;
            (goes_on, survey) = account.run(WORKING_BYTES, move || (survey.advance(), survey)).await?;
            if !goes_on.map_err(unreadable)? {
                return account.run(WORKING_BYTES, move || survey.finish()).await?.map_err(unreadable);
            }
        }
    }

    fn audio(&self, features: Vec<f32>, follows: Option<[u8; 32]>) -> Arc<Audio> {
        let aligns = self.options.timestamps == Timestamps::Words;
        let mut hasher = blake3::Hasher::new();
        hasher.update(&[aligns.into()]).update(bytemuck::cast_slice(&features));
        let alignment_heads = if aligns { self.transcriber.alignment_heads.clone() } else { Vec::new() };
        let (hash, mel_bins) = (hasher.finalize().into(), self.transcriber.model.window.mel_bins);
        Arc::new(Audio { hash, mel_bins, features, alignment_heads, follows })
    }

    fn room(&self) -> Arc<WindowRoom> {
        let Validator { batch, limits, .. } = &*self.service.validator;
        let source = batch.layout.source_blocks(self.transcriber.model.window.frames / Audio::STRIDE);
        let each = source + batch.layout.peak_blocks(limits.total_tokens, batch.prefill_tokens);
        let new = || Arc::new(WindowRoom::new(batch.blocks / each));
        self.transcriber.rooms.lock().entry(self.service.engine.call.owner().key).or_insert_with(new).clone()
    }

    /// What the decoder starts from, after some `earlier` text.
    fn prompt(&self, earlier: &[Token], language: &Language, has_timestamps: bool) -> Vec<Token> {
        let Transcriber { start, previous, tasks, .. } = *self.transcriber;
        let earlier = (!earlier.is_empty()).then_some(previous).into_iter().chain(earlier.iter().copied());
        let task = tasks.map(|tasks| tasks[usize::from(self.options.translates)]);
        let own = [Some(start), language.token, task, (!has_timestamps).then(|| self.transcriber.no_timestamps())];
        earlier.chain(own.into_iter().flatten()).collect()
    }

    async fn run(
        &self,
        mut windows: Windows,
        mut language: Option<Language>,
        mut text: Text,
        metrics: &mut RequestMetrics,
        held: &mut Held,
    ) -> Result<Transcript, Error> {
        let Self { service, transcriber, options, .. } = self;
        let (len, duration, size) = (windows.len, windows.seconds, transcriber.model.window.frames);
        let (wants_times, is_long) = (options.timestamps != Timestamps::None, len > size);
        let has_timestamps = wants_times || is_long || transcriber.always_has_timestamps;
        let rules =
            options.rules.or(transcriber.rules).or(if is_long { LongFormRules::USUAL } else { Default::default() });
        let (mut segments, mut all_words, mut input_tokens) = (Vec::new(), Vec::new(), 0);
        let room = self.room();
        let (mut seek, mut last_hash, mut history, mut continues) = (0, room.take_oldest(), self.given.clone(), true);
        while seek < len {
            let features;
            (features, windows) = self.account.run(WORKING_BYTES, move || (windows.at(seek), windows)).await?;
            let audio = self.audio(features.map_err(unreadable)?, last_hash.filter(|_| is_long || seek == 0));
            (last_hash, input_tokens) = (Some(audio.hash), input_tokens + audio.positions());
            let frames = (len - seek).min(size);
            let heard = ((duration * FRAMES_PER_SECOND as f64).ceil() as usize).saturating_sub(seek).min(frames);

            // A recording cannot be refused halfway, so it slows to its key's rate.
            if seek > 0 {
                service.engine.call.wait_for_tokens().await;
            }
            let usage = service.engine.count_input(audio.positions());
            let turn = room.turn().await?;
            let mut window = Window { service, transcriber, audio, params: &options.params, metrics, usage };
            let language = match &language {
                Some(language) => language,
                None => language.insert(window.detect_language().await?),
            };
            let earlier =
                if continues && rules.condition_on_prev_tokens == Some(true) { &history } else { &self.given };
            let prompt = self.prompt(earlier, language, has_timestamps);
            let Some(mut attempt) = window.transcribe(&prompt, has_timestamps, rules, &mut text).await? else {
                seek += frames;
                continue;
            };
            if wants_times && attempt.no_speech_prob.is_none() {
                attempt.no_speech_prob = Some(window.no_speech_prob(&prompt).await?);
            }
            let ends = match options.timestamps {
                Timestamps::Words => window.align(&prompt, &attempt.tokens, (heard / Audio::STRIDE).max(1)).await?,
                _ => Vec::new(),
            };
            drop(turn);

            let output = &attempt.tokens[..attempt.tokens.len() - usize::from(attempt.has_ended)];
            let cut = cut(output, transcriber.timestamps.first, frames, heard);
            let kept = &output[..cut.segments.last().map_or(0, |(tokens, _)| tokens.end)];
            held.grow(TOKEN_BYTES * kept.len())?;
            if wants_times {
                self.add_segments(&attempt, &cut, seek, &mut segments)?;
            }
            all_words.extend(self.words(kept, &ends, seek, options.translates || language.has_spaces())?);
            history = self.recent(&[&history, kept].concat()).to_vec();
            (seek, continues) = (seek + cut.advance, attempt.temperature < WILD_TEMPERATURE);
            text.push(&kept[attempt.written.min(kept.len())..]).await?;
        }
        last_hash.into_iter().for_each(|hash| room.finish(hash));
        Ok(Transcript {
            text: text.finish().await?,
            language: language.ok_or(Error::Incomplete)?,
            duration,
            segments,
            words: all_words,
            input_tokens,
            output_tokens: metrics.output_tokens(),
        })
    }

    fn text_of(&self, tokens: &[Token]) -> Result<String, Error> {
        let (tokenizer, end) = (&self.service.validator.tokenizer, self.transcriber.timestamps.end);
        let text = tokenizer.decode(&Vec::from_iter(tokens.iter().copied().filter(|&token| token < end)))?;
        Ok(tokenizer.clean_up(None).push(text, true))
    }

    /// Adds those of a window's segments that have any text.
    fn add_segments(
        &self,
        attempt: &Attempt,
        cut: &Cut,
        seek: usize,
        segments: &mut Vec<Segment>,
    ) -> Result<(), Error> {
        let compression_ratio = compression_ratio(self.text_of(&attempt.tokens)?.trim().as_bytes());
        for (tokens, frames) in &cut.segments {
            let tokens = attempt.tokens[tokens.clone()].to_vec();
            let segment = Segment {
                id: segments.len(),
                seek,
                start: seconds(seek + frames.start),
                end: seconds(seek + frames.end),
                text: self.text_of(&tokens)?,
                tokens,
                temperature: attempt.temperature,
                avg_logprob: attempt.avg_logprob,
                compression_ratio,
                no_speech_prob: attempt.no_speech_prob.unwrap_or(0.0),
            };
            segments.extend((!segment.text.trim().is_empty()).then_some(segment));
        }
        Ok(())
    }

    /// `ends` has the position at which each token ends, if words are wanted.
    fn words(&self, tokens: &[Token], ends: &[u32], seek: usize, has_spaces: bool) -> Result<Vec<Word>, Error> {
        let time = |&position: &u32| seconds(seek + position as usize * Audio::STRIDE);
        let spans = [0].iter().chain(ends).map(time).zip(ends.iter().map(time));
        let spoken = tokens.iter().zip(spans).filter(|&(&token, _)| token < self.transcriber.timestamps.end);
        let tokenizer = &self.service.validator.tokenizer;
        let timed = spoken.map(|(&token, (start, end))| Ok((tokenizer.bytes_of(token)?, start, end)));
        Ok(words(timed.collect::<Result<Vec<_>, Error>>()?.into_iter(), has_spaces))
    }
}
