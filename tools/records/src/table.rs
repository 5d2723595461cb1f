//! Finds a table's delimiter and header, and turns its rows into records.

use std::collections::{HashMap, HashSet};
use std::io;

use crate::header::{
    Ambiguity, Header, SAMPLE_ROWS, SampleRow, find_header, fits_rows_below, is_numeric, labels_numeric_column,
};
use crate::record::{Record, field, quoted_list, same_name};
use crate::rows::{Dialect, Row, Rows};
use crate::text::Text;

#[derive(Clone)]
pub struct Table {
    pub dialect: Dialect,
    pub header_line: u64,
    /// The header's cells, trimmed. If no row has the key, the first row under any titles stands in for the header.
    pub header: Vec<String>,
    /// The column that holds the text, if the header has the key.
    pub text_column: Option<usize>,
    /// How many rows stand above the header.
    pub titles: usize,
    /// Why it is not clear which row is the header, and the line that may be.
    pub ambiguity: Option<(String, u64)>,
    pub has_rows: bool,
    /// Whether the header has several cells, and most of the first rows under it have as many.
    pub is_regular: bool,
    /// Whether it is a table in a way that prose with a comma on each line is not.
    pub is_evident: bool,
    /// A unique field name for each column.
    names: Vec<String>,
}

impl Table {
    /// The likeliest reading of `text` with one of the `delimiters`, or None if it has no rows. `text_column` returns
    /// the column that would hold the text under a header of these cells.
    pub fn find(
        text: &Text,
        delimiters: &[char],
        header_line: Option<u64>,
        text_column: &dyn Fn(&[String]) -> Option<usize>,
    ) -> io::Result<Option<Self>> {
        let mut candidates = Vec::new();
        for &delimiter in delimiters {
            let dialect = Dialect { delimiter: Some(delimiter), is_padded: false };
            let rows = sample(Rows::new(text, dialect, header_line.unwrap_or(1))?)?;
            candidates.extend(Self::candidate(&rows, delimiter, header_line.is_some(), text_column));
        }
        Ok(candidates.into_iter().rev().max_by_key(|(_, score)| *score).map(|(table, _)| table))
    }

    /// The score is whether any of the `rows` has the key, and then how many have the header's width.
    fn candidate(
        rows: &[SampleRow],
        delimiter: char,
        is_given: bool,
        text_column: &dyn Fn(&[String]) -> Option<usize>,
    ) -> Option<(Self, (bool, usize))> {
        let found = match is_given {
            true => text_column(&rows.first()?.cells).map_or(Header::Absent, |_| Header::At(0)),
            false => find_header(rows, text_column),
        };
        let first_wide = rows.iter().position(|row| !row.is_title() || is_given).unwrap_or(0);
        let (index, keyed) = match found {
            Header::Absent => (first_wide, first_wide),
            Header::Ambiguous(keyed, Ambiguity::BelowOtherRows) => (first_wide.min(keyed), keyed),
            Header::At(index) | Header::Ambiguous(index, _) => (index, index),
        };
        let SampleRow { cells, line, .. } = rows.get(index)?;
        let dialect = Dialect {
            delimiter: Some(delimiter).filter(|_| cells.len() > 1),
            is_padded: cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' ')),
        };
        let header: Vec<_> = cells.iter().map(|cell| cell.trim().to_owned()).collect();
        let is_regular = fits_rows_below(rows, index) || fits_rows_below(rows, keyed);
        let is_name = |name: &String| name.split(' ').count() <= 3 && !is_numeric(name);
        let is_terse = !dialect.is_padded && header.iter().all(is_name) && 2 * index < rows.len();
        let ambiguity = match (found, text_column(&rows[keyed].cells)) {
            (Header::Ambiguous(_, ambiguity), Some(column)) => Some(explain(rows, index, (keyed, column), ambiguity)),
            _ => None,
        };
        let labels_numbers = labels_numeric_column(rows, keyed);
        let table = Self {
            dialect,
            header_line: *line,
            text_column: text_column(cells),
            titles: index,
            ambiguity,
            has_rows: index + 1 < rows.len(),
            is_regular,
            is_evident: is_regular && is_terse || labels_numbers && (is_regular || found == Header::At(index)),
            names: unique_names(&header),
            header,
        };
        let width = rows[keyed].cells.len();
        let fitting = rows.iter().filter(|row| width > 1 && row.cells.len() == width).count();
        Some((table, (found != Header::Absent, fitting)))
    }

    /// The rows under the header.
    pub fn records(self, text: &Text) -> io::Result<impl Iterator<Item = io::Result<Record>> + use<>> {
        let mut rows = Rows::new(text, self.dialect, self.header_line)?.skip(1).peekable();
        let mut continues = false;
        Ok(std::iter::from_fn(move || {
            let row = rows.next()?;
            let next = rows.peek().and_then(|next| next.as_ref().ok());
            Some(row.map(|row| {
                let continued = std::mem::replace(&mut continues, next.is_some_and(|next| self.are_halves(&row, next)));
                self.record(row, continued || continues)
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
            Err(error) => return Record::malformed(line, error),
        };
        let (columns, width) = (self.names.iter().zip(&self.header), self.names.len());
        // A delimiter at the end of each row does not make a column.
        let named = columns.zip(&cells).filter(|((_, written), cell)| !written.is_empty() || !cell.is_empty());
        let uneven = |what: &str| format!("the row has {} cells and the header {width}; {what}", cells.len());
        let error = if cells.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
            Some(uneven("a text with a separator needs quotes"))
        } else if is_half {
            Some(uneven("a text with a line break needs quotes"))
        } else {
            let is_header = width > 1 && cells.iter().map(|cell| cell.trim()).eq(&self.header);
            is_header.then(|| "the row repeats the header, as where files were joined".into())
        };
        Record { line, fields: named.map(|((name, _), cell)| field(name, cell)).collect(), error }
    }

    /// Whether `record` is the header of a file that was joined to this one, with the columns in another order.
    pub fn is_reordered_by(&self, record: &Record) -> bool {
        let cell = |at: usize| serde_json::from_str::<String>(record.fields[at].1.get()).unwrap_or_default();
        let is_name = |at: usize| self.header.iter().any(|name| same_name(name, &cell(at)));
        let count = record.fields.len();
        count == self.header.len()
            && (0..count).all(is_name)
            && (0..count).map(cell).collect::<HashSet<_>>().len() == count
            && !(0..count).all(|at| same_name(&self.header[at], &cell(at)))
    }
}

/// The first rows, with long cells cut short, since they serve only to find the header.
fn sample(all: Rows) -> io::Result<Vec<SampleRow>> {
    let (mut rows, mut next_line) = (Vec::new(), u64::MAX);
    for row in all.take(SAMPLE_ROWS) {
        let Row { line, cells } = row?;
        let (cells, follows_blank_line) = (cells.unwrap_or_default(), line > next_line);
        next_line = line + 1 + cells.iter().map(|cell| cell.matches('\n').count() as u64).sum::<u64>();
        rows.push(SampleRow {
            line,
            cells: cells.iter().map(|cell| format!("{cell:.1000}")).collect(),
            follows_blank_line,
        });
    }
    Ok(rows)
}

/// The row at `keyed` has the key in this `column`, and the one at `index` is otherwise the likeliest header.
fn explain(rows: &[SampleRow], index: usize, (keyed, column): (usize, usize), ambiguity: Ambiguity) -> (String, u64) {
    let (line, key) = (rows[keyed].line, quoted_list([rows[keyed].cells[column].trim()]));
    let why = match ambiguity {
        Ambiguity::BelowOtherRows => {
            let first = &rows[if index < keyed { index } else { 0 }];
            format!(
                "line {line} has the cell {key}, but the rows above it would be lost; on line {} the keys found are {}",
                first.line,
                quoted_list(first.cells.iter().map(|cell| cell.trim()))
            )
        }
        Ambiguity::LikeARecord => format!("line {line} has the cell {key}, but looks like the records below it"),
        Ambiguity::RivalRow(earlier) => format!("lines {} and {line} both have the key in a cell", rows[earlier].line),
    };
    (why, line)
}

/// A column without a name is `column_3`, and the second `note` is `note_2`.
fn unique_names(header: &[String]) -> Vec<String> {
    let written: HashSet<_> = header.iter().collect();
    // The next suffix to try for each name, so that many columns of one name take linear time.
    let mut suffixes: HashMap<String, usize> = HashMap::new();
    let mut given = HashSet::new();
    let name = |(index, own): (usize, &String)| {
        let usual = if own.is_empty() { format!("column_{index}") } else { own.clone() };
        let suffix = suffixes.entry(usual.clone()).or_insert(1);
        let mut name = usual.clone();
        while name != *own && written.contains(&name) || !given.insert(name.clone()) {
            *suffix += 1;
            name = format!("{usual}_{suffix}");
        }
        name
    };
    (1..).zip(header).map(name).collect()
}
