//! A record from its JSON.

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::batch::record::{Field, Record, field};

/// Follows whether the bytes of some JSON are inside a string.
#[derive(Default)]
pub struct Strings {
    is_inside: bool,
    is_escaped: bool,
}

impl Strings {
    /// Whether the next `byte` belongs to a string, as its quotes do.
    pub fn holds(&mut self, byte: u8) -> bool {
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

/// A comment, or the fence of a Markdown block that the JSON was copied with.
pub fn is_remark(line: &[u8]) -> bool {
    line.trim_ascii_start().starts_with(b"//") || line.starts_with(b"```")
}

/// Why `bytes` are not one whole value.
pub fn fault(bytes: &[u8]) -> Option<serde_json::Error> {
    serde_json::from_str::<IgnoredAny>(&without_python_numbers(&String::from_utf8_lossy(bytes))).err()
}

/// A bare string is a record with the one field `key`.
pub fn record(line: u64, json: &str, key: &str) -> Record {
    if let Ok(text) = serde_json::from_str::<String>(json) {
        return Record::new(line, vec![field(key, &text)]);
    }
    match fields(json).or_else(|error| fields(&without_python_numbers(json)).or(Err(error))) {
        Ok(fields) => Record::new(line, fields),
        Err(error) if error.is_data() => Record::faulty(line, "the record must be a JSON object or a string"),
        Err(error) => {
            let why = error.to_string();
            let why = why.rsplit_once(" at line ").map_or(&*why, |(why, _)| why);
            let place = match error.line() as u64 {
                0 | 1 => format!("at its byte {}", error.column()),
                more => format!("on line {}", line + more - 1),
            };
            Record::faulty(line, format!("the record is not valid JSON: {why}, {place}"))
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
    fields.into_iter().map(|(name, value)| Ok((name, on_one_line(value)?))).collect()
}

fn on_one_line(value: Box<RawValue>) -> serde_json::Result<Box<RawValue>> {
    if !value.get().starts_with(['[', '{']) {
        return Ok(value);
    }
    let mut strings = Strings::default();
    let bytes = value.get().bytes().filter(|&byte| strings.holds(byte) || !byte.is_ascii_whitespace());
    serde_json::from_slice(&bytes.collect::<Vec<_>>())
}

/// Python writes `NaN` for a value that pandas lacks. JSON has only null for that.
fn without_python_numbers(json: &str) -> String {
    let (mut strings, mut mended, mut copied) = (Strings::default(), String::new(), 0);
    for (at, byte) in json.bytes().enumerate() {
        if !strings.holds(byte)
            && at >= copied
            && let Some(word) =
                ["NaN", "Infinity", "-Infinity"].iter().find(|it| json.as_bytes()[at..].starts_with(it.as_bytes()))
        {
            mended.extend([&json[copied..at], "null"]);
            copied = at + word.len();
        }
    }
    mended + &json[copied..]
}
