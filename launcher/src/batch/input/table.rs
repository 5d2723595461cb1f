//! Finds a table's separator and its header, and names its cells.

use std::collections::HashSet;
use std::io;

use penstock_router::records::{
    Doubt, Glance, HEADER_ROWS, Header, find_header, fits_rows_below, heads_numbers, is_numeric,
};

use super::lines::Lines;
use super::rows::{Dialect, Row};
use crate::batch::prompt::Prompter;
use crate::batch::record::{Record, field, is_alike, listed};

pub const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];

#[derive(Clone)]
pub struct Table {
    pub dialect: Dialect,
    pub header_line: u64,
    /// As written, but trimmed. If no row has the keys that the prompt needs, it is the first under any titles.
    pub header: Vec<String>,
    /// Whether that row has those keys.
    pub has_keys: bool,
    /// The rows above the header.
    pub titles: usize,
    /// Why it is not clear which row is the header, and the line that may be.
    pub doubt: Option<(String, u64)>,
    /// Whether the header has several cells, and most of the first rows under it have as many.
    pub is_regular: bool,
    /// Whether it is a table in a way that prose with a comma on each line is not.
    pub is_evident: bool,
    /// One for each column, all different.
    names: Vec<String>,
}

impl Table {
    /// The likeliest reading with one of `separators`. `lines` starts the input again. An input without rows has none.
    pub fn find(
        lines: impl Fn() -> io::Result<Lines>,
        separators: &[char],
        header_line: Option<u64>,
        prompter: &Prompter,
    ) -> io::Result<Option<Self>> {
        let mut readings = Vec::new();
        for &separator in separators {
            let mut lines = lines()?;
            lines.skip_to(header_line.unwrap_or(1))?;
            let rows = first_rows(Dialect { separator: Some(separator), is_padded: false }, lines)?;
            readings.extend(Self::among(&rows, separator, header_line.is_some(), prompter));
        }
        Ok(readings.into_iter().rev().max_by_key(|(_, merit)| *merit).map(|(table, _)| table))
    }

    /// With what speaks for this separator: whether any of the `rows` has the keys, and how many fit the header.
    fn among(rows: &[Glance], separator: char, is_given: bool, prompter: &Prompter) -> Option<(Self, (bool, usize))> {
        let text_column = |cells: &[String]| {
            let place = |key: &str| cells.iter().position(|cell| is_alike(cell, key));
            place(prompter.keys_in(|key| place(key).is_some()).ok()?[0])
        };
        let found = match is_given {
            true => text_column(&rows.first()?.cells).map_or(Header::Absent, |_| Header::At(0)),
            false => find_header(rows, text_column),
        };
        let first_wide = rows.iter().position(|row| !row.is_title() || is_given).unwrap_or(0);
        let (place, keyed) = match found {
            Header::Absent => (first_wide, first_wide),
            Header::Unclear(keyed, Doubt::UnderRows) => (first_wide.min(keyed), keyed),
            Header::At(place) | Header::Unclear(place, _) => (place, place),
        };
        let Glance { cells, line, .. } = rows.get(place)?;
        let dialect = Dialect {
            separator: Some(separator).filter(|_| cells.len() > 1),
            is_padded: cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' ')),
        };
        let header: Vec<_> = cells.iter().map(|cell| cell.trim().to_owned()).collect();
        let is_regular = fits_rows_below(rows, place) || fits_rows_below(rows, keyed);
        let is_name = |name: &String| name.split(' ').count() <= 3 && !is_numeric(name);
        let is_terse = !dialect.is_padded && header.iter().all(is_name) && 2 * place < rows.len();
        let doubt = match (found, text_column(&rows[keyed].cells)) {
            (Header::Unclear(_, doubt), Some(column)) => Some(doubted(rows, place, (keyed, column), doubt)),
            _ => None,
        };
        let table = Self {
            dialect,
            header_line: *line,
            has_keys: text_column(cells).is_some(),
            titles: place,
            doubt,
            is_regular,
            is_evident: is_regular && is_terse
                || heads_numbers(rows, keyed) && (is_regular || found == Header::At(place)),
            names: names(&header),
            header,
        };
        let width = rows[keyed].cells.len();
        let fitting = rows.iter().filter(|row| width > 1 && row.cells.len() == width).count();
        Some((table, (found != Header::Absent, fitting)))
    }

    /// The rows under the header.
    pub fn records(self, mut lines: Lines) -> io::Result<impl Iterator<Item = io::Result<Record>>> {
        lines.skip_to(self.header_line)?;
        let dialect = self.dialect;
        let mut rows = std::iter::from_fn(move || dialect.next_row(&mut lines).transpose()).skip(1).peekable();
        let mut goes_on = false;
        Ok(std::iter::from_fn(move || {
            let row = rows.next()?;
            let next = rows.peek().and_then(|next| next.as_ref().ok());
            Some(row.map(|row| {
                let went_on = std::mem::replace(&mut goes_on, next.is_some_and(|next| self.are_halves(&row, next)));
                self.record(row, went_on || goes_on)
            }))
        }))
    }

    /// A line break in a cell without quotes makes two short rows of one. Rows may be short anyway, so it takes a
    /// number that begins only the first to tell.
    fn are_halves(&self, first: &Row, second: &Row) -> bool {
        let (Ok(first), Ok(second)) = (&first.cells, &second.cells) else { return false };
        let width = self.names.len();
        let make_a_row = first.len().max(second.len()) < width && first.len() + second.len() == width + 1;
        make_a_row && is_numeric(&first[0]) && second[0].contains(char::is_alphabetic)
    }

    fn record(&self, Row { line, cells }: Row, is_half: bool) -> Record {
        let cells = match cells {
            Ok(cells) => cells,
            Err(fault) => return Record::faulty(line, fault),
        };
        let (columns, width) = (self.names.iter().zip(&self.header), self.names.len());
        // A separator at the end of each row is no column.
        let named = columns.zip(&cells).filter(|((_, written), cell)| !written.is_empty() || !cell.is_empty());
        let uneven = |what: &str| format!("the row has {} cells and the header {width}; {what}", cells.len());
        let fault = if cells.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            Some(uneven("a text with a separator needs quotes"))
        } else if is_half {
            Some(uneven("a text with a line break needs quotes"))
        } else {
            let is_header = width > 1 && cells.iter().map(|cell| cell.trim()).eq(&self.header);
            is_header.then(|| "the row repeats the header, as where files were joined".into())
        };
        Record { line, fields: named.map(|((name, _), cell)| field(name, cell)).collect(), fault }
    }

    /// Whether `record` is the header of a file that was joined to this one, with the columns in another order.
    pub fn is_reordered_by(&self, record: &Record) -> bool {
        let cell = |at: usize| serde_json::from_str::<String>(record.fields[at].1.get()).unwrap_or_default();
        let is_name = |at: usize| self.header.iter().any(|name| is_alike(name, &cell(at)));
        let count = record.fields.len();
        count == self.header.len()
            && (0..count).all(is_name)
            && (0..count).map(cell).collect::<HashSet<_>>().len() == count
            && !(0..count).all(|at| is_alike(&self.header[at], &cell(at)))
    }
}

/// Their long cells are cut, since only a header is looked for.
fn first_rows(dialect: Dialect, mut lines: Lines) -> io::Result<Vec<Glance>> {
    let (mut rows, mut next_line) = (Vec::new(), u64::MAX);
    for row in std::iter::from_fn(|| dialect.next_row(&mut lines).transpose()).take(HEADER_ROWS) {
        let Row { line, cells } = row?;
        let (cells, follows_a_gap) = (cells.unwrap_or_default(), line > next_line);
        next_line = line + 1 + cells.iter().map(|cell| cell.matches('\n').count() as u64).sum::<u64>();
        rows.push(Glance { line, cells: cells.iter().map(|cell| format!("{cell:.1000}")).collect(), follows_a_gap });
    }
    Ok(rows)
}

/// The row at `keyed` has the key in this `column`, and the one at `place` is otherwise the likeliest header.
fn doubted(rows: &[Glance], place: usize, (keyed, column): (usize, usize), doubt: Doubt) -> (String, u64) {
    let (line, key) = (rows[keyed].line, listed([rows[keyed].cells[column].trim()]));
    let why = match doubt {
        Doubt::UnderRows => {
            let first = &rows[if place < keyed { place } else { 0 }];
            format!(
                "line {line} has the cell {key}, but the rows above it would be lost; on line {} the keys found are {}",
                first.line,
                listed(first.cells.iter().map(|cell| cell.trim()))
            )
        }
        Doubt::LikeARecord => format!("line {line} has the cell {key}, but looks like the records below it"),
        Doubt::Rival(earlier) => format!("lines {} and {line} both have the key in a cell", rows[earlier].line),
    };
    (why, line)
}

/// A column without a name is `column_3`, and the second `note` is `note_2`.
fn names(header: &[String]) -> Vec<String> {
    let (written, mut given): (HashSet<_>, _) = (header.iter().collect(), HashSet::new());
    let name = |(place, own): (usize, &String)| {
        let usual = if own.is_empty() { format!("column_{place}") } else { own.clone() };
        let mut names = [usual.clone()].into_iter().chain((2..).map(|count| format!("{usual}_{count}")));
        names.find(|name| (name == own || !written.contains(name)) && given.insert(name.clone())).unwrap_or(usual)
    };
    (1..).zip(header).map(name).collect()
}
