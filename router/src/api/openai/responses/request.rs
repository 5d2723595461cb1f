//! A request to the Responses API, as a chat and its settings.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::input::{self, Item};
use crate::chat::{self, Chat};
use crate::error::Error;
use crate::grammar::Format;
use crate::http::{Body, TextOr};
use crate::service::{SamplingParams, Settings};

/// The fields that need something to be kept between requests.
const STATEFUL: &[&str] = &["previous_response_id", "conversation", "background", "store", "prompt"];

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
    input: TextOr<Vec<Item>>,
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
    /// Any name is answered by the one model that the server has.
    pub(super) model: Option<String>,
    pub(super) stream: Option<bool>,
    text: Option<TextOptions>,
    /// `message.output_text.logprobs` asks for logprobs. The other values have nothing to add.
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

#[derive(Deserialize, Serialize, ToSchema)]
#[schema(as = ResponseReasoning)]
pub(super) struct Reasoning {
    /// The chat template's `reasoning_effort`. Its `enable_thinking` is whether this is other than `none`.
    effort: Option<String>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = ResponseTool)]
pub(super) enum Tool {
    Function {
        name: String,
        description: Option<String>,
        #[schema(value_type = Option<Object>)]
        parameters: Option<Value>,
        strict: Option<bool>,
    },
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = ResponseToolChoice)]
pub(super) enum ToolChoice {
    Function {
        name: String,
    },
    /// The model is shown only these of the tools. `mode` is `auto` or `required`.
    AllowedTools {
        mode: String,
        tools: Vec<Tool>,
    },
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
        let reason = "is not supported, since this server stores nothing; send the whole conversation as `input`";
        body.first_on(STATEFUL).map_or_else(|| body.parse(), |field| Err(Error::invalid(field, reason)))
    }

    pub(super) fn into_chat(self) -> Result<Chat, Error> {
        let tool = |Tool::Function { name, description, parameters, strict }| {
            chat::Tool::new(name, description, parameters, strict == Some(true))
        };
        let mut tools: Vec<_> = self.tools.into_iter().flatten().map(tool).collect();
        let tool_choice = match self.tool_choice {
            None => chat::ToolChoice::Auto,
            Some(TextOr::Text(mode)) => choice_of("tool_choice", &mode)?,
            Some(TextOr::Other(ToolChoice::Function { name })) => chat::ToolChoice::Named(name),
            Some(TextOr::Other(ToolChoice::AllowedTools { mode, tools: allowed })) => {
                let allowed: HashSet<String> = allowed.into_iter().map(|Tool::Function { name, .. }| name).collect();
                tools.retain(|tool| allowed.contains(tool.name()));
                if tools.len() < allowed.len() {
                    return Err(Error::invalid("tool_choice.tools", "must all be among the `tools`"));
                }
                choice_of("tool_choice.mode", &mode)?
            }
        };
        let mut chat = Chat {
            messages: input::translate(self.instructions, self.input)?,
            tools,
            tool_choice,
            single_call: self.parallel_tool_calls == Some(false),
            variables: self.chat_template_kwargs.unwrap_or_default(),
            continues: None,
        };
        chat.set_effort(self.reasoning.and_then(|reasoning| reasoning.effort).as_deref());
        Ok(chat)
    }
}

fn choice_of(field: &str, mode: &str) -> Result<chat::ToolChoice, Error> {
    let unknown = || Error::invalid(field, format!("must be `auto`, `none` or `required`. Given: {mode:?}"));
    chat::ToolChoice::of_mode(mode).ok_or_else(unknown)
}

impl Options {
    pub(super) fn wants_logprobs(&self) -> bool {
        self.top_logprobs.is_some_and(|top| top > 0)
            || self.include.iter().flatten().any(|wanted| wanted == "message.output_text.logprobs")
    }

    pub(super) fn settings(&self, params: SamplingParams) -> Result<Settings, Error> {
        let format = self.text.as_ref().and_then(|text| text.format.as_ref());
        Ok(Settings {
            logprobs_before_cuts: self.wants_logprobs(),
            top: self.top_logprobs.unwrap_or(0),
            constraint: format.map(|format| format.constraint("text.format")).transpose()?.flatten(),
            ..Settings::new(params, "input", "max_output_tokens")
        })
    }
}
