//! The items of an `input`, as the messages that chat templates know.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::custom;
use super::tools::{SEARCH, Tool, Toolbox, found};
use crate::api::billing;
use crate::api::signature::unseal;
use crate::chat::{BETWEEN_RESULTS, ContentPart, Message, ToolCall, UNREAD_FILE};
use crate::error::Error;
use crate::http::TextOr;
use crate::images::ImageSource;

const ASK_FOR_SUMMARY: &str = "This conversation is about to be replaced by your summary of it. Write that summary now, \
    and call no tool. Give the task, what has been done and found, the files and names that matter, and what is left to do.";
const BEFORE_SUMMARY: &str = "The earlier conversation was replaced by this summary of it. Go on from there.\n\n";

/// Which fields it needs depends on its `type`.
#[derive(Default, Deserialize, ToSchema)]
#[schema(as = ResponseInputItem)]
pub(super) struct Item {
    /// An item without a type is a message, or a reference if it has only an `id`.
    r#type: Option<Kind>,
    id: Option<String>,
    /// A message has this.
    role: Option<Role>,
    /// A message or a reasoning item has this.
    #[schema(inline)]
    content: Option<TextOr<Vec<Content>>>,
    /// A reasoning item has this. It is read if the item has no `content`, and no `encrypted_content` of this server's.
    summary: Option<Vec<Content>>,
    /// A reasoning item or a compaction has this.
    encrypted_content: Option<String>,
    /// A call and its output have this.
    call_id: Option<String>,
    /// A call has this.
    name: Option<String>,
    namespace: Option<String>,
    /// A call's arguments, as JSON in a string. A tool search has an object.
    arguments: Option<Value>,
    /// The text for a custom tool.
    input: Option<String>,
    /// What a call returned.
    #[schema(inline)]
    output: Option<TextOr<Vec<ResultContent>>>,
    /// The tools that a search has found, or that `additional_tools` adds.
    #[schema(value_type = Option<Vec<Tool>>)]
    tools: Option<Value>,
    /// A `configuration_update` has this, which takes the place of the request's.
    pub(super) reasoning: Option<Reasoning>,
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
#[schema(as = ResponseReasoning)]
pub(super) struct Reasoning {
    /// The chat template's `reasoning_effort`. Its `enable_thinking` is whether this is other than `none`.
    pub(super) effort: Option<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponseInputKind)]
enum Kind {
    Message,
    /// What another agent says to this one. It is read as the user's.
    AgentMessage,
    Reasoning,
    FunctionCall,
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput,
    CustomToolCall,
    ToolSearchCall,
    ToolSearchOutput,
    AdditionalTools,
    ConfigurationUpdate,
    ItemReference,
    /// It asks for a `compaction` of what comes before it.
    CompactionTrigger,
    Compaction,
    /// A call that OpenAI ran, in a conversation that began there. It is left out, as the tool is.
    #[serde(alias = "file_search_call", alias = "code_interpreter_call", alias = "image_generation_call")]
    #[serde(alias = "mcp_call", alias = "mcp_list_tools")]
    WebSearchCall,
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
    InputText {
        text: String,
    },
    InputImage(Image),
    OutputText {
        text: String,
    },
    ReasoningText {
        text: String,
    },
    SummaryText {
        text: String,
    },
    Text {
        text: String,
    },
    Refusal {
        refusal: String,
    },
    /// Codex passes a message between agents under this name, as the model wrote it.
    #[serde(rename = "encrypted_content")]
    Relayed {
        encrypted_content: String,
    },
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = ResponseResultContent)]
enum ResultContent {
    #[serde(alias = "output_text", alias = "text")]
    InputText {
        text: String,
    },
    InputImage(Image),
    /// The model is told that it cannot read this.
    #[serde(rename = "input_file", alias = "input_audio")]
    File {},
}

/// Its `detail` is not read, since the model's own processor decides an image's resolution.
#[derive(Deserialize, ToSchema)]
#[schema(as = ResponseInputImage)]
struct Image {
    /// A `data:` URL with base64, or a URL at one of the --allowed-media-domains.
    image_url: Option<String>,
    /// It is refused, since this server has no uploads.
    file_id: Option<String>,
}

impl Image {
    fn under(self, field: String) -> Result<ContentPart, Error> {
        match (self.image_url, self.file_id) {
            (Some(url), _) => Ok(ContentPart::Image(ImageSource::url(field, url))),
            (None, Some(_)) => Ok(ContentPart::Image(ImageSource::upload(field))),
            (None, None) => Err(Error::invalid(field + ".image_url", "is required")),
        }
    }
}

/// `item` is where the request has the content's item.
fn message_of(role: &str, content: TextOr<Vec<Content>>, item: &str) -> Result<Message, Error> {
    let part = |(place, part)| match part {
        Content::InputText { text }
        | Content::OutputText { text }
        | Content::ReasoningText { text }
        | Content::SummaryText { text }
        | Content::Text { text }
        | Content::Refusal { refusal: text }
        | Content::Relayed { encrypted_content: text } => Ok(ContentPart::Text(text)),
        Content::InputImage(image) => image.under(format!("{item}.content[{place}]")),
    };
    let parts = content.into_list(|text| Content::Text { text }).into_iter().enumerate().map(part);
    Ok(Message::new(role, "").with_parts(parts.collect::<Result<Vec<_>, _>>()?, ""))
}

fn result_parts(output: TextOr<Vec<ResultContent>>, item: &str) -> Result<Vec<ContentPart>, Error> {
    let part = |(place, part)| match part {
        ResultContent::InputText { text } => Ok(ContentPart::Text(text)),
        ResultContent::InputImage(image) => image.under(format!("{item}.output[{place}]")),
        ResultContent::File {} => Ok(ContentPart::Text(UNREAD_FILE.into())),
    };
    output.into_list(|text| ResultContent::InputText { text }).into_iter().enumerate().map(part).collect()
}

/// The `earlier` items come from the store, and were checked when they were sent.
pub(super) fn translate(
    instructions: Option<String>,
    earlier: Vec<Item>,
    input: Vec<Item>,
    toolbox: &Toolbox,
) -> Result<Vec<Message>, Error> {
    let instructions = instructions.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new("system", text)));
    let earlier = earlier.into_iter().map(|item| ("previous_response_id".to_owned(), item));
    for (field, item) in earlier.chain(input.into_iter().enumerate().map(|(at, item)| (format!("input[{at}]"), item))) {
        match item.into_message(&field, toolbox)? {
            None => {}
            Some(message) if message.role == "user" => messages.push(message),
            // The reasoning, the text and the calls of one turn are items of their own.
            Some(message) => message.join(&mut messages),
        }
    }
    billing::drop_line(&mut messages);
    if messages.is_empty() {
        return Err(Error::invalid("input", "has nothing for the model to read"));
    }
    Ok(messages)
}

impl Item {
    pub(super) fn said(text: String) -> Self {
        Self { role: Some(Role::User), content: Some(TextOr::Text(text)), ..Self::default() }
    }

    /// The id of the stored item that it stands for.
    pub(super) fn reference(&self) -> Option<&str> {
        self.id.as_deref().filter(|_| self.r#type.map_or(self.role.is_none(), |kind| kind == Kind::ItemReference))
    }

    pub(super) fn asks_for_compaction(&self) -> bool {
        self.r#type == Some(Kind::CompactionTrigger)
    }

    /// The tools that the model may call because of it.
    pub(super) fn added_tools(&self) -> Result<Vec<Tool>, Error> {
        let adds = matches!(self.r#type, Some(Kind::AdditionalTools | Kind::ToolSearchOutput));
        let tools = self.tools.as_ref().filter(|_| adds).map_or_else(|| Ok(Vec::new()), Vec::deserialize);
        tools.map_err(|error| Error::invalid("input", format!("has an item whose `tools` are not valid: {error}")))
    }

    /// `item` is where the request has it.
    fn into_message(self, item: &str, toolbox: &Toolbox) -> Result<Option<Message>, Error> {
        let lacks = |field: &str| Error::invalid(format!("{item}.{field}"), "is required");
        let assistant = Message::new("assistant", "");
        let id = || self.call_id.clone().ok_or_else(|| lacks("call_id"));
        let name = || match &self.name {
            Some(name) => Ok(toolbox.name_of(self.namespace.as_deref(), name)),
            None => Err(lacks("name")),
        };
        let call =
            |id, name, arguments| Message { tool_calls: vec![ToolCall { id, name, arguments }], ..assistant.clone() };
        let result = |text: String| Message { tool_call_id: self.call_id.clone(), ..Message::new("tool", text) };
        Ok(Some(match self.r#type.unwrap_or(Kind::Message) {
            Kind::Message => {
                let role = match self.role.ok_or_else(|| lacks("role"))? {
                    Role::User => "user",
                    Role::Assistant => "assistant",
                    Role::System | Role::Developer => "system",
                };
                message_of(role, self.content.ok_or_else(|| lacks("content"))?, item)?
            }
            Kind::AgentMessage => message_of("user", self.content.ok_or_else(|| lacks("content"))?, item)?,
            Kind::Reasoning => {
                let sealed = self.encrypted_content.as_deref().and_then(unseal).map(TextOr::Text);
                let texts = [self.content, sealed, self.summary.map(TextOr::Other)].into_iter().flatten();
                let thoughts = texts.map(|text| message_of("assistant", text, item)).collect::<Result<Vec<_>, _>>()?;
                if thoughts.iter().any(|thought| !thought.images.is_empty()) {
                    return Err(Error::invalid(item, "is reasoning, which cannot have an image"));
                }
                Message { reasoning: thoughts.into_iter().map(|it| it.content).find(|it| !it.is_empty()), ..assistant }
            }
            Kind::FunctionCall => call(id()?, name()?, self.arguments.ok_or_else(|| lacks("arguments"))?),
            Kind::CustomToolCall => call(id()?, name()?, custom::arguments(self.input.ok_or_else(|| lacks("input"))?)),
            Kind::FunctionCallOutput => {
                let parts = result_parts(self.output.ok_or_else(|| lacks("output"))?, item)?;
                result(String::new()).with_parts(parts, BETWEEN_RESULTS)
            }
            // A search that OpenAI ran has no id.
            Kind::ToolSearchCall | Kind::ToolSearchOutput if self.call_id.is_none() => return Ok(None),
            Kind::ToolSearchCall => call(id()?, SEARCH.into(), self.arguments.unwrap_or_default()),
            Kind::ToolSearchOutput => result(found(&self.added_tools()?)),
            Kind::AdditionalTools | Kind::ConfigurationUpdate | Kind::WebSearchCall => return Ok(None),
            Kind::ItemReference => return Err(lacks("id")),
            Kind::CompactionTrigger => Message::new("user", ASK_FOR_SUMMARY),
            Kind::Compaction => {
                let foreign = || Error::invalid(item, "is a compaction that only its maker can read");
                let summary = self.encrypted_content.as_deref().and_then(unseal).ok_or_else(foreign)?;
                Message::new("user", format!("{BEFORE_SUMMARY}{summary}"))
            }
        }))
    }
}
