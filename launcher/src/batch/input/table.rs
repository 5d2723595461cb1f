//! Finds a table's separator and its header, under whatever stands above that, and names its cells.

use std::collections::HashSet;
use std::io;

use super::header::{FirstRows, is_numeric};
use super::lines::Lines;
use super::rows::{Dialect, Row};
use crate::batch::prompt::Prompter;
use crate::batch::record::{Record, field};

pub const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];

#[derive(Clone)]
pub struct Table {
    pub dialect: Dialect,
    pub header_line: u64,
    /// As written, but trimmed.
    pub header: Vec<String>,
    /// Whether the header has the keys that the prompt needs.
    pub has_keys: bool,
    /// Whether the first rows under the header all have its cells, and those are several.
    pub is_regular: bool,
    /// Whether it is regular in a way that prose with a comma on each line is not.
    pub is_evident: bool,
    /// The rows above the header that are as full as a record.
    pub full_titles: usize,
    /// One for each column, all different.
    names: Vec<String>,
}

impl Table {
    /// The likeliest reading with one of `separators`. `lines` starts the input again. An input without rows has none.
    pub fn find(
        lines: impl Fn() -> io::Result<Lines>,
        separators: &[char],
        prompter: &Prompter,
    ) -> io::Result<Option<Self>> {
        let mut readings = Vec::new();
        for &separator in separators {
            let first = FirstRows::read(Dialect { separator: Some(separator), is_padded: false }, lines()?)?;
            readings.extend(Self::among(&first, separator, prompter));
        }
        Ok(readings.into_iter().rev().max_by_key(|(table, fitting)| (table.has_keys, *fitting)).map(|(table, _)| table))
    }

    /// With how many of the `first` rows speak for this separator.
    fn among(first: &FirstRows, separator: char, prompter: &Prompter) -> Option<(Self, usize)> {
        let keyed = first.with_keys(prompter);
        let row = keyed.or_else(|| first.without_keys())?;
        let (cells, width) = (&row.cells, row.cells.len());
        let dialect = Dialect {
            separator: Some(separator).filter(|_| cells.len() > 1),
            is_padded: cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' ')),
        };
        let header: Vec<_> = cells.iter().map(|cell| cell.trim().to_owned()).collect();
        let below: Vec<_> = first.rows.iter().filter(|it| it.line > row.line).map(|it| &it.cells).collect();
        let is_regular = width > 1 && !below.is_empty() && below.iter().all(|cells| cells.len() == width);
        let has_numbers = |at: usize| !is_numeric(&header[at]) && below.iter().all(|cells| is_numeric(&cells[at]));
        let is_terse = !dialect.is_padded && header.iter().all(|name| name.split(' ').count() <= 3);
        let table = Self {
            dialect,
            header_line: row.line,
            has_keys: keyed.is_some(),
            is_regular,
            is_evident: is_regular && (is_terse || (0..width).any(has_numbers)),
            full_titles: first.full_above(row),
            names: names(&header),
            header,
        };
        Some((table, if width > 1 { first.as_wide_as(width) } else { 0 }))
    }

    pub fn record(&self, Row { line, cells }: Row) -> Record {
        let cells = match cells {
            Ok(cells) => cells,
            Err(fault) => return Record::faulty(line, fault),
        };
        let (columns, width) = (self.names.iter().zip(&self.header), self.names.len());
        // A separator at the end of each row is no column.
        let named = columns.zip(&cells).filter(|((_, written), cell)| !written.is_empty() || !cell.is_empty());
        let fault = cells.iter().skip(width).any(|cell| !cell.trim().is_empty()).then(|| {
            format!("the row has {} cells and the header {width}; a text with a separator needs quotes", cells.len())
        });
        Record { line, fields: named.map(|((name, _), cell)| field(name, cell)).collect(), fault }
    }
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
