//! From a request's input to the tokens that the model reads.

use penstock_protocol::Token;

use super::{Context, Validator, within};
use crate::chat::{Prepared, Reader};
use crate::error::Error;
use crate::grammar::Constraint;
use crate::knobs::Knobs;
use crate::request::{Input, Settings};
use crate::text::{Frame, Prompt, Spanned};

/// An input as the model would read it.
pub(crate) struct Tokenized {
    /// For a chat, what its template wrote.
    pub(crate) text: String,
    pub(crate) tokens: Vec<Spanned>,
}

/// An input, with a chat written out.
pub(super) enum Written {
    Text(String),
    Tokens(Vec<Token>),
    /// A template writes its own BOS, and the frame would add a second. A chat without one `is_framed`.
    Chat {
        prompt: Prompt,
        is_framed: bool,
        continues: bool,
    },
}

impl Written {
    pub(super) fn framed_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Chat { prompt: Prompt { text, .. }, is_framed: true, .. } => Some(text),
            _ => None,
        }
    }

    /// For a decoder.
    pub(super) fn context(&self) -> Context {
        match self {
            Self::Chat { continues: false, .. } => Context::Nothing,
            Self::Chat { .. } | Self::Text(_) => Context::Text,
            Self::Tokens(_) => Context::Tokens,
        }
    }
}

impl Validator {
    /// With a chat's reader, and what becomes of the request's `constraint`.
    pub(super) fn written(
        &self,
        input: Input,
        constraint: Option<&Constraint>,
    ) -> Result<(Written, Option<Reader>, Option<Constraint>), Error> {
        Ok(match input {
            Input::Text(text) => (Written::Text(text), None, constraint.cloned()),
            Input::Tokens(tokens) => (Written::Tokens(tokens), None, constraint.cloned()),
            Input::Chat(chat) => {
                let Prepared { prompt, continues, constraint, reader } =
                    chat.prepare(&self.template, &self.tokenizer, self.defaults.start_token.is_some(), constraint)?;
                (Written::Chat { prompt, is_framed: self.template.is_absent(), continues }, Some(reader), constraint)
            }
        })
    }

    /// It belongs on a thread that may block. `field` is where the request has the input.
    pub(crate) fn tokenize(&self, input: Input, field: &str) -> Result<Tokenized, Error> {
        let (input, ..) = self.written(input, None)?;
        let frame = input.framed_text().map(|text| self.direction(&Knobs::default(), Some(text))).transpose()?;
        let prompt = match input {
            Written::Text(text) => text.into(),
            Written::Chat { prompt, .. } => prompt,
            Written::Tokens(_) => return Err(Error::invalid(field, "must be text")),
        };
        let tokens = self.tokenizer.encode_spanned(&prompt, &frame.map(|it| it.frame).unwrap_or_default());
        Ok(Tokenized { tokens: tokens.map_err(|error| untokenizable(field, &error))?, text: prompt.text })
    }

    pub(super) fn tokens(&self, input: Written, frame: &Frame, settings: &Settings) -> Result<Vec<Token>, Error> {
        let (field, limit) = (settings.customs.input_field, self.limits.input_tokens);
        let too_long = |given: String| Error::TooLong {
            field,
            reason: format!("`{field}` must have at most {limit} tokens. Given: {given}"),
        };
        let failed = |error: tokenizers::Error| untokenizable(field, &error);
        if let Written::Text(text) | Written::Chat { prompt: Prompt { text, .. }, .. } = &input {
            if text.is_empty() {
                return Err(Error::invalid(field, "cannot be empty"));
            }
            if settings.truncate.is_none()
                && let Some(count) = self.tokenizer.count_if_far_past(text, limit).map_err(failed)?
            {
                return Err(too_long(format!("more than {count}")));
            }
        }
        let tokens = match input {
            Written::Text(text) => match settings.truncate {
                Some(count) if settings.keeps_start => self.tokenizer.encode_first(&text, frame, count),
                keep_last => self.tokenizer.encode(&text, frame, keep_last),
            },
            Written::Tokens(tokens) => Ok(tokens),
            Written::Chat { prompt, is_framed: true, .. } => self.tokenizer.encode_prompt(&prompt, frame),
            Written::Chat { prompt, .. } => self.tokenizer.encode_prompt(&prompt, &Frame::default()),
        };
        let tokens = tokens.map_err(failed)?;
        if tokens.is_empty() {
            return Err(Error::invalid(field, "cannot be empty"));
        }
        if tokens.len() > limit {
            return Err(too_long(tokens.len().to_string()));
        }
        within(field, &tokens, self.model.input_vocabulary)?;
        if settings.score_prompt && self.defaults.start_token.is_none() {
            within(field, &tokens, self.model.output_vocabulary)?;
        }
        Ok(tokens)
    }
}

pub(crate) fn untokenizable(field: &str, error: &tokenizers::Error) -> Error {
    Error::invalid(field, format!("cannot be tokenized: {error}"))
}
