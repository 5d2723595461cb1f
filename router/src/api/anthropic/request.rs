//! An Anthropic request, as a chat and its settings.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::context::ContextManagement;
use super::tools::{self, Tool};
use super::turns::{TextBlock, Translated, Turn, translate};
use crate::chat::{self, Chat};
use crate::error::{Error, require};
use crate::grammar::{Constraint, Format};
use crate::http::{Body, TextOr};
use crate::service::{ApiRules, SamplingParams, Settings};

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicBody)]
pub(crate) struct MessagesBody {
    #[serde(flatten)]
    pub(super) prompt: Prompt,
    #[serde(flatten)]
    pub(super) options: Options,
    #[serde(flatten)]
    pub(super) params: SamplingParams,
}

/// All that the model reads.
#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicPrompt)]
pub(crate) struct Prompt {
    /// A last message from the assistant is continued.
    #[schema(min_items = 1)]
    messages: Vec<Turn>,
    #[schema(inline)]
    system: Option<TextOr<Vec<TextBlock>>>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    context_management: Option<ContextManagement>,
    /// More variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicOptions)]
pub(super) struct Options {
    /// A model or an adapter of /v1/models. A server of one model without adapters answers any name.
    pub(super) model: Option<String>,
    pub(super) stream: Option<bool>,
    /// The older place of `output_config.format`.
    output_format: Option<Format>,
}

#[derive(Default, Deserialize, ToSchema)]
#[schema(as = AnthropicToolChoice)]
struct ToolChoice {
    r#type: ToolChoiceKind,
    /// The tool's name, where the type is `tool`.
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = AnthropicToolChoiceKind)]
enum ToolChoiceKind {
    #[default]
    Auto,
    Any,
    Tool,
    None,
}

/// It sets the chat template's `enable_thinking`, which is false without it.
#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicThinking)]
struct Thinking {
    r#type: ThinkingKind,
    /// A thought that reaches this many tokens is closed, and the answer follows.
    budget_tokens: Option<u32>,
    /// With `omitted`, thinking blocks come without their text.
    display: Option<String>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = AnthropicThinkingKind)]
enum ThinkingKind {
    Enabled,
    Adaptive,
    BetweenTools,
    Disabled,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = AnthropicOutputConfig)]
struct OutputConfig {
    format: Option<Format>,
    /// The chat template's `reasoning_effort`.
    effort: Option<String>,
}

impl MessagesBody {
    pub(super) fn read(body: &Body) -> Result<Self, Error> {
        let params = body.params(&["context_management", "tools"])?;
        Ok(Self { prompt: Prompt::read(body)?, options: body.parse()?, params })
    }
}

impl Prompt {
    pub(super) fn read(body: &Body) -> Result<Self, Error> {
        body.require_objects(&["context_management", "output_config", "thinking", "tool_choice"])?;
        body.parse()
    }

    pub(super) fn hides_thinking(&self) -> bool {
        self.thinking.as_ref().is_some_and(|thinking| thinking.display.as_deref() == Some("omitted"))
    }

    pub(super) fn into_chat(self) -> Result<Chat, Error> {
        require("messages", Some(self.messages.len()), 1.., "at least 1 message")?;
        let ToolChoice { r#type: kind, name, disable_parallel_tool_use } = self.tool_choice.unwrap_or_default();
        let Translated { mut messages, changes, effort } = translate(self.system, self.messages)?;
        self.context_management.map(|management| management.apply(&mut messages)).transpose()?;
        let tools = tools::after(changes, self.tools.unwrap_or_default());
        tools.iter().try_for_each(Tool::check)?;
        let (tools, hosted): (Vec<_>, Vec<_>) = tools.into_iter().partition(Tool::is_function);
        let tool_choice = match (kind, name) {
            (ToolChoiceKind::Tool, Some(name)) if hosted.iter().any(|tool| tool.name == name) => {
                return Err(Error::invalid("tool_choice", format!("demands {name:?}, which this server cannot run")));
            }
            (ToolChoiceKind::Auto, _) => chat::ToolChoice::Auto,
            (ToolChoiceKind::Any, _) => chat::ToolChoice::Required,
            (ToolChoiceKind::None, _) => chat::ToolChoice::None,
            (ToolChoiceKind::Tool, Some(name)) => chat::ToolChoice::Named(name),
            (ToolChoiceKind::Tool, None) => return Err(Error::invalid("tool_choice.name", "is required")),
        };
        let thinks = self.thinking.is_some_and(|thinking| thinking.r#type != ThinkingKind::Disabled);
        let mut variables = Map::from_iter([("enable_thinking".into(), thinks.into())]);
        let effort = effort.or(self.output_config.and_then(|config| config.effort));
        variables.extend(effort.map(|it| ("reasoning_effort".into(), it.into())));
        variables.extend(self.chat_template_kwargs.unwrap_or_default());
        Ok(Chat {
            messages,
            tools: tools.into_iter().map(Tool::into_function).collect(),
            tool_choice,
            single_call: disable_parallel_tool_use == Some(true),
            variables,
            continues: None,
        })
    }
}

impl Options {
    pub(super) fn into_settings(self, mut params: SamplingParams, prompt: &Prompt) -> Result<Settings, Error> {
        let budget = prompt.thinking.as_ref().and_then(|thinking| thinking.budget_tokens);
        params.thinking_token_budget = budget.map(i64::from).or(params.thinking_token_budget);
        let newer = prompt.output_config.as_ref().and_then(|config| config.format.as_ref());
        let newer = newer.map(|format| format.constraint("output_config.format")).transpose()?;
        let older = self.output_format.map(|format| format.constraint("output_format")).transpose()?;
        let (own_length, usual) = (params.max_tokens, Settings::new(params, "messages", "max_tokens"));
        Ok(Settings {
            max_new_tokens: own_length.or(usual.max_new_tokens),
            constraint: Constraint::only([newer, older].into_iter().flatten().flatten())?,
            rules: ApiRules { least_length: 0, clips_any_length: true, ..usual.rules },
            ..usual
        })
    }
}
