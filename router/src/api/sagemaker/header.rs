//! The CSV header that a call's rows are read by. A batch transform splits its file by lines, so only its first call
//! has the header, and that one holds for all later calls.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use penstock_records::Table;
use tracing::warn;

use super::keys::pair_among;
use crate::service::Service;

/// A job sends its first calls at the same moment, so the one with the header may not be the first to arrive.
const HEADER_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Columns {
    pub(super) delimiter: char,
    /// The column names, trimmed and in lower case.
    pub(super) names: Vec<String>,
    pub(super) text: usize,
    pub(super) pair: Option<usize>,
}

#[derive(Clone)]
pub(super) enum Schema {
    OneColumn,
    Header(Columns),
    /// The job's files have different headers, and nothing says which file a call is from.
    Conflict,
}

/// It is empty until the job's first call has set it.
#[derive(Clone, Default)]
pub(super) struct JobHeader(Arc<(Mutex<Option<Schema>>, Condvar)>);

/// The schema of a call whose body reads as `table`, and the line of its own header if it has one. It may block.
pub(super) fn schema_of(table: Option<Table>, service: &Service, job: Option<&JobHeader>) -> (Schema, Option<u64>) {
    let own = table.and_then(|table| Some((Columns::of(&table, service)?, table)));
    let as_first = |own: Option<(Columns, Table)>| match own {
        Some((columns, Table { header_line: line, titles, .. })) => {
            if titles > 0 {
                warn!("the lines of a call above its header, on line {line}, are taken for titles and get no answer");
            }
            (Schema::Header(columns), Some(line))
        }
        None => (Schema::OneColumn, None),
    };
    let Some(JobHeader(shared)) = job else { return as_first(own) };
    let (slot, is_set) = &**shared;
    let mut slot = slot.lock();
    if own.is_none() {
        is_set.wait_while_for(&mut slot, |schema| schema.is_none(), HEADER_WAIT);
    }
    match (slot.clone(), own) {
        (None, own) => {
            let (schema, line) = as_first(own);
            is_set.notify_all();
            (slot.insert(schema).clone(), line)
        }
        (Some(Schema::Header(first)), Some((columns, table))) if columns.begin_next_file(&table, &first) => {
            if columns != first {
                *slot = Some(Schema::Conflict);
            }
            as_first(Some((columns, table)))
        }
        (Some(schema), _) => (schema, None),
    }
}

impl Columns {
    /// Returns `None` unless the table clearly has a header with the input key.
    fn of(table: &Table, service: &Service) -> Option<Self> {
        Some(Self {
            text: table.text_column.filter(|_| table.ambiguity.is_none())?,
            delimiter: table.dialect.delimiter.unwrap_or(','),
            names: table.header.iter().map(|name| name.to_lowercase()).collect(),
            pair: pair_among(service, table.header.iter().map(String::as_str)),
        })
    }

    /// Whether these repeat all the names of the job's header, in any order. Any other row is a record, whatever it holds.
    fn begin_next_file(&self, table: &Table, first: &Self) -> bool {
        let (own, known) = (&self.names, &first.names);
        if known.len() == 1 || own.len() == 1 {
            return own == known && table.has_rows;
        }
        known.iter().all(|name| own.contains(name))
    }
}
