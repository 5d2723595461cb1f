//! Upper bounds on the memory that work takes.

use serde_json::Value;

/// A parsed value takes 72 bytes, and a key 32, in a list that has room to grow.
pub(crate) const VALUE_BYTES: usize = 100;
/// The memory that tokenizing takes for each byte of a text.
const TOKENIZING_COST: usize = 256;

/// The memory for rendering and tokenizing texts of these `lengths`, one after another.
pub(crate) fn tokenizing(lengths: impl IntoIterator<Item = usize>) -> usize {
    let (longest, all) = lengths.into_iter().fold((0, 0), |(longest, all), length| (length.max(longest), all + length));
    TOKENIZING_COST * (longest + (all - longest) / 8)
}

/// The memory for turning so many tokens into text, or for a reply that lists each with its text and its place.
pub(crate) fn detokenizing(tokens: usize) -> usize {
    200 * tokens
}

/// The memory for parsing so many bytes of unknown shape.
pub(crate) fn parsing(bytes: usize) -> usize {
    64 * bytes
}

/// The memory of a parsed `value`.
pub(crate) fn json(value: &Value) -> usize {
    VALUE_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(json).sum(),
            Value::Object(fields) => fields.iter().map(|(key, value)| VALUE_BYTES + key.len() + json(value)).sum(),
            _ => 0,
        }
}
