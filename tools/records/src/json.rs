//! Parses a JSON record, and tells JSON from other text.

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::record::{Field, Record, field};

/// Tracks whether the bytes of some JSON are inside a string.
#[derive(Default)]
pub(crate) struct StringState {
    is_inside: bool,
    is_escaped: bool,
}

impl StringState {
    /// Whether the next `byte` belongs to a string, as its quotes do.
    pub fn contains(&mut self, byte: u8) -> bool {
        let was_inside = self.is_inside;
        // No string has a line break, so a lost quote spoils only its own line.
        self.is_inside = (was_inside ^ (byte == b'"' && !self.is_escaped)) && byte != b'\n';
        self.is_escaped = was_inside && byte == b'\\' && !self.is_escaped;
        was_inside || self.is_inside
    }

    pub fn is_open(&self) -> bool {
        self.is_inside
    }
}

/// Whether `line` is a comment, or the fence of a Markdown block that the JSON was copied with.
pub fn is_comment(line: &[u8]) -> bool {
    line.trim_ascii_start().starts_with(b"//") || line.starts_with(b"```")
}

/// Why `bytes` are not exactly one JSON value.
pub(crate) fn syntax_error(bytes: &[u8]) -> Option<serde_json::Error> {
    let json = String::from_utf8_lossy(bytes);
    if is_valid(&json) { None } else { serde_json::from_str::<IgnoredAny>(&null_for_non_finite(&json)).err() }
}

/// Whether the `start` of a file is JSON. A plain line may begin with a bracket too, as in `[INST]`, and the first line
/// of JSON Lines may be a bad record.
pub fn looks_like_json(start: &str) -> bool {
    let mut marks = start.chars().filter(|it| !it.is_whitespace());
    matches!((marks.next(), marks.next()), (Some('{'), Some('"' | '}')) | (Some('['), Some('{' | '"' | ']')))
        || start.lines().skip(1).take(2).filter(|line| line.starts_with('{') && is_valid(line)).count() == 2
}

/// Whether JSON with this `start` is an array or indented objects, rather than JSON Lines. The second line counts too,
/// since the first may be a bad record.
pub fn begins_as_document(start: &str) -> bool {
    let mut lines = start.split(['\n', '\r']).map(str::trim).filter(|it| !it.is_empty() && !is_comment(it.as_bytes()));
    let (first, second) = (lines.next().unwrap_or_default(), lines.next());
    // Arrays of objects may have been concatenated. Any other array that is one line of several is a record.
    let holds_objects = first.trim_start_matches(['[', ' ']).starts_with(['{', ']']);
    let is_record = |line: &str| line.starts_with('{') || !holds_objects && line.starts_with(['[', '"']);
    let is_array = first.starts_with('[') && !(is_valid(first) && second.is_some_and(is_record));
    is_array || first == "{" && second.is_some_and(|second| second.starts_with('"'))
}

pub fn is_valid(json: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(json).is_ok()
}

/// A bare string is a record with the one field `key`.
pub fn record(line: u64, json: &str, key: &str) -> Record {
    if let Ok(text) = serde_json::from_str::<String>(json) {
        return Record::new(line, vec![field(key, &text)]);
    }
    match fields(json).or_else(|error| fields(&null_for_non_finite(json)).or(Err(error))) {
        Ok(fields) => Record::new(line, fields),
        Err(error) if error.is_data() => Record::malformed(line, "the record must be a JSON object or a string"),
        Err(error) => {
            let why = error.to_string();
            let why = why.rsplit_once(" at line ").map_or(&*why, |(why, _)| why);
            let place = match error.line() as u64 {
                0 | 1 => format!("at its byte {}", error.column()),
                more => format!("on line {}", line + more - 1),
            };
            Record::malformed(line, format!("the record is not valid JSON: {why}, {place}"))
        }
    }
}

fn fields(json: &str) -> serde_json::Result<Vec<Field>> {
    struct InOrder;
    impl<'de> Visitor<'de> for InOrder {
        type Value = Vec<Field>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vec<Field>, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    let mut parser = serde_json::Deserializer::from_str(json);
    let fields = parser.deserialize_map(InOrder)?;
    parser.end()?;
    fields.into_iter().map(|(name, value)| Ok((name, minified(value)?))).collect()
}

fn minified(value: Box<RawValue>) -> serde_json::Result<Box<RawValue>> {
    if !value.get().starts_with(['[', '{']) {
        return Ok(value);
    }
    let mut strings = StringState::default();
    let bytes = value.get().bytes().filter(|&byte| strings.contains(byte) || !byte.is_ascii_whitespace());
    serde_json::from_slice(&bytes.collect::<Vec<_>>())
}

/// Python writes `NaN` for a value that pandas lacks. JSON has only null for that.
fn null_for_non_finite(json: &str) -> String {
    penstock_files::replace_python_numbers(json, |_| "null".into())
}
