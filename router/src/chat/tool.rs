//! The functions that a request offers, and the calls that were made of them.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::parser::completed_object;

const LONGEST_NAME: usize = 128;

/// The tools that may be called, by their names.
pub(super) type ToolSchemas = BTreeMap<String, ToolSchema>;

/// What a parser knows of a tool.
pub(super) struct ToolSchema {
    pub(super) schema: Value,
    pub(super) is_strict: bool,
}

/// A function in OpenAI's form. The prompt shows its keys in their order, as transformers would.
#[derive(Clone)]
pub(crate) struct Tool(
    Map<String, Value>,
    /// The regex that its one argument, a string, must match. The prompt does not show it.
    Option<String>,
);

#[derive(Clone, Default, PartialEq)]
pub(crate) enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
}

impl ToolChoice {
    /// Reads one of OpenAI's words for a choice that names no tool.
    pub(crate) fn of_mode(mode: &str) -> Option<Self> {
        match mode {
            "none" => Some(Self::None),
            "auto" => Some(Self::Auto),
            "required" => Some(Self::Required),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub(crate) struct ToolCall {
    pub(crate) id: String,
    pub(crate) name: String,
    /// An object, or its JSON as a string.
    pub(crate) arguments: Value,
}

impl Tool {
    /// `parameters` is a JSON Schema. The calls of a `strict` tool keep to it also where the model is free not to call.
    pub(crate) fn new(name: String, description: Option<String>, parameters: Option<Value>, strict: bool) -> Self {
        let fields = [
            ("name", Some(name.into())),
            ("description", description.map(Value::from)),
            ("parameters", parameters),
            ("strict", strict.then_some(true.into())),
        ];
        Self::of(fields.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect())
    }

    pub(crate) fn of(mut function: Map<String, Value>) -> Self {
        function.retain(|_, value| !value.is_null());
        Self(function, None)
    }

    /// Makes a tool that has one string argument strict, and keeps that string to a `regex`.
    pub(crate) fn matching(self, regex: String) -> Self {
        Self(self.0, Some(regex))
    }

    pub(super) fn regex(&self) -> Option<&str> {
        self.1.as_deref()
    }

    pub(super) fn fields(&self) -> &Map<String, Value> {
        &self.0
    }

    pub(crate) fn name(&self) -> &str {
        self.0.get("name").and_then(Value::as_str).unwrap_or_default()
    }

    pub(super) fn is_strict(&self) -> bool {
        self.1.is_some() || self.0.get("strict").is_some_and(|strict| *strict == true)
    }

    /// The schema of its arguments, which are an object whether or not it says so.
    pub(super) fn schema(&self) -> Value {
        let mut schema = self.0.get("parameters").cloned().unwrap_or_else(|| json!({"additionalProperties": false}));
        schema["type"] = "object".into();
        // Left open, a small model makes up more arguments until its length ends, and the function would take none.
        if only_lists_properties(&schema) {
            schema["additionalProperties"] = false.into();
        }
        schema
    }

    /// Returns the tool as a template gets it. A template that reads an optional field by name would fail without it.
    pub(super) fn shown_to(&self, template: &str) -> Value {
        let mut function = self.0.clone();
        if template.contains(".description") {
            function.entry("description").or_insert("".into());
        }
        if template.contains(".parameters") {
            function.entry("parameters").or_insert(json!({"type": "object", "properties": {}}));
        }
        json!({"type": "function", "function": function})
    }

    /// Says what is wrong with the tool, in words that follow its field's name.
    pub(super) fn fault(&self) -> Option<String> {
        let is_plain = |ch: char| !ch.is_control() && !"\"\\{}[]<>".contains(ch);
        let is_object =
            |kind: &Value| kind == "object" || kind.as_array().is_some_and(|it| it.contains(&"object".into()));
        let name = self.name();
        if name.is_empty() || name.len() > LONGEST_NAME || name.trim() != name || !name.chars().all(is_plain) {
            return Some(format!(
                "needs a `name` of 1 to {LONGEST_NAME} bytes, without quotes or brackets. Given: {name:?}"
            ));
        }
        let schema = self.0.get("parameters")?;
        (!schema.is_object() || self.is_strict() && !schema.get("type").is_none_or(is_object))
            .then(|| "must have the JSON Schema of an object for its arguments".into())
    }
}

impl ToolCall {
    /// Returns the arguments as an object, which templates expect. Those of a call that was cut off are closed where
    /// they end, and anything else becomes the value of one argument.
    pub(super) fn parsed_arguments(&self) -> Map<String, Value> {
        let object = match &self.arguments {
            Value::Object(object) => Some(object.clone()),
            Value::String(text) if !["", "null"].contains(&text.trim()) => {
                serde_json::from_str(text).ok().or_else(|| completed_object(text))
            }
            Value::String(_) | Value::Null => Some(Map::new()),
            _ => None,
        };
        object.unwrap_or_else(|| Map::from_iter([("arguments".into(), self.arguments.clone())]))
    }
}

fn only_lists_properties(schema: &Value) -> bool {
    const PLAIN: [&str; 8] =
        ["type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"];
    let (Some(keywords), Some(properties)) = (schema.as_object(), schema["properties"].as_object()) else {
        return false;
    };
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    keywords.keys().all(|keyword| PLAIN.contains(&keyword.as_str()))
        && required.all(|name| properties.contains_key(name))
}
