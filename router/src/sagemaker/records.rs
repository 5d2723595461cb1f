//! A call's body, split into records. They are parsed as their turn comes, so many cost no more than their bytes.

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::keys::Keys;
use super::media::{Format, Kind, Sent};
use super::rows::{self, Headers};
use crate::error::Error;
use crate::http::{Bytes, read_json};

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
    pub(super) fn read(Bytes { bytes, limits }: Bytes, sent: &Sent, keys: &Keys, headers: &Headers) -> Self {
        let bytes = without_mark(bytes, sent.charset);
        if bytes.trim_ascii().is_empty() {
            return Self::Blank;
        }
        let json_lines =
            |bytes| Self::Lines(lines(bytes, move |line| read_json(text_of(line).as_bytes(), limits, "the record")));
        match sent.kind {
            Kind::Text => Self::List(vec![text_of(&bytes).into()]),
            Kind::Plain => Self::Texts { records: lines(bytes, |line| Ok(text_of(line).into())), has_header: false },
            Kind::Records(Format::Csv) => rows::read(bytes, keys, headers),
            Kind::Records(Format::Lines) => json_lines(bytes),
            Kind::Records(Format::Json) => match read_json(text_of(&bytes).as_bytes(), limits, "the request's body") {
                Ok(Value::Array(list)) => Self::List(list),
                Err(_) if has_json_lines(&bytes) => json_lines(bytes),
                one => Self::One(one),
            },
        }
    }
}

/// In UTF-8, if a byte-order mark or the content type says that it is in something else.
fn without_mark(mut bytes: Vec<u8>, charset: Option<&'static Encoding>) -> Vec<u8> {
    let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or((charset.unwrap_or(UTF_8), 0));
    bytes.drain(..mark);
    if encoding == UTF_8 { bytes } else { encoding.decode_without_bom_handling(&bytes).0.into_owned().into() }
}

/// What is not UTF-8 is what Excel saves in most of the places where it is not.
pub(super) fn text_of(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| WINDOWS_1252.decode_without_bom_handling(bytes).0.into(), str::to_owned)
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
