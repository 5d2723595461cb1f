//! A chat, whatever dialect it came in: turns and tools go in, and reasoning, text and calls come out.
//!
//! A dialect builds a `Chat` and generates from `Input::Chat`. Each `Delta` then has `parts`, which are the same for
//! a whole reply and a streamed one.

mod conversation;
mod form;
mod reader;
mod rules;
mod tool;

use penstock_tokenizer::{ChatTemplate, Prompt, Tokenizer};
use serde_json::{Map, Value};

pub(crate) use self::reader::Reader;
pub use self::reader::read_reply;
use self::reader::{Thinking, Until};
pub(crate) use self::tool::{Tool, ToolCall, ToolChoice};
use crate::error::Error;
use crate::grammar::Constraint;

/// A tool that returns a list gives a part for each item, and `12` and `34` must not read as `1234`.
pub(crate) const BETWEEN_RESULTS: &str = "\n";
const THINK: &str = "<think>";
const THINK_END: &str = "</think>";

#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// Whether the model goes on with the last message. By default it does if that is a text of the assistant's.
    pub(crate) continues: Option<bool>,
    pub(crate) tools: Vec<Tool>,
    pub(crate) tool_choice: ToolChoice,
    /// Whether a reply ends after its first call, as with `parallel_tool_calls: false`.
    pub(crate) single_call: bool,
    /// More variables for the template.
    pub(crate) variables: Map<String, Value>,
}

#[derive(Clone, Default)]
pub struct Message {
    /// `system`, `user`, `assistant`, `tool` for a call's result, or another that the template knows.
    pub role: String,
    pub content: String,
    pub(crate) name: Option<String>,
    pub(crate) reasoning: Option<String>,
    pub(crate) tool_calls: Vec<ToolCall>,
    /// The call that this is the result of.
    pub(crate) tool_call_id: Option<String>,
}

/// Some of a reply. No text is empty.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Text(String),
    /// A call begins. `Arguments` follow it at once.
    Call {
        id: String,
        name: String,
    },
    /// More of the latest call's JSON.
    Arguments(String),
}

/// A chat as one model takes it.
pub(crate) struct Prepared {
    pub(crate) prompt: Prompt,
    /// Whether the output goes on from the last message's text.
    pub(crate) continues: bool,
    /// The request's own, with what its calls and its thinking need.
    pub(crate) constraint: Option<Constraint>,
    pub(crate) reader: Reader,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// Puts it after `messages`, into the last one if that has its role. Each tool's result stays a message.
    pub(crate) fn join(self, messages: &mut Vec<Message>) {
        let Some(last) = messages.last_mut().filter(|last| last.role == self.role && last.role != "tool") else {
            return messages.push(self);
        };
        if !self.content.is_empty() {
            last.append("\n\n", &self.content);
        }
        if let Some(more) = self.reasoning {
            *last.reasoning.get_or_insert_default() += &more;
        }
        last.tool_calls.extend(self.tool_calls);
    }
}

impl Part {
    /// Puts it after `parts`, into the last one if that is of its kind.
    pub(crate) fn join(self, parts: &mut Vec<Part>) {
        match (parts.last_mut(), self) {
            (Some(Part::Reasoning(text)), Part::Reasoning(more))
            | (Some(Part::Text(text)), Part::Text(more))
            | (Some(Part::Arguments(text)), Part::Arguments(more)) => *text += &more,
            (_, part) => parts.push(part),
        }
    }
}

impl Chat {
    /// In its messages' contents.
    pub(crate) fn characters(&self) -> usize {
        self.messages.iter().map(|message| message.content.chars().count()).sum()
    }

    /// For the templates that read `reasoning_effort` or `enable_thinking`, unless the request has set those itself.
    pub(crate) fn set_effort(&mut self, effort: &str) {
        self.variables.entry("reasoning_effort").or_insert(effort.into());
        self.variables.entry("enable_thinking").or_insert((effort != "none").into());
    }

    /// `format` is what the request wants of the reply's text. It renders, so it belongs on a thread that may block.
    pub(crate) fn prepare(
        &self,
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
        has_encoder: bool,
        format: Option<&Constraint>,
    ) -> Result<Prepared, Error> {
        let callable = self.callable()?;
        let source = template.source(!callable.is_empty());
        let (form, conversation) = self.conversation(source, !callable.is_empty());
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
        let (constraint, thinking) = rules::constrain(self, &callable, form, thinking, format, tokenizer)?;
        let offered = callable.iter().map(|tool| (tool.name().to_owned(), tool.properties())).collect();
        let until = match constraint {
            _ if self.is_single() => Until::FirstCall,
            Some(_) => Until::TextAfterCalls,
            None => Until::End,
        };
        let mut reader = Reader::new(thinking, form, offered, until);
        // A grammar begins anew, whatever the message has begun.
        if let Some(Message { content, .. }) = open.filter(|_| constraint.is_none()) {
            reader.resume(if prompt.text.ends_with(content) { content } else { content.trim_end() });
        }
        Ok(Prepared { prompt, continues: open.is_some(), constraint, reader })
    }

    fn open_message(&self) -> Option<&Message> {
        let is_begun =
            |last: &Message| last.role == "assistant" && last.tool_calls.is_empty() && !last.content.trim().is_empty();
        self.messages.last().filter(|last| self.continues.unwrap_or_else(|| is_begun(last)))
    }

    fn is_single(&self) -> bool {
        self.single_call || matches!(self.tool_choice, ToolChoice::Named(_))
    }
}
