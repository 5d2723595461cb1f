//! Anthropic's turns of blocks, as the messages that chat templates know.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::tools::{Change, Changed};
use crate::api::{billing, signature};
use crate::chat::{BETWEEN_RESULTS, ContentPart, Message, ToolCall, UNREAD_FILE};
use crate::error::Error;
use crate::http::TextOr;
use crate::images::ImageSource;

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicTurn)]
pub(super) struct Turn {
    role: Role,
    #[schema(inline)]
    content: TextOr<Vec<Block>>,
    /// A system turn may change the request's `output_config.effort`.
    output_config: Option<TurnConfig>,
    /// With `next_user_message`, a system turn's text is left out once a user's turn follows it.
    clear_at: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicTurnConfig)]
struct TurnConfig {
    effort: Option<String>,
}

#[derive(Default)]
pub(super) struct Translated {
    pub(super) messages: Vec<Message>,
    /// What the system turns do to the request's tools and to its effort.
    pub(super) changes: Vec<Change>,
    pub(super) effort: Option<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, ToSchema)]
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
    Image {
        source: Source,
    },
    Thinking {
        thinking: String,
        /// It is not checked. If `thinking` was omitted, it holds the thought.
        signature: Option<String>,
    },
    /// Only Anthropic can read it, so it is left out.
    RedactedThinking {},
    /// A call that Anthropic ran, or its result, in a conversation that began there. It is left out, as the tool is.
    #[serde(alias = "web_search_tool_result", alias = "web_fetch_tool_result", alias = "tool_search_tool_result")]
    #[serde(alias = "code_execution_tool_result", alias = "bash_code_execution_tool_result")]
    #[serde(alias = "text_editor_code_execution_tool_result", alias = "advisor_tool_result")]
    ServerToolUse {},
    ToolAddition {
        tool: Changed,
    },
    ToolRemoval {
        tool: Changed,
    },
    ToolUse {
        id: String,
        name: String,
        input: Map<String, Value>,
    },
    ToolResult {
        tool_use_id: String,
        #[schema(inline)]
        content: Option<TextOr<Vec<ResultBlock>>>,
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

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = AnthropicResultBlock)]
enum ResultBlock {
    Text {
        text: String,
    },
    /// A tool that the client's own search has found. The model is shown every tool anyway.
    ToolReference {
        tool_name: String,
    },
    Image {
        source: Source,
    },
    /// The model is told that it cannot read this.
    Document {},
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = AnthropicImageSource)]
enum Source {
    /// The format is told from the bytes, and not from `media_type`.
    Base64 { data: String },
    /// It must be at one of the --allowed-media-domains.
    Url { url: String },
    /// It is refused, since this server has no uploads.
    File {},
}

impl Source {
    fn under(self, field: String) -> ImageSource {
        match self {
            Self::Base64 { data } => ImageSource::base64(field, data),
            Self::Url { url } => ImageSource::url(field, url),
            Self::File {} => ImageSource::upload(field),
        }
    }
}

fn result_parts(content: Option<TextOr<Vec<ResultBlock>>>, field: &str) -> impl Iterator<Item = ContentPart> {
    let blocks = content.into_iter().flat_map(|content| content.into_list(|text| ResultBlock::Text { text }));
    blocks.enumerate().map(move |(place, block)| match block {
        ResultBlock::Text { text } | ResultBlock::ToolReference { tool_name: text } => ContentPart::Text(text),
        ResultBlock::Image { source } => ContentPart::Image(source.under(format!("{field}.content[{place}]"))),
        ResultBlock::Document {} => ContentPart::Text(UNREAD_FILE.into()),
    })
}

fn texts_of(content: Option<TextOr<Vec<TextBlock>>>) -> Vec<String> {
    let blocks =
        content.into_iter().flat_map(|content| content.into_list(|text| TextBlock { _kind: TextKind::Text, text }));
    blocks.map(|block| block.text).collect()
}

pub(super) fn translate(system: Option<TextOr<Vec<TextBlock>>>, turns: Vec<Turn>) -> Result<Translated, Error> {
    let system = texts_of(system).join("\n");
    let system = Some(billing::after_line(&system)).filter(|text| !text.is_empty());
    let mut all = Translated::default();
    all.messages.extend(system.map(|text| Message::new("system", text)));
    let last_user = turns.iter().rposition(|turn| turn.role == Role::User);
    for (index, mut turn) in turns.into_iter().enumerate() {
        let is_cleared = turn.clear_at.as_deref() == Some("next_user_message") && Some(index) < last_user;
        all.effort = turn.output_config.take().and_then(|config| config.effort).or(all.effort);
        let messages = turn.into_messages(index, &mut all.changes)?.into_iter();
        // A system turn may have only settings. As at Anthropic, turns of one role that follow each other are one turn.
        let is_read = |message: &Message| message.role != "system" || !is_cleared && !message.is_blank();
        messages.filter(is_read).for_each(|message| message.join(&mut all.messages));
    }
    if all.messages.is_empty() {
        return Err(Error::invalid("messages", "has nothing for the model to read"));
    }
    Ok(all)
}

impl Turn {
    /// Makes a message of each tool result, then one of the rest of the turn.
    fn into_messages(self, index: usize, changes: &mut Vec<Change>) -> Result<Vec<Message>, Error> {
        let role = match self.role {
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::System => "system",
        };
        let (mut messages, mut own) = (Vec::new(), Message::new(role, ""));
        for (place, block) in self.content.into_list(|text| Block::Text { text }).into_iter().enumerate() {
            let field = || format!("messages[{index}].content[{place}]");
            match (block, self.role) {
                (Block::Text { text }, _) => own.content += &text,
                (Block::Image { source }, _) => own.push_image(source.under(field())),
                (Block::Thinking { thinking, signature }, Role::Assistant) => {
                    let sealed = signature.filter(|_| thinking.is_empty()).and_then(|it| signature::unseal(&it));
                    *own.reasoning.get_or_insert_default() += &sealed.unwrap_or(thinking);
                }
                (Block::RedactedThinking {} | Block::ServerToolUse {}, Role::Assistant) => {}
                (Block::ToolAddition { tool }, Role::System) => changes.push(Change::Add(tool)),
                (Block::ToolRemoval { tool }, Role::System) => changes.push(Change::Remove(tool)),
                (Block::ToolUse { id, name, input }, Role::Assistant) => {
                    own.tool_calls.push(ToolCall { id, name, arguments: input.into() });
                }
                (Block::ToolResult { tool_use_id, content, is_error }, Role::User) => {
                    let preface = if is_error == Some(true) { "Error: " } else { "" };
                    let result =
                        Message::new("tool", preface).with_parts(result_parts(content, &field()), BETWEEN_RESULTS);
                    messages.push(Message { tool_call_id: Some(tool_use_id), ..result });
                }
                _ => return Err(Error::invalid(field(), format!("has a type that the role `{role}` cannot have"))),
            }
        }
        if messages.is_empty() || !own.is_blank() {
            messages.push(own);
        }
        Ok(messages)
    }
}
