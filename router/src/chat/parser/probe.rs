//! Runs a parser by itself, for its tests and its fuzz target.

use serde_json::json;

use super::{ReplyParser, Until};
use crate::chat::part::Part;
use crate::chat::reasoning::Thinking;
use crate::chat::tool::ToolSchemas;
use crate::chat::tool_format::ToolCallFormat;
use crate::finish_reason::FinishReason;

pub(super) const FORMATS: [ToolCallFormat; 5] = [
    ToolCallFormat::Hermes,
    ToolCallFormat::Qwen3Coder,
    ToolCallFormat::Llama,
    ToolCallFormat::MistralList,
    ToolCallFormat::MistralNamed,
];

pub(super) fn offered() -> ToolSchemas {
    let properties = json!({"text": {"type": "string"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}});
    [("f".into(), properties), ("g".into(), json!(null))].into()
}

pub(super) fn whole_parts(
    mut parser: ReplyParser,
    pieces: &[&str],
    finish_reason: FinishReason,
) -> (Vec<Part>, FinishReason) {
    let mut parts = Vec::new();
    for piece in pieces {
        parser.read(piece, None).0.into_iter().for_each(|part| part.join(&mut parts));
    }
    let (last, told) = parser.read("", Some(finish_reason));
    last.into_iter().for_each(|part| part.join(&mut parts));
    (parts, told.unwrap_or(finish_reason))
}

/// A reply's parts, each as its kind and its text, and whether it ends as calls. The tools are `f` and `g`. `manner`
/// picks the syntax of a call, how thinking begins and what ends the reply, and the output goes on from `continued`.
pub fn read_reply(manner: u8, continued: &str, pieces: &[&str]) -> (Vec<(&'static str, String)>, bool) {
    let manner = usize::from(manner);
    let thinking = [Thinking::Never, Thinking::Maybe, Thinking::Begun, Thinking::Continued][manner / 5 % 4];
    let until = [Until::End, Until::FirstCall, Until::TextAfterCalls][manner / 20 % 3];
    let mut parser = ReplyParser::new(thinking, FORMATS[manner % 5], offered(), until);
    parser.resume(continued);
    let (parts, finish_reason) = whole_parts(parser, pieces, FinishReason::EndToken);
    let named = |part| match part {
        Part::Reasoning(text) => ("reasoning", text),
        Part::Text(text) => ("text", text),
        Part::Call { name, .. } => ("call", name),
        Part::Arguments(json) => ("arguments", json),
    };
    (parts.into_iter().map(named).collect(), finish_reason == FinishReason::ToolCalls)
}
