//! A chat request in the form that every API translates to: messages, tools and template variables.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::message::{Message, UNREAD_IMAGE};
use super::tool::{Tool, ToolChoice};
use crate::error::Error;
use crate::images::ImageSource;

#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// Whether the model continues the last message. By default it does if that is an assistant's text.
    pub(crate) continues: Option<bool>,
    pub(crate) tools: Vec<Tool>,
    pub(crate) tool_choice: ToolChoice,
    /// Whether a reply ends after its first call, as with `parallel_tool_calls: false`.
    pub(crate) single_call: bool,
    /// More variables for the template.
    pub(crate) variables: Map<String, Value>,
}

impl Chat {
    /// Counts the characters in its messages' contents.
    pub(crate) fn characters(&self) -> usize {
        self.messages.iter().map(|message| message.content.chars().count()).sum()
    }

    pub(crate) fn images(&self) -> impl Iterator<Item = &ImageSource> {
        self.messages.iter().flat_map(|message| &message.images).map(|image| &image.source)
    }

    /// Tells a model that reads only text of each image in a tool's result.
    pub(crate) fn leave_out_result_images(&mut self) {
        for result in self.messages.iter_mut().filter(|message| message.role == "tool" && !message.images.is_empty()) {
            result.replace_images(UNREAD_IMAGE);
        }
    }

    /// Sets the template variables `reasoning_effort` and `enable_thinking`, unless the request has set them itself.
    pub(crate) fn set_effort(&mut self, effort: Option<&str>) {
        let Some(effort) = effort else { return };
        self.variables.entry("reasoning_effort").or_insert(effort.into());
        self.variables.entry("enable_thinking").or_insert((effort != "none").into());
    }

    /// The last message, if the model is to continue it (assistant prefill).
    pub(super) fn open_message(&self) -> Option<&Message> {
        let is_begun =
            |last: &Message| last.role == "assistant" && last.tool_calls.is_empty() && !last.content.trim().is_empty();
        self.messages.last().filter(|last| self.continues.unwrap_or_else(|| is_begun(last)))
    }

    pub(super) fn is_single(&self) -> bool {
        self.single_call || matches!(self.tool_choice, ToolChoice::Named(_))
    }

    /// Drops the tools that `tool_choice` does not list among these `names`.
    pub(crate) fn allow_only(&mut self, names: &HashSet<&str>) -> Result<(), Error> {
        self.tools.retain(|tool| names.contains(tool.name()));
        let kept: HashSet<&str> = self.tools.iter().map(Tool::name).collect();
        names.difference(&kept).next().map_or(Ok(()), |name| Err(unknown(name)))
    }

    /// The tools that the reply may call.
    pub(super) fn callable(&self) -> Result<Vec<&Tool>, Error> {
        let mut names = HashSet::new();
        for (index, tool) in self.tools.iter().enumerate() {
            let repeated = || (!names.insert(tool.name())).then(|| format!("repeats the name {:?}", tool.name()));
            if let Some(reason) = tool.fault().or_else(repeated) {
                return Err(Error::invalid(format!("tools[{index}]"), reason));
            }
        }
        match &self.tool_choice {
            ToolChoice::None => Ok(Vec::new()),
            ToolChoice::Required if self.tools.is_empty() => {
                Err(Error::invalid("tool_choice", "demands a call, and there are no `tools`"))
            }
            ToolChoice::Auto | ToolChoice::Required => Ok(self.tools.iter().collect()),
            ToolChoice::Named(name) => match self.tools.iter().find(|tool| tool.name() == name) {
                Some(tool) => Ok(vec![tool]),
                None => Err(unknown(name)),
            },
        }
    }
}

fn unknown(name: &str) -> Error {
    Error::invalid("tool_choice", format!("must name one of the `tools`. Given: {name:?}"))
}
