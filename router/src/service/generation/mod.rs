//! One input's answer as it is generated. The engine's events go to an output processor for each choice.

mod memory;

use std::time::Instant;

use penstock_protocol::{Sampled, Token, TokenLogprob};
use penstock_scheduler::{Event, GrammarMatcher};

use self::memory::Gathered;
pub(super) use self::memory::ReplyMemory;
use crate::budget::Held;
use crate::engine::{Engine, RequestHandle};
use crate::error::Error;
use crate::finish_reason::FinishReason;
use crate::keys::{Slots, TokenCounter};
use crate::service::output::{Delta, Output, OutputProcessor};
use crate::service::validation::Validated;
use crate::telemetry::RequestMetrics;

pub struct Generation {
    /// The tokens of the prompt, or of the source.
    pub input: Vec<Token>,
    pub input_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    /// The number of output tokens that are reasoning or its tags.
    pub reasoning_tokens: usize,
    pub seed: Option<u64>,
    /// The decoder's prompt, if it was to be scored, by the first delta. Its first token has no logprob: NaN.
    pub scored_prompt: Vec<Delta>,
    /// The scores that `scored_prompt` was made of, from its second token on, and with all their likeliest tokens.
    pub(crate) prompt_scores: Vec<Sampled>,
    pub queued: Instant,
    pub started: Instant,
    /// Turns the tokens of `scored_prompt` into text.
    prompt_processor: OutputProcessor,
    first_token: Token,
    /// How many of the likeliest tokens a delta has.
    top: usize,
    /// Each choice has one delta, which only ends it.
    is_prefill_only: bool,
    /// One for each choice, until it has ended.
    processors: Vec<Option<OutputProcessor>>,
    /// The request's handle in the engine and its slot among the concurrent requests, until it has ended.
    running: Option<Running>,
    usage: TokenCounter,
    memory: ReplyMemory,
    /// The next delta while its reader steps aside, so that `next` loses nothing if it is dropped meanwhile.
    ready: Option<Delta>,
    /// For each choice, whether a delta of it has been returned.
    has_begun: Vec<bool>,
    /// Whether `prompt_scores` have come, and `scored_prompt` is still to be made of them.
    has_new_scores: bool,
}

struct Running {
    handle: RequestHandle,
    /// Fields are dropped in order, so the slots are free by the time that the metrics show the request as ended.
    _slots: Slots,
    _pixels: Option<Held>,
    metrics: RequestMetrics,
}

impl Generation {
    pub(crate) fn start(
        engine: &Engine,
        Validated { request, pixels, processor, is_prefill_only, .. }: Validated,
        matcher: Option<Box<dyn GrammarMatcher>>,
        slots: Slots,
        memory: ReplyMemory,
    ) -> Self {
        let input = if request.source.is_empty() { request.prompt.clone() } else { request.source.clone() };
        let (input_tokens, choices) = (input.len(), request.search.choices() as usize);
        let metrics = RequestMetrics::open(&engine.model, input_tokens, choices, Some(request.max_new_tokens));
        Self {
            input,
            input_tokens,
            cached_tokens: 0,
            output_tokens: 0,
            reasoning_tokens: 0,
            seed: request.sampling.random.map(|random| random.seed),
            scored_prompt: Vec::new(),
            prompt_scores: Vec::new(),
            top: request.sampling.top,
            queued: Instant::now(),
            started: Instant::now(),
            prompt_processor: OutputProcessor::plain(processor.tokenizer.clone()),
            first_token: request.prompt[0],
            is_prefill_only,
            processors: vec![Some(processor); choices],
            memory,
            ready: None,
            has_begun: vec![false; choices],
            has_new_scores: false,
            usage: engine.count_input(input_tokens),
            running: Some(Running { handle: engine.submit(request, matcher), metrics, _slots: slots, _pixels: pixels }),
        }
    }

    /// Returns the next delta of any choice, until all have ended or one error has been returned.
    pub async fn next(&mut self) -> Result<Option<Delta>, Error> {
        self.advance().await.inspect_err(|error| self.end(Err(error)))
    }

    async fn advance(&mut self) -> Result<Option<Delta>, Error> {
        while self.ready.is_none()
            && let Some(running) = &mut self.running
        {
            let event = running.handle.next().await?;
            self.ready = self.absorb(event)?;
        }
        let Some(choice) = self.ready.as_ref().map(|delta| delta.choice as usize) else { return Ok(None) };
        if !self.has_begun[choice] {
            self.memory.before_opening().await;
        }
        if self.running.is_none() {
            self.memory.before_closing().await;
        }
        self.has_begun[choice] = true;
        let delta = self.ready.take();
        if std::mem::take(&mut self.has_new_scores) {
            self.scored_prompt = self.write_prompt()?;
        }
        Ok(delta)
    }

    /// Counts the output's text and logprobs against the router's budget, for a reader that keeps them to the end.
    pub(crate) fn count_text(&mut self) {
        self.memory.gathered = Gathered::Text;
    }

    /// Reserves the memory for a reply that begins so many choices with this `text`.
    pub(crate) fn repeat(&mut self, text: &str, choices: usize) -> Result<(), Error> {
        // Each is there once as a string, and once as JSON.
        self.memory.add_to_opening(2 * text.len() * choices)
    }

    /// The text of a token by itself.
    pub(crate) fn text_of(&self, token: Token) -> String {
        self.prompt_processor.tokenizer.text_of(token).unwrap_or_default()
    }

    fn write_prompt(&mut self) -> Result<Vec<Delta>, Error> {
        let first = Sampled { chosen: TokenLogprob { token: self.first_token, logprob: f32::NAN }, top: Vec::new() };
        let cut = |it: &Sampled| Sampled { chosen: it.chosen, top: it.top[..it.top.len().min(self.top)].into() };
        let all = [first].into_iter().chain(self.prompt_scores.iter().map(cut));
        all.map(|it| self.prompt_processor.write(0, it, None)).collect()
    }

    fn end(&mut self, result: Result<(), &Error>) {
        self.running.take().into_iter().for_each(|running| running.metrics.close(result));
    }

    /// Waits for the whole output of every choice, in order.
    pub async fn outputs(&mut self) -> Result<Vec<Output>, Error> {
        self.memory.gathered = Gathered::Deltas;
        let mut outputs: Vec<Output> = self.processors.iter().map(|_| Output::default()).collect();
        while let Some(delta) = self.next().await? {
            outputs[delta.choice as usize].0.push(delta);
        }
        Ok(outputs)
    }

    /// Waits for the whole output of a generation that has one choice.
    pub async fn output(&mut self) -> Result<Output, Error> {
        self.outputs().await?.pop().ok_or(Error::Incomplete)
    }

    fn absorb(&mut self, event: Event) -> Result<Option<Delta>, Error> {
        match event {
            Event::Started { cached_tokens } => {
                (self.cached_tokens, self.started) = (cached_tokens.min(self.input_tokens), Instant::now());
                self.running.iter_mut().for_each(|running| running.metrics.start(self.cached_tokens));
                self.usage.count_cached(self.cached_tokens);
            }
            Event::PromptLogprobs(scores) => (self.prompt_scores, self.has_new_scores) = (scores, true),
            Event::Token { choice, sampled, finish } => {
                // The engine may be some tokens past a stop string before it hears of it.
                let Some(mut processor) = self.processors[choice as usize].take() else { return Ok(None) };
                let was_thinking = processor.is_thinking();
                let mut delta = processor.write(choice, sampled, finish)?;
                if self.is_prefill_only {
                    let finish_reason = Some(FinishReason::Length);
                    delta = Delta { text: String::new(), parts: Vec::new(), finish_reason, stop: None, ..delta };
                } else {
                    self.output_tokens += 1;
                    self.usage.count_output();
                    self.running.iter_mut().for_each(|running| running.metrics.add_token(choice, delta.finish_reason));
                    self.reasoning_tokens += usize::from(was_thinking || processor.is_thinking());
                }
                self.memory.add(&delta)?;
                match (delta.finish_reason, &self.running) {
                    (None, _) => self.processors[choice as usize] = Some(processor),
                    (Some(FinishReason::StopString | FinishReason::ToolCalls), Some(running)) => {
                        running.handle.stop_choice(choice)
                    }
                    (Some(_), _) => {}
                }
                if delta.finish_reason.is_some() && self.processors.iter().all(Option::is_none) {
                    self.end(Ok(()));
                }
                return Ok(Some(delta));
            }
            Event::Pooled(_) | Event::Aligned(_) => unreachable!("a generation asks for no vectors or alignment"),
            Event::Failed(failure) => return Err(failure.into()),
        }
        Ok(None)
    }
}
