//! A call in Qwen3-Coder's tags, turned into JSON one argument at a time.

use std::mem::take;

use serde_json::{Value, json};

use crate::chat::tool::ToolSchemas;
use crate::chat::tool_format::{CALL_END, FUNCTION};

const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";
/// Either tag ends a call, since a model may forget the first.
const ENDS: [&str; 2] = ["</function>", CALL_END];
const LONGEST_TAG: usize = 256;

#[derive(Clone, Default)]
pub(super) struct XmlCall {
    /// The tag or the value that is being read.
    text: String,
    tool: Option<String>,
    /// The parameter whose value is being read.
    parameter: Option<String>,
    has_arguments: bool,
}

/// What a character completes.
pub(super) enum XmlEvent {
    Nothing,
    Tool(String),
    /// More of the arguments' JSON.
    Argument(String),
    End,
    /// The character is no part of the call.
    Past,
}

impl XmlCall {
    pub(super) fn is_call(&self) -> bool {
        self.tool.is_some()
    }

    pub(super) fn is_blank(&self) -> bool {
        !self.is_call() && self.text.is_empty()
    }

    /// What the arguments' JSON still lacks.
    pub(super) fn rest(&self) -> String {
        if self.has_arguments { "}" } else { "{}" }.into()
    }

    pub(super) fn push(&mut self, ch: char, tools: &ToolSchemas) -> XmlEvent {
        if self.parameter.is_none() && self.text.is_empty() && ch.is_whitespace() {
            return XmlEvent::Nothing;
        }
        self.text.push(ch);
        match (&self.tool, &self.parameter, self.text.strip_suffix(PARAMETER_END)) {
            (Some(tool), Some(name), Some(value)) => {
                let before = if self.has_arguments { ", " } else { "{" };
                let argument = format!("{before}{}: {}", json!(name), typed(value, &tools[tool][name]));
                (self.text, self.parameter, self.has_arguments) = (String::new(), None, true);
                XmlEvent::Argument(argument)
            }
            (_, Some(_), _) => XmlEvent::Nothing,
            (_, None, _) => self.read_tag(tools),
        }
    }

    fn read_tag(&mut self, tools: &ToolSchemas) -> XmlEvent {
        let (opener, ends) = if self.is_call() { (PARAMETER, &ENDS[..]) } else { (FUNCTION, &[][..]) };
        let text = take(&mut self.text);
        match text.strip_prefix(opener).and_then(|rest| rest.strip_suffix('>')).map(str::to_owned) {
            Some(name) if self.is_call() => self.parameter = Some(name),
            Some(name) if tools.contains_key(&name) => return XmlEvent::Tool(self.tool.insert(name).clone()),
            None if ends.contains(&text.as_str()) => return XmlEvent::End,
            None if text.starts_with(opener) && text.len() < LONGEST_TAG => self.text = text,
            None if ends.iter().chain([&opener]).any(|tag| tag.starts_with(&text)) => self.text = text,
            _ => return XmlEvent::Past,
        }
        XmlEvent::Nothing
    }
}

/// A value stands on lines of its own, and a string has no quotes, so only its `schema` tells `"1"` from `1`.
fn typed(text: &str, schema: &Value) -> Value {
    let text = text.strip_prefix('\n').unwrap_or(text);
    let text = text.strip_suffix('\n').unwrap_or(text);
    // The template writes these as Python does.
    let value = match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        other => serde_json::from_str(other).ok(),
    };
    let is_meant = |value: &Value| !allows(schema, "string") || value.is_null() && allows(schema, "null");
    value.filter(is_meant).unwrap_or_else(|| text.into())
}

fn allows(schema: &Value, kind: &str) -> bool {
    let listed = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
    schema["type"] == kind
        || listed("type").any(|it| it == kind)
        || listed("anyOf").chain(listed("oneOf")).any(|option| allows(option, kind))
}
