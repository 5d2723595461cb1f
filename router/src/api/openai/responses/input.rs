//! The items of an `input`, as the messages that chat templates know.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::chat::{BETWEEN_RESULTS, Message, ToolCall};
use crate::error::{Error, require};
use crate::http::TextOr;

/// Which fields it needs depends on its `type`.
#[derive(Default, Deserialize, ToSchema)]
#[schema(as = ResponseInputItem)]
pub(super) struct Item {
    /// An item without a type is a message.
    r#type: Option<Kind>,
    id: Option<String>,
    /// A message has this.
    role: Option<Role>,
    /// A message or a reasoning item has this.
    #[schema(inline)]
    content: Option<TextOr<Vec<Content>>>,
    /// A reasoning item has this. It is read if there is no `content`.
    summary: Option<Vec<Content>>,
    /// A call and its output have this.
    call_id: Option<String>,
    /// A call has this.
    name: Option<String>,
    /// A call's arguments, as JSON in a string.
    arguments: Option<String>,
    /// What a call returned.
    #[schema(inline)]
    output: Option<TextOr<Vec<Content>>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponseInputKind)]
enum Kind {
    Message,
    Reasoning,
    FunctionCall,
    FunctionCallOutput,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponseRole)]
enum Role {
    User,
    Assistant,
    System,
    Developer,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = ResponseInputContent)]
enum Content {
    InputText { text: String },
    OutputText { text: String },
    ReasoningText { text: String },
    SummaryText { text: String },
    Text { text: String },
    Refusal { refusal: String },
}

fn texts_of(content: TextOr<Vec<Content>>) -> Vec<String> {
    let text = |part| match part {
        Content::InputText { text }
        | Content::OutputText { text }
        | Content::ReasoningText { text }
        | Content::SummaryText { text }
        | Content::Text { text }
        | Content::Refusal { refusal: text } => text,
    };
    content.into_list(|text| Content::Text { text }).into_iter().map(text).collect()
}

pub(super) fn translate(instructions: Option<String>, input: TextOr<Vec<Item>>) -> Result<Vec<Message>, Error> {
    let said = |text| Item { role: Some(Role::User), content: Some(TextOr::Text(text)), ..Item::default() };
    let items = input.into_list(said);
    require("input", Some(items.len()), 1.., "at least 1 item")?;
    let instructions = instructions.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new("system", text)));
    for (index, item) in items.into_iter().enumerate() {
        match item.into_message(index)? {
            message if message.role == "user" => messages.push(message),
            // The reasoning, the text and the calls of one turn are items of their own.
            message => message.join(&mut messages),
        }
    }
    Ok(messages)
}

impl Item {
    fn into_message(self, index: usize) -> Result<Message, Error> {
        let lacks = |field: &str| Error::invalid(format!("input[{index}].{field}"), "is required");
        let assistant = Message::new("assistant", "");
        match self.r#type {
            None if self.role.is_none() && self.id.is_some() => {
                let reason = "is an `item_reference`, and this server stores nothing; send the item itself";
                Err(Error::invalid(format!("input[{index}]"), reason))
            }
            None | Some(Kind::Message) => {
                let role = match self.role.ok_or_else(|| lacks("role"))? {
                    Role::User => "user",
                    Role::Assistant => "assistant",
                    Role::System | Role::Developer => "system",
                };
                Ok(Message::new(role, texts_of(self.content.ok_or_else(|| lacks("content"))?).concat()))
            }
            Some(Kind::Reasoning) => {
                let texts = [self.content, self.summary.map(TextOr::Other)].into_iter().flatten();
                Ok(Message {
                    reasoning: texts.map(|it| texts_of(it).concat()).find(|text| !text.is_empty()),
                    ..assistant
                })
            }
            Some(Kind::FunctionCall) => {
                let call = ToolCall {
                    id: self.call_id.ok_or_else(|| lacks("call_id"))?,
                    name: self.name.ok_or_else(|| lacks("name"))?,
                    arguments: self.arguments.ok_or_else(|| lacks("arguments"))?.into(),
                };
                Ok(Message { tool_calls: vec![call], ..assistant })
            }
            Some(Kind::FunctionCallOutput) => {
                let output = texts_of(self.output.ok_or_else(|| lacks("output"))?);
                let result = Message::new("tool", output.join(BETWEEN_RESULTS));
                Ok(Message { tool_call_id: self.call_id, ..result })
            }
        }
    }
}
