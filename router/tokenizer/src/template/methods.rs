//! Python's methods that minijinja's compatibility layer lacks, or counts in bytes where Python counts characters.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

/// Padding costs no fuel, so it needs a bound of its own.
const WIDEST_PADDING: usize = 4096;

pub(super) fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let not_found = || Error::new(ErrorKind::InvalidOperation, format!("{method} did not find its argument"));
    match (value.as_str(), method) {
        (Some(text), "removeprefix" | "removesuffix") => {
            let (affix,): (&str,) = from_args(arguments)?;
            let rest = if method == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) };
            Ok(rest.unwrap_or(text).into())
        }
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(arguments)?;
            let around = |(before, after)| [before, separator, after];
            let parts = match method {
                "partition" => text.split_once(separator).map_or([text, "", ""], around),
                _ => text.rsplit_once(separator).map_or(["", "", text], around),
            };
            Ok(parts.into_iter().map(Value::from).collect())
        }
        (Some(text), "split" | "rsplit") => split(text, method == "rsplit", arguments),
        (Some(text), "find" | "rfind") => Ok(find(text, method, arguments)?.map_or(Value::from(-1), Value::from)),
        (Some(text), "index" | "rindex") => find(text, method, arguments)?.map(Value::from).ok_or_else(not_found),
        (Some(text), "ljust" | "rjust" | "center" | "zfill") => pad(text, method, arguments),
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            value.try_iter()?.position(|item| item == *wanted).map(Value::from).ok_or_else(not_found)
        }
        _ => unknown_method_callback(state, value, method, arguments),
    }
}

fn split(text: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let (separator, most, named): (Option<&str>, Option<i64>, Kwargs) = from_args(arguments)?;
    let (separator, most) = (separator.or(named.get("sep")?), most.or(named.get("maxsplit")?));
    named.assert_all_used()?;
    let count = most.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
    let mut parts: Vec<&str> = match separator {
        Some("") => return Err(Error::new(ErrorKind::InvalidOperation, "empty separator")),
        Some(separator) if from_end => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => words(text, from_end, count),
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts.into_iter().map(Value::from).collect())
}

/// The last of the `count` parts is the rest of the text, with the spaces inside it.
fn words(mut text: &str, from_end: bool, count: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        text = if from_end { text.trim_end() } else { text.trim_start() };
        let cut = match from_end {
            true => text.rsplit_once(char::is_whitespace).map(|(rest, word)| (word, rest)),
            false => text.split_once(char::is_whitespace),
        };
        let Some((word, rest)) = cut.filter(|_| words.len() + 1 < count) else {
            words.extend((!text.is_empty()).then_some(text));
            return words;
        };
        words.push(word);
        text = rest;
    }
}

fn find(text: &str, method: &str, arguments: &[Value]) -> Result<Option<usize>, Error> {
    let (wanted, start, end): (&str, Option<i64>, Option<i64>) = from_args(arguments)?;
    let length = text.chars().count();
    let place = |index: i64| usize::try_from(index).unwrap_or(length.saturating_sub(index.unsigned_abs() as usize));
    let (start, end) = (start.map_or(0, place), end.map_or(length, place).min(length));
    let part: String = text.chars().take(end).skip(start).collect();
    let found = if method.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) };
    Ok(found.filter(|_| start <= end).map(|at| start + part[..at].chars().count()))
}

fn pad(text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let (width, fill): (usize, Option<char>) = from_args(arguments)?;
    if width > WIDEST_PADDING {
        return Err(Error::new(ErrorKind::InvalidOperation, format!("{method} pads to at most {WIDEST_PADDING}")));
    }
    let missing = width.saturating_sub(text.chars().count());
    let before = match method {
        "ljust" => 0,
        "center" => missing / 2 + (missing & width & 1),
        _ => missing,
    };
    let (sign, text) = text.split_at(usize::from(method == "zfill" && text.starts_with(['+', '-'])));
    let fill = String::from(if method == "zfill" { '0' } else { fill.unwrap_or(' ') });
    Ok([sign, &fill.repeat(before), text, &fill.repeat(missing - before)].concat().into())
}
