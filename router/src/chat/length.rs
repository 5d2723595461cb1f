//! How long a chat is, before any work is spent on it.

use serde_json::{Map, Value};

use super::{Chat, Message};

/// What a template writes around a message.
const TURN_BYTES: usize = 16;
/// What it writes around a value of a schema or of a call's arguments.
const VALUE_BYTES: usize = 4;

impl Chat {
    /// About how many bytes its prompt will have.
    pub(crate) fn length(&self) -> usize {
        let tools: usize = self.tools.iter().map(|tool| of_object(tool.fields())).sum();
        self.messages.iter().map(of_message).sum::<usize>() + tools + of_object(&self.variables)
    }
}

fn of_message(message: &Message) -> usize {
    let optional = [&message.name, &message.reasoning, &message.tool_call_id].into_iter().flatten();
    let texts: usize = optional.chain([&message.role, &message.content]).map(String::len).sum();
    let calls = message.tool_calls.iter().map(|call| TURN_BYTES + call.name.len() + of_value(&call.arguments));
    TURN_BYTES + texts + calls.sum::<usize>()
}

fn of_object(fields: &Map<String, Value>) -> usize {
    fields.iter().map(|(key, value)| key.len() + of_value(value)).sum()
}

fn of_value(value: &Value) -> usize {
    VALUE_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(of_value).sum(),
            Value::Object(fields) => of_object(fields),
            _ => 0,
        }
}
