//! A call's body, split into records. They are parsed as their turn comes, so many cost no more than their bytes.

use encoding_rs::{Encoding, UTF_8};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::header::JobHeader;
use super::keys::Keys;
use super::media::{Format, Kind, Sent};
use super::rows;
use crate::error::Error;
use crate::http::{Bytes, read_json};
use crate::records::{Charset, charset_of};

pub(super) type Records = Box<dyn Iterator<Item = Record> + Send>;

pub(super) struct Record {
    /// In the call's body, from 1.
    pub(super) line: Option<u64>,
    pub(super) value: Result<Value, Error>,
}

pub(super) enum Contents {
    Blank,
    One(Result<Value, Error>),
    /// A JSON list of records.
    List(Vec<Value>),
    /// JSON Lines.
    Lines(Records),
    /// From CSV or plain lines.
    Texts {
        records: Records,
        has_header: bool,
    },
}

impl Record {
    pub(super) fn unnumbered(value: Value) -> Self {
        Self { line: None, value: Ok(value) }
    }
}

impl Contents {
    /// It reads all of the body, so it belongs on a thread that may block.
    pub(super) fn read(Bytes { bytes, limits }: Bytes, sent: &Sent, keys: &Keys, job: Option<&JobHeader>) -> Self {
        let bytes = match in_utf8(bytes, sent.charset) {
            Ok(bytes) => bytes,
            Err(error) => return Self::One(Err(error)),
        };
        if bytes.trim_ascii().is_empty() {
            return Self::Blank;
        }
        let json = move |bytes: &[u8], what: &str| read_json(text_of(bytes)?.as_bytes(), limits, what);
        let record = move |bytes: &[u8]| json(bytes, "the record");
        let text = |bytes: &[u8]| text_of(bytes).map(Value::from);
        match sent.kind {
            Kind::Text => text(&bytes).map_or_else(|error| Self::One(Err(error)), |text| Self::List(vec![text])),
            Kind::Plain => Self::Texts { records: lines(bytes, text), has_header: false },
            Kind::Records(Format::Csv) => rows::read(bytes, keys, job),
            Kind::Records(Format::Lines) if has_spread_object(&bytes) => Self::Lines(values(bytes, record)),
            Kind::Records(Format::Lines) => Self::Lines(lines(bytes, record)),
            Kind::Records(Format::Json) => match json(&bytes, "the request's body") {
                Ok(Value::Array(list)) => Self::List(list),
                Err(_) if has_spread_object(&bytes) && json_values(&bytes).nth(1).is_some() => {
                    Self::Lines(values(bytes, record))
                }
                Err(_) if has_json_lines(&bytes) => Self::Lines(lines(bytes, record)),
                one => Self::One(one),
            },
        }
    }
}

/// What cannot be decoded for sure is left as bytes that are not UTF-8, so that only its own record gets an error.
fn in_utf8(mut bytes: Vec<u8>, charset: Option<&'static Encoding>) -> Result<Vec<u8>, Error> {
    let (encoding, mark) = match Encoding::for_bom(&bytes).or(charset.map(|encoding| (encoding, 0))) {
        Some(named) => named,
        None => match charset_of(&bytes[..]).or(Err(Error::Incomplete))? {
            Charset::Clear(encoding) => (encoding, 0),
            Charset::Mixed { .. } | Charset::Either(_) | Charset::Unknown => (UTF_8, 0),
            Charset::Binary => return Err(undecodable()),
        },
    };
    bytes.drain(..mark);
    if encoding == UTF_8 {
        return Ok(bytes);
    }
    Ok(match encoding.decode_without_bom_handling(&bytes) {
        (text, false) => text.into_owned().into(),
        (text, true) => Vec::from_iter(text.split(char::REPLACEMENT_CHARACTER).map(str::as_bytes)).join(&0xff),
    })
}

fn text_of(bytes: &[u8]) -> Result<&str, Error> {
    str::from_utf8(bytes).or(Err(undecodable()))
}

pub(super) fn undecodable() -> Error {
    Error::malformed("the text's encoding is not clear; send UTF-8, or give `Content-Type` the right `charset`")
}

/// Where the first line ends, and where the next begins. A carriage return alone ends one too.
pub(super) fn line_end(bytes: &[u8]) -> (usize, usize) {
    let end = bytes.iter().position(|byte| b"\r\n".contains(byte)).unwrap_or(bytes.len());
    (end, bytes.len().min(end + 1 + usize::from(bytes[end..].starts_with(b"\r\n"))))
}

/// Whether it has several lines, and a whole record on one. In a broken document an object would be indented, and a
/// string would be inside brackets.
fn has_json_lines(bytes: &[u8]) -> bool {
    let bytes = bytes.trim_ascii();
    let opens = |line: &[u8]| line.starts_with(b"{") || line.starts_with(b"\"") && !b"[{".contains(&bytes[0]);
    let mut lines = bytes.split(|byte| b"\r\n".contains(byte));
    lines.clone().nth(1).is_some()
        && lines.any(|line| opens(line) && serde_json::from_slice::<IgnoredAny>(line).is_ok())
}

/// The JSON values that follow each other in `bytes`. They end with None at a fault.
fn json_values(bytes: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter::<IgnoredAny>();
    std::iter::from_fn(move || {
        let start = values.byte_offset();
        Some(values.next()?.ok().map(|_| bytes[start..values.byte_offset()].trim_ascii_start()))
    })
}

/// Whether it is valid as values that follow each other, and an object among them takes several lines.
fn has_spread_object(bytes: &[u8]) -> bool {
    let is_spread = |value: &[u8]| value.starts_with(b"{") && line_end(value).0 < value.len();
    json_values(bytes).try_fold(false, |found, value| Some(is_spread(value?) || found)) == Some(true)
}

/// A record for each JSON value.
fn values(bytes: Vec<u8>, read: impl Fn(&[u8]) -> Result<Value, Error> + Send + 'static) -> Records {
    let (mut at, mut line) = (0, 1);
    let breaks = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
    Box::new(std::iter::from_fn(move || {
        let start = bytes.len() - bytes[at..].trim_ascii_start().len();
        let value = json_values(&bytes[start..]).next()??;
        let first_line = line + breaks(&bytes[at..start]);
        (at, line) = (start + value.len(), first_line + breaks(value));
        Some(Record { line: Some(first_line), value: read(value) })
    }))
}

/// A record for each line that is not blank.
fn lines(bytes: Vec<u8>, read: impl Fn(&[u8]) -> Result<Value, Error> + Send + 'static) -> Records {
    let (mut at, mut number) = (0, 0);
    Box::new(std::iter::from_fn(move || {
        while at < bytes.len() {
            let (length, next) = line_end(&bytes[at..]);
            let line = &bytes[at..at + length];
            (at, number) = (at + next, number + 1);
            if !line.trim_ascii().is_empty() {
                return Some(Record { line: Some(number), value: read(line) });
            }
        }
        None
    }))
}
