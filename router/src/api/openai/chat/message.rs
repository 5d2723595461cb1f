//! The messages of a request.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::tools::only_function;
use crate::chat::{BETWEEN_RESULTS, Message, ToolCall};
use crate::error::Error;

#[derive(Deserialize, ToSchema)]
pub(super) struct ChatMessage {
    /// `developer` means `system`.
    role: String,
    content: Option<Content>,
    name: Option<String>,
    /// What the assistant thought before this message.
    reasoning_content: Option<String>,
    /// Another name of `reasoning_content`.
    reasoning: Option<Value>,
    /// What the assistant said in place of `content`.
    refusal: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
    #[schema(ignore)]
    audio: Option<Value>,
    #[schema(ignore)]
    function_call: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or a list of parts that each have a `type`")]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
struct ContentPart {
    /// `text` or `refusal`.
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct PastCall {
    id: Option<String>,
    /// Only `function`.
    r#type: Option<String>,
    function: Option<PastFunction>,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// JSON in a string, or the object itself.
    arguments: Option<Value>,
    /// Another name of `arguments`.
    parameters: Option<Value>,
}

impl ChatMessage {
    pub(super) fn into_message(self, index: usize) -> Result<Message, Error> {
        let field = |name: &str| format!("messages[{index}].{name}");
        if let Some(name) = self.audio.map(|_| "audio").or(self.function_call.map(|_| "function_call")) {
            return Err(Error::unsupported(&field(name)));
        }
        let text_of = |ContentPart { r#type: kind, text, refusal }: ContentPart| match (kind.as_str(), text, refusal) {
            ("text", Some(text), _) | ("refusal", _, Some(text)) => Ok(text),
            _ => Err(Error::invalid(
                field("content"),
                format!("takes only parts with `text`. Given: a part of type {kind:?}"),
            )),
        };
        let content = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => {
                let gap = if self.role == "tool" { BETWEEN_RESULTS } else { "" };
                parts.into_iter().map(text_of).collect::<Result<Vec<_>, _>>()?.join(gap)
            }
            None if self.role == "assistant" => self.refusal.unwrap_or_default(),
            None => return Err(Error::invalid(field("content"), "is required")),
        };
        let call = |(index, call): (usize, PastCall)| {
            let function = only_function(&field(&format!("tool_calls[{index}]")), call.r#type, call.function)?;
            let arguments = function.arguments.or(function.parameters).unwrap_or_default();
            Ok(ToolCall { id: call.id.unwrap_or_default(), name: function.name, arguments })
        };
        let tool_calls = self.tool_calls.into_iter().flatten().enumerate().map(call).collect::<Result<_, Error>>()?;
        Ok(Message {
            role: if self.role == "developer" { "system".to_owned() } else { self.role },
            content,
            name: self.name,
            reasoning: self.reasoning_content.or_else(|| self.reasoning?.as_str().map(str::to_owned)),
            tool_calls,
            tool_call_id: self.tool_call_id,
        })
    }
}
