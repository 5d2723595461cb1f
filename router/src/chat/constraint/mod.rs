//! Builds the grammar of a reply that must call a tool, must call it correctly, or may reason before it follows a
//! format.

mod arguments;
mod calls;
mod rules;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use penstock_tokenizer::Tokenizer;

use self::arguments::Rigour;
use self::rules::{ANY_TEXT, Rules};
use super::format::{ReasoningFormat, Thinking};
use super::prompt::Traits;
use super::{Chat, Tool, ToolChoice};
use crate::grammar::Constraint;

/// Returns the constraint on the whole output, and whether the model may still reason under it. `format` is what the
/// request wants of the reply's text.
pub(super) fn constrain(
    chat: &Chat,
    tools: &[&Tool],
    traits: &Traits,
    thinking: Thinking,
    format: Option<&Constraint>,
    tokenizer: &Tokenizer,
) -> (Option<Constraint>, Thinking) {
    let must_call = !tools.is_empty() && chat.tool_choice != ToolChoice::Auto;
    let is_free = !must_call && format.is_none();
    if is_free && !tools.iter().any(|tool| tool.is_strict()) {
        return (None, thinking);
    }
    let has_channels = traits.reasoning.is_some_and(|format| format.channels.is_some());
    let is_enabled = |name: &&str| chat.variables.get(*name).is_some_and(|it| *it == true);
    let wants_thought = is_free || has_channels || ["enable_thinking", "thinking"].iter().any(is_enabled);
    let thinking = if thinking == Thinking::Maybe && !wants_thought { Thinking::Never } else { thinking };
    let field = format.filter(|_| !must_call).map_or("tools", |format| format.field);
    let plan = Plan {
        field,
        tools: tools.iter().copied().cloned().collect(),
        traits: *traits,
        thinking,
        format: format.cloned(),
        must_call,
        is_single: chat.is_single(),
        is_continued: chat.open_message().is_some(),
    };
    // Tools often come from others, and one schema that cannot be compiled should not forbid every forced call.
    let (rigour, looser): (_, &[_]) = match must_call {
        false => (Rigour::Nothing, &[]),
        true if tools.iter().all(|tool| tool.is_strict()) => (Rigour::Whole, &[]),
        true => (Rigour::Whole, &[Rigour::NoPatterns, Rigour::Outline, Rigour::Nothing]),
    };
    (Some(Arc::new(plan).constraint(rigour, looser, tokenizer)), thinking)
}

/// All that a reply's grammar is written from.
struct Plan {
    field: &'static str,
    tools: Vec<Tool>,
    traits: Traits,
    thinking: Thinking,
    format: Option<Constraint>,
    must_call: bool,
    is_single: bool,
    is_continued: bool,
}

impl Plan {
    /// The `looser` ones are its fallbacks, each written only once the one before has been refused.
    fn constraint(self: Arc<Self>, rigour: Rigour, looser: &'static [Rigour], tokenizer: &Tokenizer) -> Constraint {
        let (Self { traits, thinking, .. }, tools) = (&*self, &Vec::from_iter(&self.tools));
        let mut rules = Rules::new(tokenizer);
        if !tools.is_empty() {
            rules.calls(&traits.format, tools, rigour, self.is_single);
        }
        // A continued message has its header already.
        let marks = traits.reasoning.filter(|format| !self.is_continued && format.channels.is_some());
        let header = marks.map_or(String::new(), |format| rules.text(format.answer[0]));
        let or_calls = if tools.is_empty() { "" } else { " | calls" };
        let reply = match &self.format {
            _ if self.must_call => "calls".into(),
            Some(format) => format!("{header} formatted{or_calls}\n{}", format.rules_for("formatted")),
            None => rules.text_or_calls(&traits.format, tools, traits.reasoning, &header),
        };
        let answer = traits.reasoning.map_or(String::new(), |format| thought(&mut rules, format, *thinking));
        let mut constraint = Constraint::new(self.field, format!("answer: {answer} reply\nreply: {reply}\n{rules}"));
        constraint.may_begin_with_marker = !tools.is_empty() || *thinking != Thinking::Never;
        if let [next, rest @ ..] = looser {
            constraint.fallback = Some(Arc::new(move |tokenizer| self.clone().constraint(*next, rest, tokenizer)));
        }
        constraint
    }
}

/// Returns what comes before the reply proper.
fn thought(rules: &mut Rules, format: &ReasoningFormat, thinking: Thinking) -> String {
    if thinking == Thinking::Never {
        return String::new();
    }
    let text = rules.text_until(ANY_TEXT, "", format.close);
    let after = format.channels.map_or(r"/\n{1,3}/?".into(), |channels| rules.text(channels.next));
    match thinking {
        Thinking::Maybe => format!(r#"({} {text} {after})?"#, rules.text(format.open)),
        _ => format!("{text} {after}"),
    }
}
