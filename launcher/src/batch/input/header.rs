//! Tells a table's header from the titles above it, and from a row that only has the key as a value.

use std::io;

use super::lines::Lines;
use super::rows::Dialect;
use crate::batch::prompt::Prompter;
use crate::batch::record::is_alike;

/// The header is among this many rows.
const FIRST_ROWS: usize = 50;

pub struct FirstRows {
    pub rows: Vec<Glance>,
    usual_width: usize,
}

/// A row whose long cells are cut, since only a header is looked for.
pub struct Glance {
    pub line: u64,
    pub cells: Vec<String>,
    follows_a_gap: bool,
}

impl FirstRows {
    pub fn read(dialect: Dialect, mut lines: Lines) -> io::Result<Self> {
        let (mut rows, mut next_line) = (Vec::new(), 1);
        for row in std::iter::from_fn(|| dialect.next_row(&mut lines).transpose()).take(FIRST_ROWS) {
            let row = row?;
            let follows_a_gap = row.line > next_line;
            next_line =
                row.line + 1 + row.cells.iter().flatten().map(|it| it.matches('\n').count() as u64).sum::<u64>();
            let cells = row.cells.map(|cells| cells.iter().map(|cell| format!("{cell:.1000}")).collect());
            rows.extend(cells.map(|cells| Glance { line: row.line, cells, follows_a_gap }));
        }
        let mut first = Self { rows, usual_width: 0 };
        let widths = first.rows.iter().map(|row| row.cells.len());
        first.usual_width = widths.max_by_key(|&width| (first.as_wide_as(width), width)).unwrap_or_default();
        Ok(first)
    }

    pub fn as_wide_as(&self, width: usize) -> usize {
        self.rows.iter().filter(|row| row.cells.len() == width).count()
    }

    pub fn full_above(&self, row: &Glance) -> usize {
        self.rows.iter().filter(|it| it.line < row.line && self.is_full(it)).count()
    }

    /// The header that has the keys which the prompt needs.
    pub fn with_keys(&self, prompter: &Prompter) -> Option<&Glance> {
        let keyed: Vec<_> = self.rows.iter().filter(|row| row.keys(prompter).is_some()).collect();
        let is_first_full = |row: &Glance| self.is_full(row) && self.full_above(row) == 0;
        match keyed[..] {
            // A title may be the key itself.
            [title, next, ..] if !self.is_full(title) && is_first_full(next) => Some(next),
            [first, ..] if self.full_above(first) == 0 => Some(first),
            // So may the values of a column such as `type`, under a header that lacks it.
            _ => {
                keyed.into_iter().filter(|row| self.is_under_titles(row, prompter)).max_by_key(|row| row.follows_a_gap)
            }
        }
    }

    /// The likeliest header, whatever its names.
    pub fn without_keys(&self) -> Option<&Glance> {
        let mut full = self.rows.iter().filter(|row| self.is_full(row));
        full.clone().take(2).find(|row| !row.has_a_number()).or(full.next()).or(self.rows.first())
    }

    /// A title fills few of the cells, even where a spreadsheet has padded it to the table's width.
    fn is_full(&self, Glance { cells, .. }: &Glance) -> bool {
        let filled = cells.iter().filter(|cell| !cell.trim().is_empty()).count();
        cells.len() >= self.usual_width && 2 * filled > self.usual_width
    }

    /// Whether `row` is a header, although full rows stand above it.
    fn is_under_titles(&self, row: &Glance, prompter: &Prompter) -> bool {
        let is_set_off = row.follows_a_gap && !self.rows[1..].iter().all(|it| it.follows_a_gap);
        let keys = row.keys(prompter).unwrap_or_default();
        let has_it_too = |other: &Glance| {
            let is_shared =
                |(own, its): (&String, &String)| keys.iter().any(|key| is_alike(own, key) && is_alike(its, key));
            other.cells != row.cells && row.cells.iter().zip(&other.cells).any(is_shared)
        };
        (is_set_off || self.full_above(row) == 1) && !row.has_a_number() && !self.rows.iter().any(has_it_too)
    }
}

impl Glance {
    fn keys<'a>(&self, prompter: &'a Prompter) -> Option<Vec<&'a str>> {
        prompter.keys_in(|key| self.cells.iter().any(|cell| is_alike(cell, key))).ok()
    }

    fn has_a_number(&self) -> bool {
        self.cells.iter().any(|cell| is_numeric(cell))
    }
}

/// A number, a date or a price.
pub fn is_numeric(cell: &str) -> bool {
    cell.contains(|it: char| it.is_ascii_digit()) && !cell.contains(char::is_alphabetic)
}
