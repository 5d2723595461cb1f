//! The schemas and grammars that users wrote, as parts of our own rules.
//!
//! They travel inside the rules as they were sent, and are translated only when the rules are compiled. So that work
//! is bounded by the limits on size and time, and is skipped for a grammar that is cached.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{gbnf, schema};

/// It stands on both sides of an embedded part. JSON escapes it, and so does every other part of the rules.
pub(super) const FENCE: char = '\0';

#[derive(Serialize, Deserialize)]
pub(super) enum Embedded {
    Schema { schema: Value, lenient: bool },
    Grammar(String),
}

impl Embedded {
    /// Returns the text that stands for it in the body of a rule.
    pub(super) fn rule(&self) -> String {
        format!("{FENCE}{}{FENCE}", serde_json::json!(self))
    }
}

/// Our rules and their embedded parts, as llguidance's grammars.
#[derive(Serialize, Deserialize)]
pub(super) struct Expanded {
    pub(super) grammar: TopLevelGrammar,
    /// Whether a user wrote any of the Lark, whose line numbers are then worth reporting.
    pub(super) has_lark: bool,
    /// Whether it has a schema that would be lowered if it were checked and refused.
    pub(super) has_unchecked: bool,
    /// Lines for the log.
    pub(super) notes: Vec<String>,
}

/// Unless it `checks_schemas`, it trusts that llguidance takes them as they are.
pub(super) fn expand(rules: &str, checks_schemas: bool) -> Result<Expanded, String> {
    let mut has_lark = false;
    let mut has_unchecked = false;
    let mut notes = Vec::new();
    let mut own = String::new();
    let mut grammars = Vec::new();
    let named = |name, lark| GrammarWithLexer { name, ..GrammarWithLexer::from_lark(lark) };
    for (index, part) in rules.split(FENCE).enumerate() {
        if index % 2 == 0 {
            own += part;
            continue;
        }
        match serde_json::from_str(part).map_err(|error| error.to_string())? {
            Embedded::Schema { schema, lenient } => {
                has_unchecked |= !lenient && !checks_schemas;
                own += &format!("%json {}", schema::translate(schema, lenient, checks_schemas, &mut notes)?);
            }
            // A grammar of its own keeps its names, its `%ignore` and its line numbers apart from ours.
            Embedded::Grammar(text) => {
                let is_gbnf = gbnf::is_gbnf(&text);
                has_lark |= !is_gbnf;
                let lark = if is_gbnf { gbnf::to_lark(&text)? } else { text };
                own += &format!("@part{index}");
                grammars.push(named(Some(format!("part{index}")), lark));
            }
        }
    }
    grammars.insert(0, named(None, own));
    Ok(Expanded { grammar: TopLevelGrammar { grammars, max_tokens: None }, has_lark, has_unchecked, notes })
}
