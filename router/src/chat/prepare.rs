//! Turns a chat into a prompt, a grammar constraint and a parser for the reply.

use penstock_tokenizer::{ChatTemplate, Prompt, Tokenizer};

use super::constraint::constrain;
use super::parser::{ReplyParser, Until};
use super::reasoning::{THINK, THINK_END, Thinking};
use super::{Chat, Message};
use crate::error::Error;
use crate::grammar::Constraint;

/// A chat as one model takes it.
pub(crate) struct Prepared {
    pub(crate) prompt: Prompt,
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
        tokenizer: &Tokenizer,
        has_encoder: bool,
        format: Option<&Constraint>,
    ) -> Result<Prepared, Error> {
        let callable = self.callable()?;
        let source = template.source(!callable.is_empty());
        let (syntax, conversation) = self.conversation(source, !callable.is_empty());
        let prompt = template.prompt(tokenizer, &conversation, has_encoder)?;

        let open = self.open_message().filter(|_| !template.is_absent());
        let is_open = |text: &str| text.rfind(THINK) > text.rfind(THINK_END);
        let thinking = match open {
            _ if !source.contains(THINK_END) && !source.contains(THINK) && tokenizer.id_of(THINK).is_none() => {
                Thinking::Never
            }
            Some(message) if is_open(&message.content) => Thinking::Continued,
            Some(_) => Thinking::Never,
            None if prompt.text.trim_end().ends_with(THINK) => Thinking::Begun,
            None => Thinking::Maybe,
        };
        let (constraint, thinking) = constrain(self, &callable, syntax, thinking, format, tokenizer)?;
        let offered = callable.iter().map(|tool| (tool.name().to_owned(), tool.properties())).collect();
        let until = match constraint {
            _ if self.is_single() => Until::FirstCall,
            Some(_) => Until::TextAfterCalls,
            None => Until::End,
        };
        let mut parser = ReplyParser::new(thinking, syntax, offered, until);
        // A grammar matches from the start of the output, so a constrained reply cannot finish a half-written call.
        if let Some(Message { content, .. }) = open.filter(|_| constraint.is_none()) {
            parser.resume(if prompt.text.ends_with(content) { content } else { content.trim_end() });
        }
        Ok(Prepared { prompt, continues: open.is_some(), constraint, parser })
    }
}
