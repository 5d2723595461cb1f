//! One choice's tokens, turned into text and cut at stop strings.

use std::sync::Arc;

use penstock_protocol::{Sampled, Token, TokenLogprob};
use penstock_scheduler::Finish;
use penstock_tokenizer::{CleanUp, Detokenizer, Stops, Tokenizer};

use crate::chat::{Part, ReplyParser};
use crate::error::Error;
use crate::finish_reason::FinishReason;

/// A token with its text.
#[derive(Clone, Debug)]
pub struct OutputToken {
    pub id: Token,
    pub text: String,
    pub logprob: f32,
    /// A special or end token, whose text is not part of the output's.
    pub special: bool,
}

/// One of the likeliest tokens at a position. A reply may have millions, so it has no text until that is written.
#[derive(Clone, Copy, Debug)]
pub struct Alternative {
    pub id: Token,
    pub logprob: f32,
    pub special: bool,
}

/// One token of one choice.
#[derive(Clone, Debug)]
pub struct Delta {
    pub choice: u32,
    pub token: OutputToken,
    /// The top logprobs at its position, best first.
    pub top: Vec<Alternative>,
    /// Whether no text comes before it, not even a prompt's.
    pub is_at_start: bool,
    /// What the output's text gains. It lags behind the tokens while a stop string may be under way.
    pub text: String,
    /// Whether some of the text so far is left for a later delta.
    pub holds_text: bool,
    /// For a chat, `text` parsed into reasoning, content and tool calls.
    pub parts: Vec<Part>,
    pub finish_reason: Option<FinishReason>,
    /// The stop string, with `FinishReason::StopString`.
    pub stop: Option<String>,
}

/// A whole choice.
#[derive(Default)]
pub struct Output(pub(crate) Vec<Delta>);

impl Output {
    pub fn text(&self) -> String {
        self.0.iter().map(|delta| delta.text.as_str()).collect()
    }

    /// Each is whole, so a call has one `Arguments`.
    pub fn parts(&self) -> Vec<Part> {
        let mut parts = Vec::new();
        self.0.iter().flat_map(|delta| &delta.parts).for_each(|part| part.clone().join(&mut parts));
        parts
    }

    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.0.last()?.finish_reason
    }

    pub(crate) fn mean_logprob(&self) -> f32 {
        self.0.iter().map(|delta| delta.token.logprob).sum::<f32>() / self.0.len() as f32
    }
}

/// The output processor of one choice: it detokenizes, applies stop strings and parses, and makes a delta of each
/// token.
#[derive(Clone)]
pub(crate) struct OutputProcessor {
    pub(super) tokenizer: Arc<Tokenizer>,
    pub(super) detokenizer: Detokenizer,
    pub(super) clean_up: CleanUp,
    pub(super) stops: Stops,
    /// Only a chat has a parser.
    pub(super) parser: Option<ReplyParser>,
    /// The end tokens that are left out of the text.
    pub(super) unwritten: Arc<[Token]>,
    pub(super) skip_special_tokens: bool,
    /// The tokens still to come before a stop string counts.
    pub(super) min_tokens: usize,
}

impl OutputProcessor {
    /// Makes one that gives a text back as it is, as a prompt is.
    pub(super) fn plain(tokenizer: Arc<Tokenizer>) -> Self {
        Self {
            tokenizer,
            detokenizer: Detokenizer::default(),
            clean_up: CleanUp::default(),
            stops: Stops::new(Vec::new(), false),
            parser: None,
            unwritten: Arc::default(),
            skip_special_tokens: true,
            min_tokens: 0,
        }
    }

    pub(crate) fn is_thinking(&self) -> bool {
        self.parser.as_ref().is_some_and(ReplyParser::is_thinking)
    }

    fn output_token(&self, TokenLogprob { token, logprob }: TokenLogprob) -> Result<OutputToken, Error> {
        Ok(OutputToken { id: token, text: self.tokenizer.text_of(token)?, logprob, special: self.is_left_out(token) })
    }

    fn is_left_out(&self, token: Token) -> bool {
        self.skip_special_tokens && self.tokenizer.is_special(token) || self.unwritten.contains(&token)
    }

    pub(crate) fn write(&mut self, choice: u32, sampled: Sampled, finish: Option<Finish>) -> Result<Delta, Error> {
        let (TokenLogprob { token, logprob }, is_at_start) = (sampled.chosen, self.detokenizer.is_at_start());
        let may_stop = self.min_tokens == 0;
        self.min_tokens = self.min_tokens.saturating_sub(1);
        let special = self.is_left_out(token).then(|| self.output_token(sampled.chosen)).transpose()?;
        let named_as_stop =
            special.as_ref().map(|special| &special.text).filter(|text| may_stop && self.stops.includes(text)).cloned();
        let is_marker = |special: &OutputToken| self.parser.as_ref().is_some_and(|parser| parser.reads(&special.text));
        let mut gained = match &special {
            Some(special) if is_marker(special) => special.text.clone(),
            Some(_) => String::new(),
            None => self.detokenizer.push(&self.tokenizer, token)?,
        };
        let is_last = finish.is_some() || named_as_stop.is_some();
        if is_last {
            gained += &self.detokenizer.flush(&self.tokenizer)?;
        }
        let gained = self.clean_up.push(gained, is_last);
        let (mut text, stopped) = self.stops.push(&gained, may_stop);
        let finish_reason = match finish {
            _ if stopped.is_some() => Some(FinishReason::StopString),
            Some(Finish::Length) => Some(FinishReason::Length),
            Some(Finish::EndToken) => Some(FinishReason::EndToken),
            None => named_as_stop.as_ref().map(|_| FinishReason::StopString),
        };
        if finish_reason.is_some() {
            text += &self.stops.flush();
        }
        let (parts, finish_reason) = match (&mut self.parser, &stopped) {
            (None, _) => (Vec::new(), finish_reason),
            (Some(parser), None) => parser.read(&text, finish_reason),
            (Some(parser), Some(stop)) => parser.read_to_stop(&text, stop),
        };
        let holds_text = self.detokenizer.holds_text() || self.clean_up.holds_text() || self.stops.holds_text();
        let alternative =
            |&TokenLogprob { token, logprob }: &_| Alternative { id: token, logprob, special: self.is_left_out(token) };
        Ok(Delta {
            choice,
            token: special.unwrap_or(OutputToken { id: token, text: gained, logprob, special: false }),
            top: sampled.top.iter().map(alternative).collect(),
            is_at_start,
            text,
            holds_text: holds_text && finish_reason.is_none(),
            parts,
            finish_reason,
            stop: stopped.or(named_as_stop).filter(|_| finish_reason == Some(FinishReason::StopString)),
        })
    }
}
