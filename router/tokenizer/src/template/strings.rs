//! Jinja's `truncate` filter, and its `%` operator on a string literal.

use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Error, State, Value};

/// The name that `percent` has as a filter.
pub(super) const PERCENT: &str = "penstock_percent";

/// Minijinja's own `truncate` takes its arguments only by name.
pub(super) fn truncate(state: &mut State, text: &Value, given: Rest<Value>, named: Kwargs) -> Result<Value, Error> {
    let names = ["length", "killwords", "end", "leeway"];
    let by_name = named.args().map(|name| Ok((name, named.peek::<Value>(name)?))).collect::<Result<Vec<_>, Error>>()?;
    minijinja_contrib::filters::truncate(state, text, names.into_iter().zip(given.0).chain(by_name).collect())
}

pub(super) fn percent(state: &mut State, format: &Value, values: &Value) -> Result<Value, Error> {
    let values = if values.kind() == ValueKind::Seq { values.try_iter()?.collect() } else { vec![values.clone()] };
    state.apply_filter("format", &[vec![format.clone()], values].concat())
}

/// Rewrites `'%s' % value` in a template's tags as a filter, since minijinja's operators cannot be extended.
pub(super) fn percent_as_filter(mut source: &str) -> String {
    let (mut written, mut in_tag) = (String::new(), false);
    while let Some(letter) = source.chars().next() {
        let is_string = in_tag && matches!(letter, '"' | '\'');
        let length = match () {
            () if is_string => string_length(source),
            () if !in_tag && source.starts_with("{#") => source.find("#}").unwrap_or(source.len()),
            () => letter.len_utf8(),
        };
        let edges = if in_tag { ["}}", "%}"] } else { ["{{", "{%"] };
        in_tag ^= edges.iter().any(|edge| source.starts_with(edge));
        written += &source[..length];
        source = &source[length..];
        let operand =
            source.trim_start_matches(' ').strip_prefix('%').filter(|rest| is_string && !rest.starts_with('}'));
        if let Some(operand) = operand.map(str::trim_start) {
            let (operand, rest) = operand.split_at(operand_length(operand));
            written += &format!("|{PERCENT}({operand})");
            source = rest;
        }
    }
    written
}

/// Returns the length of the string literal that `text` starts with.
fn string_length(text: &str) -> usize {
    let (quote, mut escaped) = (text.as_bytes()[0], false);
    let ends = |byte: u8| {
        !std::mem::replace(&mut escaped, false) && {
            escaped = byte == b'\\';
            byte == quote
        }
    };
    text.bytes().skip(1).position(ends).map_or(text.len(), |inside| inside + 2)
}

/// A name, a literal or a bracket, with the attributes, items, calls and filters that follow it.
fn operand_length(text: &str) -> usize {
    let (mut at, mut depth) = (0, 0);
    while let Some(letter) = text[at..].chars().next() {
        let is_by_filter = || text[..at].ends_with('|') || text[at + 1..].starts_with('|');
        match letter {
            '"' | '\'' => at += string_length(&text[at..]) - 1,
            '(' | '[' => depth += 1,
            ')' | ']' if depth > 0 => depth -= 1,
            ' ' if is_by_filter() => {}
            _ if depth > 0 || letter.is_alphanumeric() || "_.|".contains(letter) => {}
            _ => break,
        }
        at += letter.len_utf8();
    }
    at
}
