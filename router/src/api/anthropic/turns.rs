//! Anthropic's turns of blocks, as the messages that chat templates know.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::chat::{BETWEEN_RESULTS, Message, ToolCall};
use crate::error::Error;
use crate::http::TextOr;

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicTurn)]
pub(super) struct Turn {
    role: Role,
    #[schema(inline)]
    content: TextOr<Vec<Block>>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = AnthropicRole)]
enum Role {
    User,
    Assistant,
    System,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = AnthropicInputBlock)]
enum Block {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    /// Only Anthropic can read it, so it is left out.
    RedactedThinking {},
    ToolUse {
        id: String,
        name: String,
        input: Map<String, Value>,
    },
    ToolResult {
        tool_use_id: String,
        #[schema(inline)]
        content: Option<TextOr<Vec<TextBlock>>>,
        /// Templates have no place for it, so the content is made to start with `Error: `.
        is_error: Option<bool>,
    },
}

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicTextBlock)]
pub(super) struct TextBlock {
    #[serde(rename = "type")]
    _kind: TextKind,
    text: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = AnthropicTextKind)]
enum TextKind {
    Text,
}

fn texts_of(content: Option<TextOr<Vec<TextBlock>>>) -> Vec<String> {
    let blocks =
        content.into_iter().flat_map(|content| content.into_list(|text| TextBlock { _kind: TextKind::Text, text }));
    blocks.map(|block| block.text).collect()
}

pub(super) fn translate(system: Option<TextOr<Vec<TextBlock>>>, turns: Vec<Turn>) -> Result<Vec<Message>, Error> {
    let system = Some(texts_of(system).join("\n")).filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(system.map(|text| Message::new("system", text)));
    for (index, turn) in turns.into_iter().enumerate() {
        // As at Anthropic, turns of one role that follow each other are one turn.
        turn.into_messages(index)?.into_iter().for_each(|message| message.join(&mut messages));
    }
    Ok(messages)
}

impl Turn {
    /// Makes a message of each tool result, then one of the rest of the turn.
    fn into_messages(self, index: usize) -> Result<Vec<Message>, Error> {
        let role = match self.role {
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::System => "system",
        };
        let (mut messages, mut own) = (Vec::new(), Message::new(role, ""));
        for (place, block) in self.content.into_list(|text| Block::Text { text }).into_iter().enumerate() {
            match (block, self.role) {
                (Block::Text { text }, _) => own.content += &text,
                (Block::Thinking { thinking }, Role::Assistant) => *own.reasoning.get_or_insert_default() += &thinking,
                (Block::RedactedThinking {}, Role::Assistant) => {}
                (Block::ToolUse { id, name, input }, Role::Assistant) => {
                    own.tool_calls.push(ToolCall { id, name, arguments: input.into() });
                }
                (Block::ToolResult { tool_use_id, content, is_error }, Role::User) => {
                    let preface = if is_error == Some(true) { "Error: " } else { "" };
                    let result = Message::new("tool", format!("{preface}{}", texts_of(content).join(BETWEEN_RESULTS)));
                    messages.push(Message { tool_call_id: Some(tool_use_id), ..result });
                }
                _ => {
                    let field = format!("messages[{index}].content[{place}]");
                    return Err(Error::invalid(field, format!("has a type that the role `{role}` cannot have")));
                }
            }
        }
        if messages.is_empty() || !own.content.is_empty() {
            messages.push(own);
        }
        Ok(messages)
    }
}
