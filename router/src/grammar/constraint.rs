//! What an output must match, written as rules of llguidance's Lark grammar.

use std::sync::Arc;

use penstock_tokenizer::Tokenizer;
use serde_json::Value;

use super::embedded::{Embedded, FENCE};

/// What a whole output must be, and the field that asks for it.
#[derive(Clone)]
pub struct Constraint {
    pub(crate) field: &'static str,
    /// The rules in llguidance's Lark syntax. They begin with a rule `answer` for the whole output.
    pub(super) rules: Arc<str>,
    /// Whether the output may begin with a marker, such as `[TOOL_CALLS]`, which has no space before it as a word has.
    pub(crate) may_begin_with_marker: bool,
    /// Writes a looser constraint, to be tried if this one cannot be compiled.
    pub(crate) fallback: Option<Fallback>,
}

type Fallback = Arc<dyn Fn(&Tokenizer) -> Constraint + Send + Sync>;

impl Constraint {
    pub(crate) fn new(field: &'static str, rules: String) -> Self {
        Self { field, rules: rules.into(), may_begin_with_marker: false, fallback: None }
    }

    /// Returns its rules with `answer` renamed to `root`, so that they can be a part of a larger grammar.
    pub(crate) fn rules_for(&self, root: &str) -> String {
        self.rules.replacen("answer", root, 1)
    }

    pub(super) fn json(field: &'static str, schema: &Value) -> Self {
        Self::new(field, format!("answer: {}", json_rule(schema, false)))
    }

    pub(crate) fn regex(field: &'static str, pattern: &str) -> Self {
        Self::new(field, format!("answer: {}", regex_rule(pattern)))
    }

    pub(crate) fn grammar(field: &'static str, grammar: &str) -> Self {
        Self::new(field, format!("answer: {}", grammar_rule(grammar)))
    }
}

/// The body of a rule for the JSON that `schema` allows. A `lenient` one passes over the keywords that no grammar can
/// enforce.
pub(crate) fn json_rule(schema: &Value, lenient: bool) -> String {
    Embedded::Schema { schema: schema.clone(), lenient }.rule()
}

/// The body of a rule for the texts of a context-free grammar, in Lark or GBNF.
pub(crate) fn grammar_rule(grammar: &str) -> String {
    Embedded::Grammar(grammar.into()).rule()
}

/// The body of a rule for the texts that match `pattern` as a whole.
pub(crate) fn regex_rule(pattern: &str) -> String {
    // A backslash that escapes nothing would be dropped in silence. Kept, it is refused.
    let dangles = (pattern.len() - pattern.trim_end_matches('\\').len()) % 2;
    // `\d` and `\w` are ASCII, as in a JSON Schema.
    let regex = llguidance::regex_to_lark(pattern, "dw").replace(FENCE, r"\x00");
    format!("/{regex}{}/", "\\".repeat(dangles))
}
