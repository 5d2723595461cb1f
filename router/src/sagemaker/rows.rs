//! Texts from CSV. A job splits its file by lines, so only its first call can have the header.

use std::io::Cursor;

use csv::{ByteRecord, Reader, ReaderBuilder};
use serde_json::Value;

use super::records::{Contents, Record, text_of};
use crate::error::Error;

/// Where a row has its text.
#[derive(Clone, Copy)]
struct Columns {
    delimiter: u8,
    text: usize,
    count: usize,
}

pub(super) fn read(bytes: Vec<u8>, key: Option<&str>) -> Contents {
    let header = [b',', b';', b'\t'].into_iter().find_map(|delimiter| header(&bytes, delimiter, key));
    let columns = header.unwrap_or(Columns { delimiter: b',', text: 0, count: 1 });
    let (mut reader, has_header) = (reader(Cursor::new(bytes), columns.delimiter), header.is_some());
    // The reader's own count is behind after a blank line or a carriage return.
    let mut lines_before = 0;
    let rows = std::iter::from_fn(move || {
        let (mut row, start) = (ByteRecord::new(), reader.position().byte() as usize);
        reader.read_byte_record(&mut row).ok().filter(|&found| found)?;
        let raw = &reader.get_ref().get_ref()[start..reader.position().byte() as usize];
        let line = 1 + lines_before + count(&raw[..raw.len() - raw.trim_ascii_start().len()], b'\n');
        lines_before += count(raw, b'\n');
        let is_open = count(raw.trim_ascii(), b'\n') > 0 && count(raw, b'"') % 2 == 1;
        Some((row, line, is_open))
    });
    let record = move |(row, line, is_open): (ByteRecord, u64, bool)| {
        let open = || Error::malformed("a quote is never closed, and takes in the lines that follow; close it");
        Record { line: Some(line), value: if is_open { Err(open()) } else { columns.text_in(&row, has_header) } }
    };
    let records = rows.filter(|(row, ..)| filled(row) > 0).skip(has_header.into()).map(record);
    Contents::Texts { records: Box::new(records), has_header }
}

fn reader<R: std::io::Read>(from: R, delimiter: u8) -> Reader<R> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(from)
}

fn count(bytes: &[u8], wanted: u8) -> u64 {
    bytes.iter().filter(|&&byte| byte == wanted).count() as u64
}

/// Its cells, but for the blank ones at its end.
fn filled(row: &ByteRecord) -> usize {
    row.iter().rposition(|cell| !cell.trim_ascii().is_empty()).map_or(0, |last| last + 1)
}

/// The first row is a header if it has the input key, or else `inputs`, in any letter case.
fn header(bytes: &[u8], delimiter: u8, key: Option<&str>) -> Option<Columns> {
    let row = reader(bytes, delimiter).into_byte_records().map_while(Result::ok).find(|row| filled(row) > 0)?;
    let place = |name: &str| row.iter().position(|cell| text_of(cell).trim().to_lowercase() == name.to_lowercase());
    Some(Columns { delimiter, text: key.and_then(place).or_else(|| place("inputs"))?, count: row.len() })
}

impl Columns {
    fn text_in(self, row: &ByteRecord, has_header: bool) -> Result<Value, Error> {
        let (cells, count) = (row.len(), self.count);
        match row.get(self.text) {
            Some(text) if filled(row) <= count => Ok(text_of(text).into()),
            _ if has_header => Err(Error::malformed(format!(
                "the row has {cells} columns, and the header has {count}; quote a text that has the delimiter in it"
            ))),
            _ => Err(Error::malformed(format!(
                "the row has {cells} columns, and no header has `inputs` or the name in --input-key (INPUT_KEY); quote \
                 a text that has a comma, or pick its column with the job's `InputFilter`"
            ))),
        }
    }
}
