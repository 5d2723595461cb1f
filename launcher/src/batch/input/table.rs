//! Finds a table's separator and its header, under whatever stands above that, and names its cells.

use std::collections::HashSet;
use std::io;

use super::lines::Lines;
use super::rows::{Dialect, Row};
use crate::batch::prompt::Prompter;
use crate::batch::record::{Record, field, is_alike};

pub const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
/// The header is among this many rows.
const FIRST_ROWS: usize = 50;

#[derive(Clone)]
pub struct Table {
    pub dialect: Dialect,
    pub header_line: u64,
    /// As written, but trimmed.
    pub header: Vec<String>,
    /// Whether the header has the keys that the prompt needs.
    pub has_keys: bool,
    /// Whether all of the first rows have the header's cells, and those are several.
    pub is_regular: bool,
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
            let (dialect, mut lines) = (Dialect { separator: Some(separator), is_padded: false }, lines()?);
            let rows = std::iter::from_fn(|| dialect.next_row(&mut lines).transpose()).take(FIRST_ROWS);
            // Only a header is looked for, so a long text need not be kept.
            let short = |cells: Vec<String>| cells.iter().map(|cell| format!("{cell:.1000}")).collect();
            let rows = rows.filter_map(|row| row.map(|row| Some((row.line, short(row.cells.ok()?)))).transpose());
            readings.extend(Self::among(&rows.collect::<io::Result<Vec<_>>>()?, separator, prompter));
        }
        Ok(readings.into_iter().rev().max_by_key(|(table, fitting)| (table.has_keys, *fitting)).map(|(table, _)| table))
    }

    /// With how many of the `rows` speak for this separator.
    fn among(rows: &[(u64, Vec<String>)], separator: char, prompter: &Prompter) -> Option<(Self, usize)> {
        let as_wide = |width: usize| rows.iter().filter(|(_, cells)| cells.len() == width).count();
        let filled = |cells: &[String]| cells.iter().filter(|cell| !cell.trim().is_empty()).count();
        let usual = rows.iter().map(|(_, cells)| cells.len()).max_by_key(|&width| (as_wide(width), width))?;
        let has_keys = |cells: &[String]| prompter.keys_in(|key| cells.iter().any(|it| is_alike(it, key))).is_ok();
        // A title fills few of the cells, even where a spreadsheet has padded it to the table's width.
        let is_full = |cells: &[String]| cells.len() >= usual && 2 * filled(cells) > usual;
        let keyed: Vec<_> = rows.iter().filter(|(_, cells)| has_keys(cells)).collect();
        let first_full = rows.iter().find(|(_, cells)| is_full(cells));
        let first = match keyed[..] {
            // A title may be the key itself.
            [title, next, ..] if !is_full(&title.1) && first_full == Some(next) => Some(next),
            // So may the values of a column such as `type`, under a header that lacks it.
            [value, ..] if first_full.is_some_and(|it| it.0 < value.0) => {
                let follows_a_gap = rows.iter().all(|it| it.0 + 1 != value.0);
                Some(value).filter(|_| keyed.len() == 1 && (follows_a_gap || !prompter.named_keys().is_empty()))
            }
            _ => keyed.first().copied(),
        };
        let (line, cells) = first.or(first_full).or(rows.first())?;
        let dialect = Dialect {
            separator: Some(separator).filter(|_| cells.len() > 1),
            is_padded: cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' ')),
        };
        let header: Vec<_> = cells.iter().map(|cell| cell.trim().to_owned()).collect();
        let fitting = if header.len() > 1 { as_wide(header.len()) } else { 0 };
        let (names, has_keys, is_regular) = (names(&header), first.is_some(), fitting == rows.len().max(2));
        Some((Self { dialect, header_line: *line, header, has_keys, is_regular, names }, fitting))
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
