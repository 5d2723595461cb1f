//! Builds the grammar of a reply that must call a tool, must call it correctly, or may reason before it follows a
//! format.

use penstock_tokenizer::Tokenizer;
use serde_json::json;

use super::reasoning::{THINK, THINK_END, Thinking};
use super::tool_format::{ARGS, CALL_END, PYTHON_TAG, ToolCallFormat};
use super::{Chat, Tool, ToolChoice};
use crate::error::Error;
use crate::grammar::{Constraint, json_rule, literal};

const ANY_TEXT: &str = "/(?s:.*)/";

/// Returns the constraint on the whole output, and whether the model may still reason under it.
pub(super) fn constrain(
    chat: &Chat,
    tools: &[&Tool],
    syntax: ToolCallFormat,
    thinking: Thinking,
    format: Option<&Constraint>,
    tokenizer: &Tokenizer,
) -> Result<(Option<Constraint>, Thinking), Error> {
    let rules = Rules { syntax, tokenizer, single: chat.is_single() };
    let must_call = !tools.is_empty() && chat.tool_choice != ToolChoice::Auto;
    let mut wants_thought = chat.variables.get("enable_thinking").is_some_and(|it| *it == true);
    let (field, reply) = match format {
        _ if must_call => ("tools", format!("reply: calls\n{}", rules.calls(tools, |_| true))),
        Some(format) if tools.is_empty() => (format.field, format.rules_for("reply")),
        Some(format) => {
            let (calls, formatted) = (rules.calls(tools, Tool::is_strict), format.rules_for("formatted"));
            (format.field, format!("reply: calls | formatted\n{calls}\n{formatted}"))
        }
        None if tools.iter().any(|tool| tool.is_strict()) => {
            wants_thought = true;
            ("tools", format!("{}\n{}", rules.text_or_calls(), rules.calls(tools, Tool::is_strict)))
        }
        None => return Ok((None, thinking)),
    };
    let thought = format!("{}\nGAP: /\\n{{1,2}}/", rules.text_until("thought", THINK_END));
    let (answer, thinking) = match thinking {
        Thinking::Begun | Thinking::Continued => (format!("thought GAP? reply\n{thought}"), thinking),
        Thinking::Maybe if wants_thought => {
            (format!("({} thought GAP?)? reply\n{thought}", rules.marker(THINK)), thinking)
        }
        Thinking::Maybe | Thinking::Never => ("reply".into(), Thinking::Never),
    };
    let mut constraint = Constraint::new(field, format!("answer: {answer}\n{reply}"));
    constraint.may_begin_with_marker = !tools.is_empty() || thinking != Thinking::Never;
    Ok((Some(constraint), thinking))
}

struct Rules<'a> {
    syntax: ToolCallFormat,
    tokenizer: &'a Tokenizer,
    single: bool,
}

impl Rules<'_> {
    /// Writes the rules `calls`, and `opened` for what follows the first marker. Arguments must follow their schema
    /// where `checks` says so.
    fn calls(&self, tools: &[&Tool], checks: fn(&Tool) -> bool) -> String {
        let each: Vec<String> = (0..tools.len()).map(|index| format!("call_{index}")).collect();
        let mut rules = vec![format!("call: {}", each.join(" | "))];
        for (index, tool) in tools.iter().enumerate() {
            // A rule of its own for each schema keeps `#/$defs/...` pointing where it did.
            let schema = if checks(tool) { tool.schema() } else { json!({"type": "object"}) };
            rules.push(format!("call_{index}: {}", self.call(tool.name(), &format!("arguments_{index}"))));
            // Tools often come from others, and one `uniqueItems` among them should not forbid every forced call.
            rules.push(format!("arguments_{index}: {}", json_rule(&schema, !tool.is_strict())));
        }
        let opener = self.marker(self.syntax.opener());
        let more = |rule: String| if self.single { String::new() } else { format!("({rule})*") };
        let opened = match self.syntax {
            // Only JSON can be kept to a schema, so a model that would write tags writes that.
            ToolCallFormat::Hermes | ToolCallFormat::Qwen3Coder => {
                let rest = format!(r#""\n" call "\n" {}"#, self.marker(CALL_END));
                // A model that wants to go on in words must be able to, or it would call again and again. The parser
                // ends the reply at the first of them.
                rules.push(format!("SPACE: /\\s{{1,3}}/\nWORDS: SPACE? /[^\\s<]/ {ANY_TEXT}"));
                format!("{rest} {} (SPACE | WORDS)?", more(format!("SPACE? {opener} {rest}")))
            }
            ToolCallFormat::Llama => format!("call {}", more(r#""; " call"#.into())),
            ToolCallFormat::MistralList => format!(r#"" "? "[" call {} "]""#, more(r#"", " call"#.into())),
            ToolCallFormat::MistralNamed => format!("call {}", more(format!("{opener} call"))),
        };
        let optional = if self.syntax == ToolCallFormat::Llama { "?" } else { "" };
        format!("calls: {opener}{optional} opened\nopened: {opened}\n{}", rules.join("\n"))
    }

    fn call(&self, name: &str, arguments: &str) -> String {
        if self.syntax == ToolCallFormat::MistralNamed {
            return format!("{} {} {arguments}", literal(name), self.marker(ARGS));
        }
        let key = if self.syntax == ToolCallFormat::Llama { "parameters" } else { "arguments" };
        // The text is split into lexemes as a JSON grammar splits it, so that a formatted answer can begin in the same
        // way.
        format!(r#""{{" "\"name\"" {} {arguments} "}}""#, literal(&format!(r#": "{name}", "{key}": "#)))
    }

    /// Writes the rule `reply` as any text that may be followed by tool calls.
    fn text_or_calls(&self) -> String {
        match self.syntax {
            ToolCallFormat::Llama => format!(
                "reply: calls | TEXT\nTEXT: /\\s*[^\\s{{](?s:.*)/ & ~({ANY_TEXT} {} {ANY_TEXT})",
                literal(PYTHON_TAG)
            ),
            syntax => {
                format!(
                    "reply: TEXT | preface opened\nTEXT: {ANY_TEXT}\n{}",
                    self.text_until("preface", syntax.opener())
                )
            }
        }
    }

    /// Writes a rule for any text up to and including the first `marker`.
    fn text_until(&self, rule: &str, marker: &str) -> String {
        match self.special(marker) {
            Some(token) => format!("{rule}: {ANY_TEXT} {token}"),
            None => format!("{rule}[lazy]: {ANY_TEXT} {}", literal(marker)),
        }
    }

    fn marker(&self, text: &str) -> String {
        self.special(text).unwrap_or_else(|| literal(text))
    }

    fn special(&self, text: &str) -> Option<String> {
        self.tokenizer.id_of(text).filter(|&token| self.tokenizer.is_special(token)).map(|token| format!("<[{token}]>"))
    }
}
