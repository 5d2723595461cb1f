//! One input's answer as it comes: the engine's tokens, turned into text and cut at stop strings.

use std::sync::Arc;
use std::time::Instant;

use penstock_protocol::{Sampled, Scored, Token};
use penstock_scheduler::{Event, Finish, Guide};
use tokio::sync::OwnedSemaphorePermit;

use crate::chat::{Part, Reader};
use crate::engine::Ticket;
use crate::error::Error;
use crate::telemetry::Account;
use crate::text::{Detokenizer, Stops};
use crate::validation::{Context, Validated};
use crate::{Engine, Tokenizer};

/// A token with its text.
#[derive(Clone, Debug)]
pub(crate) struct Word {
    pub(crate) id: Token,
    pub(crate) text: String,
    pub(crate) logprob: f32,
    /// A special or end token, whose text is not part of the output's.
    pub(crate) special: bool,
}

impl Word {
    /// What it adds to the text, which may be a part of a character.
    pub(crate) fn bytes(&self, tokenizer: &Tokenizer) -> Vec<u8> {
        let text = self.text.as_bytes();
        match tokenizer.bytes_of(self.id) {
            _ if self.special => Vec::new(),
            // SentencePiece drops the space of a text's first word.
            Ok(bytes) if bytes.strip_prefix(b" ") != Some(text) => bytes,
            _ => text.to_vec(),
        }
    }
}

/// One token of one choice.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) choice: u32,
    pub(crate) word: Word,
    /// The likeliest tokens for its place, best first.
    pub(crate) top: Vec<Word>,
    /// What the output's text gains. It lags behind the words while a stop string may be under way.
    pub(crate) text: String,
    /// What a chat's reply gains: `text`, told apart.
    pub(crate) parts: Vec<Part>,
    pub(crate) ending: Option<Ending>,
    /// The stop string, with `Ending::StopString`.
    pub(crate) stop: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Length,
    EndToken,
    StopString,
    /// A chat's reply has called tools, and is complete.
    Calls,
}

/// A whole choice.
#[derive(Default)]
pub(crate) struct Output(pub(crate) Vec<Piece>);

impl Output {
    pub(crate) fn text(&self) -> String {
        self.0.iter().map(|piece| piece.text.as_str()).collect()
    }

    /// Each is whole, so a call has one `Arguments`.
    pub(crate) fn parts(&self) -> Vec<Part> {
        let mut parts = Vec::new();
        self.0.iter().flat_map(|piece| &piece.parts).for_each(|part| part.clone().join(&mut parts));
        parts
    }

    pub(crate) fn ending(&self) -> Option<Ending> {
        self.0.last()?.ending
    }

    /// Puts the output with the highest mean logprob first.
    pub(crate) fn rank(outputs: &mut [Output]) {
        outputs.sort_by(|a, b| b.mean_logprob().total_cmp(&a.mean_logprob()));
    }

    pub(crate) fn mean_logprob(&self) -> f32 {
        self.0.iter().map(|piece| piece.word.logprob).sum::<f32>() / self.0.len() as f32
    }
}

pub(crate) struct Generation {
    /// The tokens of the prompt, or of the source.
    pub(crate) input_tokens: usize,
    pub(crate) cached_tokens: usize,
    pub(crate) output_tokens: usize,
    /// Those of the output that are thinking, or its tags.
    pub(crate) reasoning_tokens: usize,
    pub(crate) seed: Option<u64>,
    /// The decoder's prompt, if it was to be scored, by the first piece. Its first token has no logprob: NaN.
    pub(crate) scored_prompt: Vec<Piece>,
    pub(crate) queued: Instant,
    pub(crate) started: Instant,
    tokenizer: Arc<Tokenizer>,
    first_token: Token,
    end_tokens: Vec<Token>,
    /// Each choice has one piece, which only ends it.
    is_mute: bool,
    /// One for each choice, until it has ended.
    writers: Vec<Option<Writer>>,
    /// The request's place in the engine and among the concurrent requests, until it has ended.
    running: Option<Running>,
}

struct Running {
    ticket: Ticket,
    account: Account,
    _slots: OwnedSemaphorePermit,
}

#[derive(Clone)]
struct Writer {
    detokenizer: Detokenizer,
    stops: Stops,
    reader: Option<Reader>,
}

impl Generation {
    pub(crate) fn start(
        engine: &Engine,
        tokenizer: Arc<Tokenizer>,
        Validated { request, stops, context, reader, is_mute, .. }: Validated,
        guide: Option<Box<dyn Guide>>,
        keep_stop: bool,
        slots: OwnedSemaphorePermit,
    ) -> Result<Self, Error> {
        let detokenizer = match context {
            Context::Nothing => Detokenizer::default(),
            Context::Text | Context::Tokens => {
                Detokenizer::after(&tokenizer, &request.prompt, context == Context::Text)?
            }
        };
        let writer = Writer { detokenizer, stops: Stops::new(stops, keep_stop), reader };
        let input_tokens = if request.source.is_empty() { request.prompt.len() } else { request.source.len() };
        let account = Account::open(input_tokens, Some(request.max_new_tokens));
        Ok(Self {
            input_tokens,
            cached_tokens: 0,
            output_tokens: 0,
            reasoning_tokens: 0,
            seed: request.decoding.sampling.map(|sampling| sampling.seed),
            scored_prompt: Vec::new(),
            queued: Instant::now(),
            started: Instant::now(),
            tokenizer,
            first_token: request.prompt[0],
            end_tokens: request.end_tokens.clone(),
            is_mute,
            writers: vec![Some(writer); request.search.choices() as usize],
            running: Some(Running { ticket: engine.submit(request, guide), account, _slots: slots }),
        })
    }

    /// The next piece of any choice, until all have ended or one error has been returned.
    pub(crate) async fn next(&mut self) -> Result<Option<Piece>, Error> {
        while let Some(running) = &mut self.running {
            match running.ticket.next().await.and_then(|event| self.absorb(event)) {
                Ok(None) => {}
                Ok(piece) => return Ok(piece),
                Err(error) => {
                    self.end(Err(&error));
                    return Err(error);
                }
            }
        }
        Ok(None)
    }

    fn end(&mut self, result: Result<(), &Error>) {
        self.running.take().into_iter().for_each(|running| running.account.close(result));
    }

    /// Every choice, in order.
    pub(crate) async fn outputs(&mut self) -> Result<Vec<Output>, Error> {
        let mut outputs: Vec<Output> = self.writers.iter().map(|_| Output::default()).collect();
        while let Some(piece) = self.next().await? {
            outputs[piece.choice as usize].0.push(piece);
        }
        Ok(outputs)
    }

    fn absorb(&mut self, event: Event) -> Result<Option<Piece>, Error> {
        match event {
            Event::Started { cached_tokens } => {
                (self.cached_tokens, self.started) = (cached_tokens.min(self.input_tokens), Instant::now());
                self.running.iter_mut().for_each(|running| running.account.start(self.cached_tokens));
            }
            Event::PromptScores(scores) => {
                let first = Sampled { chosen: Scored { token: self.first_token, logprob: f32::NAN }, top: Vec::new() };
                let mut writer =
                    Writer { detokenizer: Detokenizer::default(), stops: Stops::new(Vec::new(), true), reader: None };
                let pieces = [first].into_iter().chain(scores).map(|sampled| self.write(&mut writer, 0, sampled, None));
                self.scored_prompt = pieces.collect::<Result<_, _>>()?;
            }
            Event::Token { choice, sampled, finish } => {
                // The engine may be some tokens past a stop string before it hears of it.
                let Some(mut writer) = self.writers[choice as usize].take() else { return Ok(None) };
                let is_thinking = |writer: &Writer| writer.reader.as_ref().is_some_and(Reader::is_thinking);
                let was_thinking = is_thinking(&writer);
                let mut piece = self.write(&mut writer, choice, sampled, finish)?;
                if self.is_mute {
                    let ending = Some(Ending::Length);
                    piece = Piece { text: String::new(), parts: Vec::new(), ending, stop: None, ..piece };
                } else {
                    self.output_tokens += 1;
                    self.running.iter_mut().for_each(|running| running.account.add_token());
                    self.reasoning_tokens += usize::from(was_thinking || is_thinking(&writer));
                }
                match (piece.ending, &self.running) {
                    (None, _) => self.writers[choice as usize] = Some(writer),
                    (Some(Ending::StopString | Ending::Calls), Some(running)) => running.ticket.stop_choice(choice),
                    (Some(_), _) => {}
                }
                if self.writers.iter().all(Option::is_none) {
                    self.end(Ok(()));
                }
                return Ok(Some(piece));
            }
            Event::Failed(cause) => return Err(Error::of_failure(cause)),
        }
        Ok(None)
    }

    fn write(
        &self,
        writer: &mut Writer,
        choice: u32,
        sampled: Sampled,
        finish: Option<Finish>,
    ) -> Result<Piece, Error> {
        let (tokenizer, Scored { token, logprob }) = (&*self.tokenizer, sampled.chosen);
        let is_special = |token: Token| tokenizer.is_special(token) || self.end_tokens.contains(&token);
        let word = |Scored { token, logprob }: Scored| -> Result<Word, Error> {
            Ok(Word { id: token, text: tokenizer.text_of(token)?, logprob, special: is_special(token) })
        };
        let special = is_special(token).then(|| word(sampled.chosen)).transpose()?;
        let named_as_stop = special.as_ref().map(|word| &word.text).filter(|text| writer.stops.includes(text)).cloned();
        let is_marker = |word: &Word| writer.reader.as_ref().is_some_and(|reader| reader.reads(&word.text));
        let mut gained = match &special {
            Some(word) if is_marker(word) => word.text.clone(),
            Some(_) => String::new(),
            None => writer.detokenizer.push(tokenizer, token)?,
        };
        if finish.is_some() || named_as_stop.is_some() {
            gained += &writer.detokenizer.flush(tokenizer)?;
        }
        let (mut text, stopped) = writer.stops.push(&gained);
        let ending = match finish {
            _ if stopped.is_some() => Some(Ending::StopString),
            Some(Finish::Length) => Some(Ending::Length),
            Some(Finish::EndToken) => Some(Ending::EndToken),
            None => named_as_stop.as_ref().map(|_| Ending::StopString),
        };
        if ending.is_some() {
            text += &writer.stops.flush();
        }
        let (parts, ending) = writer.reader.as_mut().map_or((Vec::new(), ending), |reader| reader.read(&text, ending));
        let stop = stopped.or(named_as_stop).filter(|_| ending == Some(Ending::StopString));
        let word_itself = special.unwrap_or(Word { id: token, text: gained, logprob, special: false });
        let top = sampled.top.into_iter().map(word).collect::<Result<_, _>>()?;
        Ok(Piece { choice, word: word_itself, top, text, parts, ending, stop })
    }
}

impl From<tokenizers::Error> for Error {
    fn from(error: tokenizers::Error) -> Self {
        Error::Generation(format!("the tokenizer cannot decode the output: {error}"))
    }
}
