//! A chat as its template gets it.

use std::collections::HashMap;

use penstock_tokenizer::{Conversation, python_json};
use serde_json::{Map, Value, json};

use super::traits::{PastThought, Traits};
use super::turns::arrange;
use crate::chat::format::{Arguments, Ids, ToolCallFormat};
use crate::chat::{Chat, ContentPart, Message, ToolCall};
use crate::images::ImageSource;

impl Chat {
    /// Builds the input of the template with these traits and this source.
    pub(in crate::chat) fn conversation(&self, traits: &Traits, source: &str, offers: bool) -> Conversation {
        let mut tools: Vec<Value> = self.tools.iter().filter(|_| offers).map(|tool| tool.shown_to(source)).collect();
        let description = (offers && !traits.shows_tools).then(|| describe(&std::mem::take(&mut tools), traits));
        let mut messages = arrange(self.messages.clone(), traits, description);
        fit_ids(&mut messages, traits.format.ids);
        let is_open = self.open_message().is_some();
        // Only text can be continued, so an open message cannot have its thought in a part.
        if let Some(open) = messages.last_mut().filter(|_| is_open && traits.thought == PastThought::Part) {
            open.reasoning = None;
        }
        let mut variables = self.variables.clone();
        // DeepSeek's and Granite's templates have this name for the switch.
        if let Some(enabled) = self.variables.get("enable_thinking").filter(|_| !source.contains("enable_thinking"))
            && ["if thinking", "if not thinking"].iter().any(|test| source.contains(test))
        {
            variables.entry("thinking").or_insert(enabled.clone());
        }
        Conversation {
            messages: messages.into_iter().map(|message| message.for_template(traits)).collect(),
            tools,
            variables,
            is_open,
            offers_tools: offers,
            markers: self.markers(traits),
        }
    }

    /// Its images, in the order in which the template with these traits meets them.
    pub(in crate::chat) fn arranged_images(&self, traits: &Traits) -> Vec<ImageSource> {
        let messages = arrange(self.messages.clone(), traits, None);
        messages.into_iter().flat_map(|message| message.images).map(|image| image.source).collect()
    }

    /// Lists the texts whose special tokens an assistant's message may hold, since the model or this server put them
    /// there. None of them begins or ends a turn.
    fn markers(&self, traits: &Traits) -> Vec<&'static str> {
        let thought = traits.reasoning.filter(|format| format.channels.is_none());
        let mut markers = Vec::from_iter(thought.into_iter().flat_map(|format| [format.open, format.close]));
        if traits.calls.is_none() && self.messages.iter().any(|message| !message.tool_calls.is_empty()) {
            markers.extend(traits.format.texts().into_iter().filter(|text| Some(*text) != traits.format.stop));
        }
        markers
    }
}

impl Message {
    /// Templates ask whether a key is there, so an unused one is left out.
    fn for_template(mut self, traits: &Traits) -> Value {
        let has_calls = !self.tool_calls.is_empty();
        if let Some(thought) = self.reasoning.as_mut().filter(|_| has_calls && !traits.thought_beside_text)
            && !self.content.is_empty()
            && self.images.is_empty()
        {
            thought.extend(["\n\n", &std::mem::take(&mut self.content)]);
        }
        let call = |call: ToolCall| {
            let arguments = Value::from(call.parsed_arguments());
            let as_string = traits.calls.is_some_and(|way| way.as_string);
            let arguments = if as_string { python_json(&arguments).into() } else { arguments };
            json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
        };
        let part = |part| match part {
            ContentPart::Text(text) => json!({"type": "text", "text": text}),
            ContentPart::Image(_) => json!({"type": "image"}),
        };
        let content = match &self.reasoning {
            _ if !self.images.is_empty() => self.parts().into_iter().map(part).collect(),
            _ if has_calls && traits.calls.is_some_and(|way| way.without_content) => Value::Null,
            Some(thought) if traits.thought == PastThought::Part => {
                json!([{"type": "thinking", "thinking": thought}, {"type": "text", "text": self.content}])
            }
            _ => self.content.into(),
        };
        let thought = if let PastThought::Field(field) = traits.thought { field } else { "reasoning_content" };
        let role = traits.result_role.filter(|_| self.role == "tool").unwrap_or(&self.role);
        let fields = [
            ("role", Some(role.into())),
            ("content", Some(content)),
            ("name", self.name.map(Value::from)),
            (thought, self.reasoning.map(Value::from)),
            ("tool_calls", has_calls.then(|| self.tool_calls.into_iter().map(call).collect())),
            ("tool_call_id", self.tool_call_id.map(Value::from)),
        ];
        fields.into_iter().filter_map(|(key, value): (&str, Option<Value>)| Some((key, value?))).collect()
    }
}

/// Gives each call an id that the template accepts, and its result the same.
fn fit_ids(messages: &mut [Message], ids: Ids) {
    let (mut fitted, mut count) = (HashMap::new(), 0);
    for message in messages.iter_mut().filter(|_| ids != Ids::Any) {
        for call in &mut message.tool_calls {
            let id = ids.fit(&call.id, &call.name, count);
            fitted.insert(std::mem::replace(&mut call.id, id.clone()), id);
            count += 1;
        }
        if message.role == "tool" {
            let id = message.tool_call_id.take().unwrap_or_default();
            message.tool_call_id = Some(fitted.get(&id).cloned().unwrap_or_else(|| ids.fit(&id, "unknown", count)));
        }
    }
}

/// Describes the tools, and how to call them, for a template that does not.
fn describe(tools: &[Value], traits: &Traits) -> String {
    let tools: Vec<String> = tools.iter().map(python_json).collect();
    let result = match traits.result_role {
        Some(_) => "",
        None => "Its result comes back inside <tool_response></tool_response>. ",
    };
    format!(
        "These functions are at your disposal:\n<tools>\n{}\n</tools>\n\nTo call one, write this, once for each call:\n\
         {}\n{result}If no function helps, answer in words.",
        tools.join("\n"),
        example(&traits.format)
    )
}

fn example(format: &ToolCallFormat) -> String {
    match format.arguments {
        Arguments::Envelope(_) => {
            let head = format.head(format.call, "<its name>", "0").replace("\"<its name>\"", "<its name>");
            format!("{}{head}<a JSON object>}}{}{}", format.open, format.end, format.close)
        }
        _ => format.write(&[("function_name", Map::from_iter([("argument_name".into(), "value".into())]))]),
    }
}
