//! Turns a chat into a prompt, a grammar constraint and a parser for the reply.

use std::cmp::Ordering;
use std::ops::Range;

use penstock_tokenizer::{ChatTemplate, Prompt, Tokenizer};

use super::constraint::constrain;
use super::format::Thinking;
use super::parser::{ReplyParser, ToolCallParser, Until};
use super::prompt::{TemplateTraits, Traits};
use super::tool::ToolSchema;
use super::{Chat, Message, Tool};
use crate::error::Error;
use crate::grammar::Constraint;
use crate::images::ImageSource;

/// A chat as one model takes it.
pub(crate) struct Prepared {
    pub(crate) prompt: Prompt,
    /// Each image, with the bytes of its placeholder in the prompt.
    pub(crate) images: Vec<(Range<usize>, ImageSource)>,
    /// Whether the output goes on from the last message's text.
    pub(crate) continues: bool,
    /// The request's own constraint, combined with what its tool calls and its reasoning need.
    pub(crate) constraint: Option<Constraint>,
    pub(crate) parser: ReplyParser,
}

impl Chat {
    /// `format` is what the request wants of the reply's text. This renders the template, so call it on a blocking
    /// thread.
    pub(crate) fn prepare(
        &self,
        template: &ChatTemplate,
        traits: &TemplateTraits,
        tokenizer: &Tokenizer,
        has_encoder: bool,
        format: Option<&Constraint>,
    ) -> Result<Prepared, Error> {
        let callable = self.callable()?;
        let offers = !callable.is_empty();
        let traits = traits.of(template, tokenizer, offers);
        let render = |traits: &Traits| {
            template.prompt(tokenizer, &self.conversation(traits, template.source(offers), offers), has_encoder)
        };
        let write = |traits: &Traits| {
            let prompt = render(traits).or_else(|error| {
                // A template that walks through a schema fails on the forms that its author did not think of.
                let mut described = *traits;
                described.shows_tools = false;
                if offers && traits.shows_tools { render(&described).map_err(|_| error) } else { Err(error) }
            })?;
            Ok((self.placed_images(template, traits, &prompt)?, prompt))
        };
        let (images, prompt) = write(traits).or_else(|error: Error| {
            // Few templates have a place for an image in a result.
            let mut moved = *traits;
            moved.result_images = false;
            let has_any = self.messages.iter().any(|message| message.role == "tool" && !message.images.is_empty());
            if has_any { write(&moved) } else { Err(error) }
        })?;

        let open = self.open_message().filter(|_| !template.is_absent());
        let thinking = match (traits.reasoning, open) {
            (None, _) => Thinking::Never,
            (Some(marks), Some(Message { content, .. })) if content.rfind(marks.open) > content.rfind(marks.close) => {
                Thinking::Continued
            }
            (_, Some(_)) => Thinking::Never,
            (Some(marks), None) if prompt.text.trim_end().ends_with(marks.open) => Thinking::Begun,
            (_, None) => Thinking::Maybe,
        };
        let (constraint, thinking) = constrain(self, &callable, traits, thinking, format, tokenizer);
        let offered =
            |tool: &&Tool| (tool.name().to_owned(), ToolSchema { schema: tool.schema(), is_strict: tool.is_strict() });
        let until = match constraint {
            _ if self.is_single() => Until::FirstCall,
            Some(_) => Until::TextAfterCalls,
            None => Until::End,
        };
        let schemas = callable.iter().map(offered).collect();
        let mut calls = ToolCallParser::new(traits.format, schemas, until, constraint.is_some());
        // In a formatted answer, what looks like a slip is a part of the answer.
        if constraint.is_some() && format.is_none() {
            calls = calls.with_slips(callable.iter().filter(|tool| !tool.is_strict()).map(offered).collect());
        }
        let mut parser = ReplyParser::new(traits.reasoning, thinking, calls);
        // A grammar matches from the start of the output, so a constrained reply cannot finish a half-written call.
        if let Some(Message { content, .. }) = open.filter(|_| constraint.is_none()) {
            parser.resume(if prompt.text.ends_with(content) { content } else { content.trim_end() });
        }
        Ok(Prepared { prompt, images, continues: open.is_some(), constraint, parser })
    }

    fn placed_images(
        &self,
        template: &ChatTemplate,
        traits: &Traits,
        prompt: &Prompt,
    ) -> Result<Vec<(Range<usize>, ImageSource)>, Error> {
        if self.images().next().is_none() {
            return Ok(Vec::new());
        }
        let (places, images) = (template.image_places(prompt), self.arranged_images(traits));
        let cause = match places.len().cmp(&images.len()) {
            Ordering::Equal => return Ok(places.into_iter().zip(images).collect()),
            Ordering::Less => "many templates show an image only in a message of the user",
            Ordering::Greater => "with --allow-special-tokens-in-chat, a text that spells the token counts too",
        };
        let (written, count) = (places.len(), images.len());
        Err(Error::Template(format!(
            "the chat template wrote {written} image tokens for the {count} images in `messages`; {cause}"
        )))
    }
}
