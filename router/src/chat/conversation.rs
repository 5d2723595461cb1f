//! A chat as its template gets it. What the template cannot write of tools, calls and results is written here.

use std::collections::HashMap;

use penstock_tokenizer::{Conversation, python_json};
use serde_json::{Value, json};

use super::tool_format::{CALL, CALL_END, ToolCallFormat};
use super::{Chat, Message, ToolCall};

impl Chat {
    /// Builds the input of the template with this source, and returns it with the format in which the model will call
    /// tools.
    pub(super) fn conversation(&self, template: &str, offers: bool) -> (ToolCallFormat, Conversation) {
        let taught = ToolCallFormat::of(template);
        let syntax = taught.unwrap_or(ToolCallFormat::Hermes);
        let mut messages = match taught.filter(|_| template.contains("tool_calls")) {
            None => calls_as_text(&self.messages),
            Some(ToolCallFormat::Llama) => one_call_a_turn(&self.messages),
            Some(_) => self.messages.clone(),
        };
        let mut tools: Vec<Value> = self.tools.iter().filter(|_| offers).map(|tool| tool.shown_to(template)).collect();
        if offers && taught.is_none() {
            describe(&std::mem::take(&mut tools), &mut messages, template);
        }
        let conversation = Conversation {
            messages: messages.iter().map(|message| message.for_template(syntax)).collect(),
            tools,
            variables: self.variables.clone(),
            is_open: self.open_message().is_some(),
            offers_tools: offers,
        };
        (syntax, conversation)
    }
}

impl Message {
    /// Templates ask whether a key is there, so an unused one is left out.
    fn for_template(&self, syntax: ToolCallFormat) -> Value {
        let call = |call: &ToolCall| {
            let function = json!({"name": call.name, "arguments": call.parsed_arguments()});
            json!({"id": syntax.fit_id(&call.id), "type": "function", "function": function})
        };
        let needs_id = self.role == "tool" && syntax.is_mistral();
        let fields = [
            ("role", Some(self.role.as_str().into())),
            ("content", Some(self.content.as_str().into())),
            ("name", self.name.as_deref().map(Value::from)),
            ("reasoning_content", self.reasoning.as_deref().map(Value::from)),
            ("tool_calls", (!self.tool_calls.is_empty()).then(|| self.tool_calls.iter().map(call).collect())),
            (
                "tool_call_id",
                self.tool_call_id.as_deref().or(needs_id.then_some("")).map(|id| syntax.fit_id(id).into()),
            ),
        ];
        fields.into_iter().filter_map(|(key, value): (&str, Option<Value>)| Some((key, value?))).collect()
    }
}

/// Writes calls and results as text in the Hermes format. Results share one turn with what the user says next, since
/// many templates want turns to alternate.
fn calls_as_text(messages: &[Message]) -> Vec<Message> {
    let (mut turns, mut after_result) = (Vec::<Message>::new(), false);
    for message in messages {
        let is_result = message.role == "tool";
        let mut turn = match is_result {
            true => Message::new("user", format!("<tool_response>\n{}\n</tool_response>", message.content)),
            false => message.clone(),
        };
        for call in std::mem::take(&mut turn.tool_calls) {
            let call = python_json(&json!({"name": call.name, "arguments": call.parsed_arguments()}));
            turn.append("\n", &format!("{CALL}\n{call}\n{CALL_END}"));
        }
        match turns.last_mut() {
            Some(results) if after_result && turn.role == "user" => results.append("\n", &turn.content),
            _ => turns.push(turn),
        }
        after_result = is_result;
    }
    turns
}

/// Llama's templates refuse a turn with several calls, so each gets its own, followed by its result.
fn one_call_a_turn(messages: &[Message]) -> Vec<Message> {
    let mut turns = Vec::new();
    for group in messages.chunk_by(|_, next| next.role == "tool") {
        let (asking, results) = (&group[0], &group[1..]);
        if asking.tool_calls.len() < 2 {
            turns.extend_from_slice(group);
            continue;
        }
        let mut indexes: HashMap<_, _> = results.iter().map(|result| result.tool_call_id.as_ref()).zip(0..).collect();
        let mut results: Vec<_> = results.iter().cloned().map(Some).collect();
        let mut turn = Message { tool_calls: Vec::new(), ..asking.clone() };
        for call in &asking.tool_calls {
            turn.tool_calls.push(call.clone());
            turns.push(std::mem::replace(&mut turn, Message::new("assistant", "")));
            turns.extend(indexes.remove(&Some(&call.id)).and_then(|index: usize| results[index].take()));
        }
        turns.extend(results.into_iter().flatten());
    }
    turns
}

/// Describes the tools in the system message, or in the user's first message if the template takes no system message.
fn describe(tools: &[Value], messages: &mut Vec<Message>, template: &str) {
    let tools: Vec<String> = tools.iter().map(python_json).collect();
    let description = format!(
        "These functions are at your disposal:\n<tools>\n{}\n</tools>\n\nTo call one, write this, once for each call:\n\
         {CALL}\n{{\"name\": <its name>, \"arguments\": <a JSON object>}}\n{CALL_END}\n\
         Its result comes back inside <tool_response></tool_response>. If no function helps, answer in words.",
        tools.join("\n")
    );
    let refuses_system = template.contains("System role not supported")
        || !template.contains("system") && (template.contains("'user'") || template.contains("\"user\""));
    match messages.first_mut() {
        Some(first) if first.role == "system" => first.append("\n\n", &description),
        Some(first) if refuses_system => first.content = format!("{description}\n\n{}", first.content),
        _ => messages.insert(0, Message::new("system", description)),
    }
}
