//! One input's answer as it comes: the engine's events, handed to a writer for each choice.

use std::sync::Arc;
use std::time::Instant;

use penstock_protocol::{Sampled, Token, TokenLogprob};
use penstock_scheduler::{Event, GrammarMatcher};
use penstock_tokenizer::{Detokenizer, Tokenizer};
use tokio::sync::OwnedSemaphorePermit;

use crate::engine::{Engine, EngineError, RequestHandle};
use crate::error::Error;
use crate::finish_reason::FinishReason;
use crate::service::output::{Delta, Output, Writer};
use crate::service::validation::{Context, Validated};
use crate::telemetry::RequestMetrics;

pub struct Generation {
    /// The tokens of the prompt, or of the source.
    pub input_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    /// Those of the output that are thinking, or its tags.
    pub reasoning_tokens: usize,
    pub seed: Option<u64>,
    /// The decoder's prompt, if it was to be scored, by the first delta. Its first token has no logprob: NaN.
    pub scored_prompt: Vec<Delta>,
    pub queued: Instant,
    pub started: Instant,
    tokenizer: Arc<Tokenizer>,
    first_token: Token,
    /// Each choice has one delta, which only ends it.
    is_mute: bool,
    /// One for each choice, until it has ended.
    writers: Vec<Option<Writer>>,
    /// The request's place in the engine and among the concurrent requests, until it has ended.
    running: Option<Running>,
}

struct Running {
    ticket: RequestHandle,
    metrics: RequestMetrics,
    _slots: OwnedSemaphorePermit,
}

impl Generation {
    pub(crate) fn start(
        engine: &Engine,
        tokenizer: Arc<Tokenizer>,
        Validated { request, text, context, reader, is_mute, .. }: Validated,
        guide: Option<Box<dyn GrammarMatcher>>,
        slots: OwnedSemaphorePermit,
    ) -> Result<Self, Error> {
        let detokenizer = match context {
            Context::Nothing => Detokenizer::default(),
            Context::Text | Context::Tokens => {
                Detokenizer::after(&tokenizer, &request.prompt, context == Context::Text)?
            }
        };
        let writer = Writer::new(tokenizer.clone(), detokenizer, text, reader);
        let input_tokens = if request.source.is_empty() { request.prompt.len() } else { request.source.len() };
        let metrics = RequestMetrics::open(input_tokens, Some(request.max_new_tokens));
        Ok(Self {
            input_tokens,
            cached_tokens: 0,
            output_tokens: 0,
            reasoning_tokens: 0,
            seed: request.sampling.random.map(|random| random.seed),
            scored_prompt: Vec::new(),
            queued: Instant::now(),
            started: Instant::now(),
            tokenizer,
            first_token: request.prompt[0],
            is_mute,
            writers: vec![Some(writer); request.search.choices() as usize],
            running: Some(Running { ticket: engine.submit(request, guide), metrics, _slots: slots }),
        })
    }

    /// The next delta of any choice, until all have ended or one error has been returned.
    pub async fn next(&mut self) -> Result<Option<Delta>, Error> {
        while let Some(running) = &mut self.running {
            match running.ticket.next().await.map_err(Error::from).and_then(|event| self.absorb(event)) {
                Ok(None) => {}
                Ok(delta) => return Ok(delta),
                Err(error) => {
                    self.end(Err(&error));
                    return Err(error);
                }
            }
        }
        Ok(None)
    }

    fn end(&mut self, result: Result<(), &Error>) {
        self.running.take().into_iter().for_each(|running| running.metrics.close(result));
    }

    /// Every choice, in order.
    pub async fn outputs(&mut self) -> Result<Vec<Output>, Error> {
        let mut outputs: Vec<Output> = self.writers.iter().map(|_| Output::default()).collect();
        while let Some(delta) = self.next().await? {
            outputs[delta.choice as usize].0.push(delta);
        }
        Ok(outputs)
    }

    fn absorb(&mut self, event: Event) -> Result<Option<Delta>, Error> {
        match event {
            Event::Started { cached_tokens } => {
                (self.cached_tokens, self.started) = (cached_tokens.min(self.input_tokens), Instant::now());
                self.running.iter_mut().for_each(|running| running.metrics.start(self.cached_tokens));
            }
            Event::PromptLogprobs(scores) => {
                let first =
                    Sampled { chosen: TokenLogprob { token: self.first_token, logprob: f32::NAN }, top: Vec::new() };
                let mut writer = Writer::of_prompt(self.tokenizer.clone());
                let deltas = [first].into_iter().chain(scores).map(|sampled| writer.write(0, sampled, None));
                self.scored_prompt = deltas.collect::<Result<_, _>>()?;
            }
            Event::Token { choice, sampled, finish } => {
                // The engine may be some tokens past a stop string before it hears of it.
                let Some(mut writer) = self.writers[choice as usize].take() else { return Ok(None) };
                let was_thinking = writer.is_thinking();
                let mut delta = writer.write(choice, sampled, finish)?;
                if self.is_mute {
                    let finish_reason = Some(FinishReason::Length);
                    delta = Delta { text: String::new(), parts: Vec::new(), finish_reason, stop: None, ..delta };
                } else {
                    self.output_tokens += 1;
                    self.running.iter_mut().for_each(|running| running.metrics.add_token());
                    self.reasoning_tokens += usize::from(was_thinking || writer.is_thinking());
                }
                match (delta.finish_reason, &self.running) {
                    (None, _) => self.writers[choice as usize] = Some(writer),
                    (Some(FinishReason::StopString | FinishReason::Calls), Some(running)) => {
                        running.ticket.stop_choice(choice)
                    }
                    (Some(_), _) => {}
                }
                if self.writers.iter().all(Option::is_none) {
                    self.end(Ok(()));
                }
                return Ok(Some(delta));
            }
            Event::Pooled(_) => unreachable!("only a pooling request gets vectors"),
            Event::Failed(failure) => return Err(EngineError::Failed(failure).into()),
        }
        Ok(None)
    }
}
