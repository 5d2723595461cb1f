//! Turns a JSON Schema into one that llguidance enforces, and that allows nothing which the original forbids.
//!
//! Most schemas need only `adapt`. One that llguidance still refuses is *lowered*: `rules` reads it as a logical
//! formula, `shapes` brings that to disjunctive normal form, `forms` says what to generate for each alternative, and
//! `lower` writes those as a schema of `anyOf` and plain references. Each step may leave valid values out, but none
//! lets an invalid one in.

mod adapt;
mod check;
mod forms;
mod lower;
mod negation;
mod pattern;
mod read;
mod rules;
mod shapes;
#[cfg(test)]
mod tests;

use serde_json::{Value, json};

use self::check::{check, may_be_misread};

/// Returns the argument of llguidance's `%json`. A `lenient` one passes over what llguidance cannot enforce. Checking
/// costs as much as compiling, so unless it `checks`, only a schema that would be misread is lowered.
pub(super) fn translate(schema: Value, lenient: bool, checks: bool, notes: &mut Vec<String>) -> Result<Value, String> {
    let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
    adapt::adapt(&mut schema);
    let is_doubtful = !lenient && may_be_misread(&schema);
    if (is_doubtful || checks && !lenient)
        && let Some(refusal) = check(schema.clone()).err().or_else(|| is_doubtful.then(String::new))
    {
        schema = lower::lower(schema, notes)?.ok_or_else(|| match refusal {
            _ if refusal.contains("Unsatisfiable") => refusal,
            _ if refusal.contains("oneOf") => {
                "no value was found that fits just one option of a `oneOf`; use `anyOf`".into()
            }
            _ => "no value was found that it allows; its keywords may contradict each other".into(),
        })?;
    }
    // Enough for any indentation. Without a bound, a small model can write white space until its length ends.
    schema["x-guidance"] = json!({"whitespace_pattern": r"[ \t]|\r?\n[ \t]{0,40}", "lenient": lenient});
    Ok(schema)
}
