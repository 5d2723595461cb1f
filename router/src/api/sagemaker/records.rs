//! Splits a call's body into records. Each is parsed only when its turn comes, so many cost no more than their bytes.

use std::io::{self, Cursor};

use encoding_rs::{Encoding, UTF_8};
use penstock_records::{Charset, Dialect, Item, Lines, Options, Rows, Table, Text, Values, detect_charset, json};
use serde_json::{Value, json};

use super::header::{Columns, JobHeader, Schema, schema_of};
use super::keys::text_among;
use super::media::{Format, Kind, Sent};
use crate::budget::Held;
use crate::error::Error;
use crate::http::{Bytes, read_json};
use crate::service::Service;

const DELIMITERS: [char; 3] = [',', ';', '\t'];
/// The payload limit bounds a record's size, and a row may be as wide as a spreadsheet.
const OPTIONS: Options = Options { max_record_bytes: usize::MAX, max_cells: 16384, keeps_quoted_blanks: true };

pub(super) type Records = Box<dyn Iterator<Item = Record> + Send>;

pub(super) struct Record {
    /// Its line in the call's body, counted from 1.
    pub(super) line: Option<u64>,
    pub(super) value: Result<Value, Error>,
    /// The value's memory, unless that is counted with the body's.
    pub(super) held: Option<Held>,
}

pub(super) enum Contents {
    Blank,
    One(Result<Value, Error>),
    /// A JSON list of records.
    List(Vec<Value>),
    /// JSON Lines.
    Lines(Records),
    /// Texts from CSV or from plain lines.
    Texts {
        records: Records,
        has_header: bool,
    },
}

impl Record {
    pub(super) fn unnumbered(value: Value) -> Self {
        Self { line: None, value: Ok(value), held: None }
    }
}

impl Contents {
    /// It reads all of the body, so its caller must have stepped aside.
    pub(super) fn read(body: Bytes, sent: &Sent, service: &Service, job: Option<&JobHeader>) -> Self {
        Self::split(body, sent, service, job)
            .unwrap_or_else(|error| Self::One(Err(Error::malformed(error.to_string()))))
    }

    fn split(body: Bytes, sent: &Sent, service: &Service, job: Option<&JobHeader>) -> io::Result<Self> {
        let Bytes { bytes, limits } = body;
        let encoding = match Encoding::for_bom(&bytes).map(|(marked, _)| marked).or(sent.charset) {
            Some(declared) => declared,
            None => match detect_charset(&bytes[..])? {
                Charset::Clear(encoding) => encoding,
                // Only the records that are not UTF-8 then get an error.
                Charset::Mixed { .. } | Charset::Either(_) | Charset::Unknown => UTF_8,
                Charset::Binary => return Ok(Self::One(Err(undecodable()))),
            },
        };
        let (body, had_errors) = encoding.decode_with_bom_removal(&bytes);
        if body.trim_ascii().is_empty() {
            return Ok(Self::Blank);
        }
        let check_decoded = move |text: &str| match had_errors && text.contains(char::REPLACEMENT_CHARACTER) {
            true => Err(undecodable()),
            false => Ok(()),
        };
        let parse = move |text: &str, what| check_decoded(text).and_then(|()| read_json(text.as_bytes(), limits, what));
        let record = move |text: &str| parse(text, "the record");
        let plain = move |text: &str| check_decoded(text).map(|()| (Value::from(text), None));
        let keep = |(value, held): (Value, Option<Held>)| (value, held.map(Held::keep)).0;
        let text = || {
            let shared = axum::body::Bytes::from(body.to_string());
            Text::new(move || Ok(Cursor::new(shared.clone())), OPTIONS)
        };
        Ok(match sent.kind {
            Kind::Text => plain(&body).map_or_else(|error| Self::One(Err(error)), |(text, _)| Self::List(vec![text])),
            Kind::Plain => Self::Texts { records: records(Lines::new(&text())?, plain), has_header: false },
            Kind::Records(Format::Csv) => csv(&text(), service, job, check_decoded)?,
            Kind::Records(Format::Lines) => match text() {
                text if Values::has_multiline_object(&text, true)? => {
                    Self::Lines(records(Values::strict(&text)?, record))
                }
                text => Self::Lines(records(Lines::new(&text)?, record)),
            },
            Kind::Records(Format::Json) => match parse(&body, "the request's body").map(keep) {
                Ok(Value::Array(list)) => Self::List(list),
                Ok(one) => Self::One(Ok(one)),
                Err(error @ Error::Busy(_)) => Self::One(Err(error)),
                Err(error) => match text() {
                    text if Values::has_multiline_object(&text, true)? && Values::strict(&text)?.nth(1).is_some() => {
                        Self::Lines(records(Values::strict(&text)?, record))
                    }
                    text if is_json_lines(&body) => Self::Lines(records(Lines::new(&text)?, record)),
                    _ => Self::One(Err(error)),
                },
            },
        })
    }
}

fn undecodable() -> Error {
    Error::malformed("the text's encoding is not clear; send UTF-8, or give `Content-Type` the right `charset`")
}

/// Whether `body` has several lines, and a whole record on one of them. In a broken JSON document an object would be
/// indented, and a string would be inside brackets.
fn is_json_lines(body: &str) -> bool {
    let body = body.trim_ascii();
    let opens_record = |line: &str| line.starts_with('{') || line.starts_with('"') && !body.starts_with(['[', '{']);
    body.contains(['\r', '\n']) && body.split(['\r', '\n']).any(|line| opens_record(line) && json::is_valid(line))
}

fn records(
    items: impl Iterator<Item = io::Result<Item>> + Send + 'static,
    parse: impl Fn(&str) -> Result<(Value, Option<Held>), Error> + Send + 'static,
) -> Records {
    // Reading from memory cannot fail.
    Box::new(items.map_while(Result::ok).map(move |Item { line, text }| {
        match text.map_err(|error| Error::malformed(error.to_string())).and_then(|text| parse(&text)) {
            Ok((value, held)) => Record { line: Some(line), value: Ok(value), held },
            Err(error) => Record { line: Some(line), value: Err(error), held: None },
        }
    }))
}

fn csv(
    text: &Text,
    service: &Service,
    job: Option<&JobHeader>,
    check_decoded: impl Fn(&str) -> Result<(), Error> + Send + 'static,
) -> io::Result<Contents> {
    let table = Table::find(text, &DELIMITERS, None, &|cells| text_among(service, cells.iter().map(String::as_str)))?;
    let (schema, header_line) = schema_of(table, service, job);
    let delimiter = Some(if let Schema::Header(columns) = &schema { columns.delimiter } else { ',' });
    let rows = Rows::new(text, Dialect { delimiter, is_padded: false }, header_line.unwrap_or(1))?;
    let records = rows.skip(header_line.is_some().into()).map_while(Result::ok).map(move |row| {
        // A body that is decoded and has no limit on a record can be malformed in only this way.
        let cells = row.cells.map_err(|_| Error::malformed("a quote is never closed; close it"));
        let value = cells.and_then(|cells| {
            cells.iter().try_for_each(|cell| check_decoded(cell))?;
            input_of(&cells, &schema)
        });
        Record { line: Some(row.line), value, held: None }
    });
    Ok(Contents::Texts { records: Box::new(records), has_header: header_line.is_some() })
}

/// The text of a row, or its pair of texts.
fn input_of(cells: &[String], schema: &Schema) -> Result<Value, Error> {
    let (found, is_filled) = (cells.len(), |cell: &String| !cell.trim().is_empty());
    let filled = cells.iter().rposition(is_filled).map_or(0, |last| last + 1);
    let reason = match schema {
        Schema::OneColumn if filled <= 1 => return Ok(json!(cells[0])),
        Schema::Header(Columns { text, pair, names, .. }) if filled <= names.len() && *text < found => {
            let pair = pair.and_then(|pair| cells.get(pair)).filter(|pair| is_filled(pair));
            return Ok(pair.map_or_else(|| json!(cells[*text]), |pair| json!([cells[*text], pair])));
        }
        Schema::Header(Columns { names, .. }) => format!(
            "the row has {found} columns, and the header has {}; quote a text that has the delimiter in it",
            names.len()
        ),
        Schema::OneColumn => format!(
            "the row has {found} columns, and the first row is no header with `inputs` or the name in --input-key \
             (INPUT_KEY); quote a text that has a comma, or pick its column with the job's `InputFilter`"
        ),
        Schema::Conflict => "the headers of the job's files differ; give them the same columns".into(),
    };
    Err(Error::malformed(reason))
}
