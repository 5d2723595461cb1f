//! One choice's tokens, turned into text and cut at stop strings.

use std::sync::Arc;

use penstock_protocol::{Sampled, Token, TokenLogprob};
use penstock_scheduler::Finish;

use crate::Tokenizer;
use crate::chat::{Part, Reader};
use crate::error::Error;
use crate::text::{CleanUp, Detokenizer, Stops};
use crate::validation::TextOptions;

/// A token with its text.
#[derive(Clone, Debug)]
pub(crate) struct Word {
    pub(crate) id: Token,
    pub(crate) text: String,
    pub(crate) logprob: f32,
    /// A special or end token, whose text is not part of the output's.
    pub(crate) special: bool,
}

/// One token of one choice.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) choice: u32,
    pub(crate) word: Word,
    /// The likeliest tokens for its place, best first.
    pub(crate) top: Vec<Word>,
    /// Whether no text comes before it, not even a prompt's.
    pub(crate) is_at_start: bool,
    /// What the output's text gains. It lags behind the words while a stop string may be under way.
    pub(crate) text: String,
    /// Whether some of the text so far is left for a later piece.
    pub(crate) holds_text: bool,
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

/// Makes a piece of each token of one choice.
#[derive(Clone)]
pub(crate) struct Writer {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    clean_up: CleanUp,
    stops: Stops,
    reader: Option<Reader>,
    unwritten: Arc<[Token]>,
    skip_special_tokens: bool,
    /// The tokens still to come before a stop string counts.
    min_tokens: usize,
}

impl Writer {
    pub(crate) fn new(
        tokenizer: Arc<Tokenizer>,
        detokenizer: Detokenizer,
        options: TextOptions,
        reader: Option<Reader>,
    ) -> Self {
        let TextOptions { stops, keep_stop, min_tokens, unwritten, skip_special_tokens, clean_up } = options;
        let (stops, unwritten) = (Stops::new(stops, keep_stop), unwritten.into());
        Self { tokenizer, detokenizer, clean_up, stops, reader, unwritten, skip_special_tokens, min_tokens }
    }

    /// For a prompt's tokens, which are given back as they are.
    pub(crate) fn of_prompt(tokenizer: Arc<Tokenizer>) -> Self {
        let options = TextOptions { skip_special_tokens: true, ..TextOptions::default() };
        Self::new(tokenizer, Detokenizer::default(), options, None)
    }

    pub(crate) fn is_thinking(&self) -> bool {
        self.reader.as_ref().is_some_and(Reader::is_thinking)
    }

    fn word(&self, TokenLogprob { token, logprob }: TokenLogprob) -> Result<Word, Error> {
        Ok(Word { id: token, text: self.tokenizer.text_of(token)?, logprob, special: self.is_left_out(token) })
    }

    fn is_left_out(&self, token: Token) -> bool {
        self.skip_special_tokens && self.tokenizer.is_special(token) || self.unwritten.contains(&token)
    }

    pub(crate) fn write(&mut self, choice: u32, sampled: Sampled, finish: Option<Finish>) -> Result<Piece, Error> {
        let (TokenLogprob { token, logprob }, is_at_start) = (sampled.chosen, self.detokenizer.is_at_start());
        let may_stop = self.min_tokens == 0;
        self.min_tokens = self.min_tokens.saturating_sub(1);
        let special = self.is_left_out(token).then(|| self.word(sampled.chosen)).transpose()?;
        let named_as_stop =
            special.as_ref().map(|word| &word.text).filter(|text| may_stop && self.stops.includes(text)).cloned();
        let is_marker = |word: &Word| self.reader.as_ref().is_some_and(|reader| reader.reads(&word.text));
        let mut gained = match &special {
            Some(word) if is_marker(word) => word.text.clone(),
            Some(_) => String::new(),
            None => self.detokenizer.push(&self.tokenizer, token)?,
        };
        let is_last = finish.is_some() || named_as_stop.is_some();
        if is_last {
            gained += &self.detokenizer.flush(&self.tokenizer)?;
        }
        let gained = self.clean_up.push(gained, is_last);
        let (mut text, stopped) = self.stops.push(&gained, may_stop);
        let ending = match finish {
            _ if stopped.is_some() => Some(Ending::StopString),
            Some(Finish::Length) => Some(Ending::Length),
            Some(Finish::EndToken) => Some(Ending::EndToken),
            None => named_as_stop.as_ref().map(|_| Ending::StopString),
        };
        if ending.is_some() {
            text += &self.stops.flush();
        }
        let (parts, ending) = self.reader.as_mut().map_or((Vec::new(), ending), |reader| reader.read(&text, ending));
        let holds_text = self.detokenizer.holds_text() || self.clean_up.holds_text() || self.stops.holds_text();
        Ok(Piece {
            choice,
            word: special.unwrap_or(Word { id: token, text: gained, logprob, special: false }),
            top: sampled.top.into_iter().map(|scored| self.word(scored)).collect::<Result<_, _>>()?,
            is_at_start,
            text,
            holds_text: holds_text && ending.is_none(),
            parts,
            ending,
            stop: stopped.or(named_as_stop).filter(|_| ending == Some(Ending::StopString)),
        })
    }
}

impl From<tokenizers::Error> for Error {
    fn from(error: tokenizers::Error) -> Self {
        Error::Generation(format!("the tokenizer cannot decode the output: {error}"))
    }
}
