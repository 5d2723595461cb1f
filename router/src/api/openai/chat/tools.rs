//! The fields of a request that offer tools, in OpenAI's forms and in TGI's.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::chat::{Chat, Tool, ToolChoice};
use crate::error::Error;

#[derive(Deserialize, ToSchema)]
pub(super) struct ToolOptions {
    tools: Option<Vec<ChatTool>>,
    tool_choice: Option<ChatToolChoice>,
    /// If false, a reply ends after its first call.
    parallel_tool_calls: Option<bool>,
    /// Text to add to the last message when tools are offered.
    tool_prompt: Option<String>,
    #[schema(ignore)]
    function_call: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct ChatTool {
    /// Only `function`.
    r#type: Option<String>,
    /// Its `name`, and optionally a `description`, a JSON Schema as `parameters` (or `arguments`), and `strict`.
    function: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected `none`, `auto`, `required`, a function, or `allowed_tools`")]
enum ChatToolChoice {
    /// `none`, `auto`, `required`, or a function's name.
    Word(String),
    Function {
        function: FunctionName,
    },
    Allowed {
        allowed_tools: AllowedTools,
    },
    Name(FunctionName),
}

#[derive(Deserialize, ToSchema)]
struct FunctionName {
    name: String,
}

#[derive(Deserialize, ToSchema)]
struct AllowedTools {
    /// `auto` or `required`.
    mode: String,
    tools: Vec<AllowedTool>,
}

#[derive(Deserialize, ToSchema)]
struct AllowedTool {
    function: FunctionName,
}

impl ToolOptions {
    pub(super) fn add_to(self, mut chat: Chat) -> Result<Chat, Error> {
        if self.function_call.is_some_and(|choice| choice != "none" && choice != "auto") {
            return Err(Error::invalid("function_call", "is not supported; use `tools` and `tool_choice`"));
        }
        for (index, tool) in self.tools.into_iter().flatten().enumerate() {
            let mut function = only_function(&format!("tools[{index}]"), tool.r#type, tool.function)?;
            if let Some(schema) = function.shift_remove("arguments").filter(|schema| !schema.is_null()) {
                function.insert("parameters".into(), schema);
            }
            chat.tools.push(Tool::of(function));
        }
        chat.single_call = self.parallel_tool_calls == Some(false);
        chat.tool_choice = match self.tool_choice {
            None => ToolChoice::Auto,
            Some(ChatToolChoice::Word(word)) => ToolChoice::of_mode(&word).unwrap_or(ToolChoice::Named(word)),
            Some(ChatToolChoice::Function { function } | ChatToolChoice::Name(function)) => {
                ToolChoice::Named(function.name)
            }
            Some(ChatToolChoice::Allowed { allowed_tools: AllowedTools { mode: word, tools } }) => {
                chat.allow_only(&tools.iter().map(|tool| tool.function.name.as_str()).collect::<HashSet<_>>())?;
                let unknown = || Error::invalid("tool_choice", "must have the `mode` auto or required");
                ToolChoice::of_mode(&word).ok_or_else(unknown)?
            }
        };
        let offers = !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None;
        let text = self.tool_prompt.filter(|text| offers && !text.is_empty());
        if let (Some(text), Some(last)) = (text, chat.messages.last_mut()) {
            last.content.extend(["\n", &text]);
        }
        Ok(chat)
    }
}

/// The `function` of a tool or a call, which `field` has with this `type`.
pub(super) fn only_function<T>(field: &str, r#type: Option<String>, function: Option<T>) -> Result<T, Error> {
    match r#type.filter(|kind| kind != "function") {
        Some(kind) => Err(Error::invalid(format!("{field}.type"), format!("can only be function. Given: {kind:?}"))),
        None => function.ok_or_else(|| Error::invalid(format!("{field}.function"), "is required")),
    }
}
