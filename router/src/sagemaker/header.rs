//! The header of a call's CSV. A job splits its file by lines, so only its first call has one, and that holds for all.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use tracing::warn;

use super::cells::Rows;
use super::keys::Keys;
use crate::records::{Glance, HEADER_ROWS, Header, find_header};

/// A job sends its first calls at the same moment, so the one with the header may not be the first to arrive.
const OVERTAKING: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Columns {
    pub(super) delimiter: u8,
    /// Trimmed, and in small letters.
    pub(super) names: Vec<String>,
    pub(super) text: usize,
    pub(super) pair: Option<usize>,
}

/// A row that would be a header if its call were the first.
struct Candidate {
    columns: Columns,
    /// It and its titles.
    rows: usize,
    line: u64,
    has_rows_below: bool,
}

/// What a call's rows are read by.
#[derive(Clone)]
pub(super) enum Layout {
    OneColumn,
    Header(Columns),
    /// The job's files have different headers, and nothing says which file a call is from.
    Conflict,
}

/// Nothing until the job's first call has set it.
#[derive(Clone, Default)]
pub(super) struct JobHeader(Arc<(Mutex<Option<Layout>>, Condvar)>);

/// With the rows at the start of `bytes` that are no records: the header and its titles. It may block.
pub(super) fn layout_of(bytes: &[u8], keys: &Keys, job: Option<&JobHeader>) -> (Layout, usize) {
    let found = [b'\t', b';', b','].map(|delimiter| own_header(bytes, delimiter, keys));
    let own = found.into_iter().flatten().max_by_key(|it| it.columns.names.len());
    let as_first = |own: Option<Candidate>| {
        let Some(Candidate { columns, rows, line, .. }) = own else { return (Layout::OneColumn, 0) };
        if rows > 1 {
            warn!("the lines of a call above its header, on line {line}, are taken for titles and get no answer");
        }
        (Layout::Header(columns), rows)
    };
    let Some(JobHeader(shared)) = job else { return as_first(own) };
    let (slot, is_set) = &**shared;
    let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
    if own.is_none() {
        slot = is_set.wait_timeout_while(slot, OVERTAKING, |it| it.is_none()).unwrap_or_else(PoisonError::into_inner).0;
    }
    match (slot.clone(), own) {
        (None, own) => {
            let (layout, rows) = as_first(own);
            is_set.notify_all();
            (slot.insert(layout).clone(), rows)
        }
        (Some(Layout::Header(first)), Some(own)) if own.begins_a_file_after(&first) => {
            if own.columns != first {
                *slot = Some(Layout::Conflict);
            }
            as_first(Some(own))
        }
        (Some(layout), _) => (layout, 0),
    }
}

fn own_header(bytes: &[u8], delimiter: u8, keys: &Keys) -> Option<Candidate> {
    let rows = Rows::new(bytes, delimiter).take(HEADER_ROWS);
    let rows: Vec<_> = rows
        .map(|row| Glance { line: row.line, cells: row.cells.unwrap_or_default(), follows_a_gap: row.follows_a_gap })
        .collect();
    let text_column = |cells: &[String]| keys.text_among(cells.iter().map(String::as_str));
    let Header::At(place) = find_header(&rows, text_column) else { return None };
    let cells = &rows[place].cells;
    let names = cells.iter().map(|name| name.trim().to_lowercase()).collect();
    let pair = keys.pair_among(cells.iter().map(String::as_str));
    Some(Candidate {
        columns: Columns { delimiter, names, text: text_column(cells)?, pair },
        rows: place + 1,
        line: rows[place].line,
        has_rows_below: place + 1 < rows.len(),
    })
}

impl Candidate {
    /// Whether it repeats all the names of the job's header, in any order. Any other row is a record, whatever it holds.
    fn begins_a_file_after(&self, first: &Columns) -> bool {
        let (own, known) = (&self.columns.names, &first.names);
        if known.len() == 1 || own.len() == 1 {
            return own == known && self.has_rows_below;
        }
        known.iter().all(|name| own.contains(name))
    }
}
