//! Texts from CSV. A job splits its file by lines, so only its first call can have the header.

use std::sync::{Arc, Mutex, PoisonError};

use serde_json::{Value, json};

use super::cells::{Row, Rows};
use super::keys::Keys;
use super::records::{Contents, Record};
use crate::error::Error;

/// The header is among this many rows.
const FIRST_ROWS: usize = 20;

/// Where a row has its text.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Columns {
    delimiter: u8,
    text: usize,
    pair: Option<usize>,
    count: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Seen {
    #[default]
    Nothing,
    Only(Columns),
    Several,
}

/// The headers of a job's calls so far, for those of its calls that have none.
#[derive(Clone, Default)]
pub(super) struct Headers(Arc<Mutex<Seen>>);

pub(super) fn read(bytes: Vec<u8>, keys: &Keys, headers: &Headers) -> Contents {
    let mut seen = headers.0.lock().unwrap_or_else(PoisonError::into_inner);
    let found = [b'\t', b';', b','].map(|delimiter| header(&bytes, delimiter, keys, *seen == Seen::Nothing));
    let header = found.into_iter().flatten().max_by_key(|(_, columns)| columns.count);
    let (above, own) = match header {
        Some((place, columns)) => {
            let own = Seen::Only(columns);
            *seen = if [Seen::Nothing, own].contains(&seen) { own } else { Seen::Several };
            (place + 1, own)
        }
        None => (0, *seen),
    };
    let delimiter = if let Seen::Only(columns) = own { columns.delimiter } else { b',' };
    let records = Rows::new(bytes, delimiter)
        .skip(above)
        .map(move |row| Record { line: Some(row.line), value: text_in(row, own) });
    Contents::Texts { records: Box::new(records), has_header: header.is_some() }
}

/// The row that names the text's column, and how many stand above it. `is_first` if no call has had a header yet.
fn header(bytes: &[u8], delimiter: u8, keys: &Keys, is_first: bool) -> Option<(usize, Columns)> {
    let rows: Vec<_> = Rows::new(bytes, delimiter).take(FIRST_ROWS).collect();
    let keyed = |(place, row): (usize, &Row)| {
        let names = || row.cells.iter().flatten().map(String::as_str);
        let count = row.cells.as_ref()?.len();
        Some((place, Columns { delimiter, text: keys.text_among(names())?, pair: keys.pair_among(names()), count }))
    };
    let keyed: Vec<_> = rows.iter().enumerate().filter_map(keyed).collect();
    // A title may have the key too, and fills fewer cells.
    let &(place, columns) = keyed.iter().rev().max_by_key(|(place, _)| rows[*place].filled())?;
    let (above, row) = (&rows[..place], &rows[place]);
    let is_narrower = |title: &Row| title.filled() < row.filled();
    // So may a value, under rows that would then be lost.
    let stands_apart = || place == 1 || columns.count > 1 && rows[place - 1].line + 1 < row.line;
    let is_header =
        above.iter().all(is_narrower) || is_first && keys.named.is_some() && keyed.len() == 1 && stands_apart();
    is_header.then_some((place, columns))
}

fn text_in(row: Row, header: Seen) -> Result<Value, Error> {
    let filled = row.filled();
    let cells = row.cells.ok_or_else(|| Error::malformed("a quote is never closed; close it"))?;
    let found = cells.len();
    let reason = match header {
        Seen::Nothing if filled <= 1 => return Ok(json!(cells[0])),
        Seen::Only(Columns { text, pair, count, .. }) if filled <= count && text < found => {
            let pair = pair.and_then(|pair| cells.get(pair)).filter(|pair| !pair.trim().is_empty());
            return Ok(pair.map_or_else(|| json!(cells[text]), |pair| json!([cells[text], pair])));
        }
        Seen::Only(Columns { count, .. }) => format!(
            "the row has {found} columns, and the header has {count}; quote a text that has the delimiter in it"
        ),
        Seen::Nothing => format!(
            "the row has {found} columns, and no header has `inputs` or the name in --input-key (INPUT_KEY); quote a \
             text that has a comma, or pick its column with the job's `InputFilter`"
        ),
        Seen::Several => {
            "the call has no header, and those of the job's files differ; give them the same columns".into()
        }
    };
    Err(Error::malformed(reason))
}
