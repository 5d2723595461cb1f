//! From a request's input to the tokens that the model reads.

use penstock_protocol::Token;
use penstock_tokenizer::{Frame, Prompt, Spanned, Truncation};

use super::images::{Written, expand, place, with_placeholders};
use super::{Validator, within};
use crate::chat::{Prepared, ReplyParser};
use crate::error::{Error, Overflow};
use crate::grammar::Constraint;
use crate::images::PlacedImage;
use crate::service::params::SamplingParams;
use crate::service::request::{Input, Settings};

/// An input as the model would read it.
pub(crate) struct Tokenized {
    /// For a chat, the prompt that its template rendered.
    pub(crate) text: String,
    pub(crate) tokens: Vec<Spanned>,
}

/// What the output's text goes on from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Context {
    Nothing,
    Text,
    /// They may end in the middle of a character.
    Tokens,
}

/// An input, with a chat written out.
pub(super) enum Rendered {
    /// It `is_framed` if the tokenizer is to put its special tokens around it. A template writes its own BOS.
    Text {
        prompt: Prompt,
        images: Vec<Written>,
        is_framed: bool,
        context: Context,
    },
    Tokens(Vec<Token>),
}

impl Rendered {
    pub(super) fn framed_text(&self) -> Option<&str> {
        match self {
            Self::Text { prompt, is_framed: true, .. } => Some(&prompt.text),
            _ => None,
        }
    }

    /// Only a decoder's output continues its input.
    pub(super) fn context(&self) -> Context {
        match self {
            Self::Text { context, .. } => *context,
            Self::Tokens(_) => Context::Tokens,
        }
    }
}

impl Validator {
    /// Renders the input. It also returns a chat's parser, and what becomes of the request's `constraint`.
    pub(super) fn rendered(
        &self,
        input: Input,
        field: &str,
        constraint: Option<&Constraint>,
        add_special_tokens: Option<bool>,
    ) -> Result<(Rendered, Option<ReplyParser>, Option<Constraint>), Error> {
        let plain = |prompt, images| {
            let is_framed = add_special_tokens != Some(false);
            (Rendered::Text { prompt, images, is_framed, context: Context::Text }, None, constraint.cloned())
        };
        Ok(match input {
            Input::Text(text) => plain(text.into(), Vec::new()),
            Input::Illustrated { text, images } => match self.reader_for(field, images.iter().map(|it| &it.source))? {
                Some(reader) => {
                    let (mut prompt, places) = with_placeholders(reader, &text, images);
                    let images = expand(reader, &mut prompt, &places)?;
                    plain(prompt, images)
                }
                None => plain(text.into(), Vec::new()),
            },
            Input::Tokens(tokens) => (Rendered::Tokens(tokens), None, constraint.cloned()),
            Input::Chat(mut chat) => {
                for (name, value) in &self.defaults.template_variables {
                    chat.variables.entry(name).or_insert_with(|| value.clone());
                }
                let has_encoder = self.defaults.start_token.is_some();
                if self.images.is_err() {
                    chat.leave_out_result_images();
                }
                let reader = self.reader_for(field, chat.images())?;
                let Prepared { mut prompt, images, continues, constraint, parser } =
                    chat.prepare(&self.template, &self.traits, &self.tokenizer, has_encoder, constraint)?;
                let images = reader.map_or(Ok(Vec::new()), |reader| expand(reader, &mut prompt, &images))?;
                // Unlike a tokenizer, transformers' processor frames a chat unless its template has begun to.
                let is_bare = self.template.is_absent() || reader.is_some() && !self.template.begins_with_bos(&prompt);
                let is_framed = add_special_tokens.unwrap_or(is_bare);
                let context = if continues { Context::Text } else { Context::Nothing };
                (Rendered::Text { prompt, images, is_framed, context }, Some(parser), constraint)
            }
        })
    }

    /// The most tokens that are tokenized or detokenized at once. Each takes about 500 bytes meanwhile, so without this
    /// one body under a raised --payload-limit could take all the memory.
    pub(crate) fn most_tokenized(&self) -> usize {
        self.limits.total_tokens.max(self.limits.input_tokens).max(2_000_000)
    }

    /// It belongs on a thread that may block. `field` is where the request has the input.
    pub(crate) fn tokenize(
        &self,
        input: Input,
        field: &str,
        add_special_tokens: Option<bool>,
    ) -> Result<Tokenized, Error> {
        let (input, ..) = self.rendered(input, field, None, add_special_tokens)?;
        let frame = self.direction(&SamplingParams::default(), input.framed_text())?.frame;
        let Rendered::Text { prompt, .. } = input else { return Err(Error::invalid(field, "must be text")) };
        let most = self.most_tokenized();
        let past =
            self.tokenizer.count_if_far_past(&prompt.text, most).map_err(|error| untokenizable(field, &error))?;
        if past.is_some() {
            return Err(Error::invalid(field, format!("must have at most {most} tokens; send it in parts")));
        }
        let tokens = self.tokenizer.encode_spanned(&prompt, &frame);
        Ok(Tokenized { tokens: tokens.map_err(|error| untokenizable(field, &error))?, text: prompt.text })
    }

    /// Returns the tokens, and the images that have their places among them.
    pub(super) fn tokens(
        &self,
        input: Rendered,
        frame: &Frame,
        cut: Option<Truncation>,
        settings: &Settings,
    ) -> Result<(Vec<Token>, Vec<PlacedImage>), Error> {
        let (field, limit) = (settings.rules.input_field, self.limits.input_tokens);
        let too_long = |tokens: usize, is_exact: bool| {
            let more = if is_exact { "" } else { "more than " };
            let reason = format!("`{field}` must have at most {limit} tokens. Given: {more}{tokens}");
            Error::TooLong { field, reason, overflow: Some(Overflow { tokens, is_exact, limit }) }
        };
        let failed = |error: tokenizers::Error| untokenizable(field, &error);
        if let Rendered::Text { prompt: Prompt { text, .. }, .. } = &input {
            if text.is_empty() {
                return Err(Error::invalid(field, "cannot be empty"));
            }
            if cut.is_none()
                && let Some(count) = self.tokenizer.count_if_far_past(text, limit).map_err(failed)?
            {
                return Err(too_long(count, false));
            }
        }
        let (tokens, images) = match (input, &self.images) {
            (Rendered::Text { prompt, images, .. }, Ok(reader)) if !images.is_empty() => {
                let tokens = self.tokenizer.encode_spanned(&prompt, &Frame::default()).map_err(failed)?;
                place(&tokens, images, reader.row_token, frame, cut)?
            }
            (Rendered::Text { prompt, .. }, _) => {
                (self.tokenizer.encode(&prompt, frame, cut).map_err(failed)?, Vec::new())
            }
            (Rendered::Tokens(tokens), _) => (frame.around(&tokens, cut), Vec::new()),
        };
        if tokens.is_empty() {
            return Err(Error::invalid(field, "cannot be empty"));
        }
        if tokens.len() > limit {
            return Err(too_long(tokens.len(), true));
        }
        within(field, &tokens, self.model.input_vocabulary)?;
        if settings.score_prompt && self.defaults.start_token.is_none() {
            within(field, &tokens, self.model.output_vocabulary)?;
        }
        Ok((tokens, images))
    }
}

pub(crate) fn untokenizable(field: &str, error: &tokenizers::Error) -> Error {
    Error::invalid(field, format!("cannot be tokenized: {error}"))
}
