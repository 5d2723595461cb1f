//! Texts from CSV.

use serde_json::{Value, json};

use super::cells::{Row, Rows};
use super::header::{Columns, JobHeader, Layout, layout_of};
use super::keys::Keys;
use super::records::{Contents, Record, undecodable};
use crate::error::Error;

pub(super) fn read(bytes: Vec<u8>, keys: &Keys, job: Option<&JobHeader>) -> Contents {
    let (layout, header_rows) = layout_of(&bytes, keys, job);
    let delimiter = if let Layout::Header(columns) = &layout { columns.delimiter } else { b',' };
    let records = Rows::new(bytes, delimiter)
        .skip(header_rows)
        .map(move |row| Record { line: Some(row.line), value: text_in(row, &layout) });
    Contents::Texts { records: Box::new(records), has_header: header_rows > 0 }
}

fn text_in(row: Row, layout: &Layout) -> Result<Value, Error> {
    if !row.is_utf8 {
        return Err(undecodable());
    }
    let filled = row.filled();
    let cells = row.cells.ok_or_else(|| Error::malformed("a quote is never closed; close it"))?;
    let found = cells.len();
    let reason = match layout {
        Layout::OneColumn if filled <= 1 => return Ok(json!(cells[0])),
        Layout::Header(Columns { text, pair, names, .. }) if filled <= names.len() && *text < found => {
            let pair = pair.and_then(|pair| cells.get(pair)).filter(|pair| !pair.trim().is_empty());
            return Ok(pair.map_or_else(|| json!(cells[*text]), |pair| json!([cells[*text], pair])));
        }
        Layout::Header(Columns { names, .. }) => format!(
            "the row has {found} columns, and the header has {}; quote a text that has the delimiter in it",
            names.len()
        ),
        Layout::OneColumn => format!(
            "the row has {found} columns, and the first row is no header with `inputs` or the name in --input-key \
             (INPUT_KEY); quote a text that has a comma, or pick its column with the job's `InputFilter`"
        ),
        Layout::Conflict => "the headers of the job's files differ; give them the same columns".into(),
    };
    Err(Error::malformed(reason))
}
