//! A request to the Responses API, as a chat and its settings.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::history::{History, Record};
use super::input::{self, Item, Reasoning};
use super::store::OwnStore;
use super::tools::{Tool, ToolName, Toolbox};
use crate::chat::{self, Chat};
use crate::error::Error;
use crate::grammar::Format;
use crate::http::{Body, TextOr};
use crate::service::{ApiRules, SamplingParams, Settings};

/// The fields that name something which only OpenAI keeps.
const HOSTED: &[&str] = &["conversation", "background", "prompt"];

#[derive(Deserialize, ToSchema)]
#[schema(as = ResponseBody)]
pub(crate) struct ResponsesBody {
    #[serde(flatten)]
    pub(super) prompt: Prompt,
    #[serde(flatten)]
    pub(super) options: Options,
    #[serde(flatten)]
    pub(super) params: SamplingParams,
}

/// All that the model reads.
#[derive(Deserialize, ToSchema)]
#[schema(as = ResponsePrompt)]
pub(crate) struct Prompt {
    /// A user's message, or a conversation. A last message from the assistant is continued.
    #[schema(inline)]
    input: Option<TextOr<Vec<Item>>>,
    /// A stored response, whose input and output go before `input`. Its `instructions` and `tools` do not carry over.
    previous_response_id: Option<String>,
    /// A system message to go first.
    instructions: Option<String>,
    tools: Option<Vec<Tool>>,
    /// `auto`, `none`, `required`, or an object.
    #[schema(inline)]
    tool_choice: Option<TextOr<ToolChoice>>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<Reasoning>,
    /// More variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = ResponseOptions)]
pub(super) struct Options {
    /// A model or an adapter of /v1/models. A server of one model without adapters answers any name.
    pub(super) model: Option<String>,
    pub(super) stream: Option<bool>,
    /// Whether the response is kept in memory, to be read again or gone on from. By default it is.
    store: Option<bool>,
    text: Option<TextOptions>,
    /// `message.output_text.logprobs` and `reasoning.encrypted_content` add those. Other values have nothing to add.
    include: Option<Vec<String>>,
    top_logprobs: Option<usize>,
    /// It only comes back in the reply.
    #[serde(rename = "metadata")]
    _metadata: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = ResponseTextOptions)]
struct TextOptions {
    format: Option<Format>,
}

/// One tool that must be called, or with the type `allowed_tools` those that the model is shown.
#[derive(Deserialize, ToSchema)]
#[schema(as = ResponseToolChoice)]
struct ToolChoice {
    #[serde(flatten)]
    tool: ToolName,
    /// `auto` or `required`.
    mode: Option<String>,
    tools: Option<Vec<ToolName>>,
}

/// A prompt as a chat, with what its response needs to know of it.
pub(super) struct Translated {
    pub(super) chat: Chat,
    pub(super) toolbox: Toolbox,
    pub(super) record: Record,
    /// Whether the model is asked for a summary, which is then the response's `compaction`.
    pub(super) compacts: bool,
}

impl ResponsesBody {
    pub(super) fn read(body: &Body) -> Result<Self, Error> {
        let prompt = Prompt::read(body)?;
        let params = body.params(&["tools", "top_logprobs"])?;
        Ok(Self { prompt, options: body.parse()?, params })
    }
}

impl Prompt {
    pub(super) fn read(body: &Body) -> Result<Self, Error> {
        body.require_objects(&["reasoning", "text"])?;
        let Some(field) = body.first_on(HOSTED) else { return body.parse() };
        let instead = match field {
            "background" => "wait for the response, or stream it",
            "prompt" => "send the prompt's text as `instructions` or `input`",
            _ => "use `previous_response_id`, or send the whole conversation as `input`",
        };
        Err(Error::invalid(field, format!("is not supported; {instead}")))
    }

    /// `body` is what it was read from.
    pub(super) fn translate(self, body: &Body, store: &OwnStore) -> Result<Translated, Error> {
        let previous = self.previous_response_id.as_deref().filter(|id| !id.is_empty());
        let History { earlier, input, mut record } = History::gather(previous, self.input, body, store)?;
        let added = earlier.iter().chain(&input).map(Item::added_tools).collect::<Result<Vec<_>, _>>()?;
        let (toolbox, tools) = Toolbox::new(self.tools.unwrap_or_default(), added.concat())?;
        let compacts = input.iter().any(Item::asks_for_compaction);
        if compacts {
            record.forget_history();
        }
        let reasoning = earlier.iter().chain(&input).rev().find_map(|item| item.reasoning.clone()).or(self.reasoning);
        let mut chat = Chat {
            messages: input::translate(self.instructions, earlier, input, &toolbox)?,
            tools,
            single_call: self.parallel_tool_calls == Some(false),
            variables: self.chat_template_kwargs.unwrap_or_default(),
            ..Chat::default()
        };
        chat.tool_choice = match self.tool_choice {
            _ if compacts => chat::ToolChoice::None,
            None => chat::ToolChoice::Auto,
            Some(TextOr::Text(mode)) => choice_of("tool_choice", &mode)?,
            Some(TextOr::Other(ToolChoice { tool, mode, tools })) if tool.r#type == "allowed_tools" => {
                let allowed =
                    toolbox.names_of(&tools.ok_or_else(|| Error::invalid("tool_choice.tools", "is required"))?);
                chat.allow_only(&allowed.iter().map(String::as_str).collect())?;
                choice_of("tool_choice.mode", &mode.unwrap_or_default())?
            }
            Some(TextOr::Other(ToolChoice { tool, .. })) => {
                let hosted = format!("demands a tool of the type {:?}, which this server cannot run", tool.r#type);
                let mut names = Vec::from_iter(toolbox.names_of(&[tool]));
                match names.len() {
                    0 => return Err(Error::invalid("tool_choice", hosted)),
                    1 => chat::ToolChoice::Named(names.remove(0)),
                    _ => chat
                        .allow_only(&names.iter().map(String::as_str).collect())
                        .map(|()| chat::ToolChoice::Required)?,
                }
            }
        };
        chat.set_effort(reasoning.and_then(|reasoning| reasoning.effort).as_deref());
        Ok(Translated { chat, toolbox, record, compacts })
    }
}

fn choice_of(field: &str, mode: &str) -> Result<chat::ToolChoice, Error> {
    let unknown = || Error::invalid(field, format!("must be `auto`, `none` or `required`. Given: {mode:?}"));
    chat::ToolChoice::of_mode(mode).ok_or_else(unknown)
}

impl Options {
    pub(super) fn includes(&self, what: &str) -> bool {
        self.include.iter().flatten().any(|wanted| wanted == what)
    }

    pub(super) fn wants_logprobs(&self) -> bool {
        self.top_logprobs.is_some_and(|top| top > 0) || self.includes("message.output_text.logprobs")
    }

    pub(super) fn stores(&self, store: &OwnStore) -> Result<bool, Error> {
        if self.store == Some(true) && !store.is_on() {
            let reason = "must be false, since no responses are stored in a batch or with --response-store-bytes 0";
            return Err(Error::invalid("store", reason));
        }
        Ok(self.store.unwrap_or(store.is_on()))
    }

    pub(super) fn settings(&self, params: SamplingParams) -> Result<Settings, Error> {
        let format = self.text.as_ref().and_then(|text| text.format.as_ref());
        let usual = Settings::new(params, "input", "max_output_tokens");
        Ok(Settings {
            rules: ApiRules { clips_any_length: true, ..usual.rules },
            logprobs_before_cuts: self.wants_logprobs(),
            top: self.top_logprobs.unwrap_or(0),
            constraint: format.map(|format| format.constraint("text.format")).transpose()?.flatten(),
            ..usual
        })
    }
}
