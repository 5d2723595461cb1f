//! One message of a chat.

use super::tool::ToolCall;

/// A tool that returns a list gives a part for each item, and `12` and `34` must not read as `1234`.
pub(crate) const BETWEEN_RESULTS: &str = "\n";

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

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// Appends it to `messages`, merging it with the last one if they share a role. Tool results are never merged.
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

    pub(super) fn append(&mut self, gap: &str, text: &str) {
        self.content.extend([if self.content.is_empty() { "" } else { gap }, text]);
    }
}
