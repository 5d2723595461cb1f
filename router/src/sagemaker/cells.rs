//! CSV's rows, as cells. The `csv` crate would let a quote that is never closed take in the rows that follow.

use super::records::line_end;

/// A spreadsheet's columns.
const MOST_CELLS: usize = 16384;

pub(super) struct Row {
    pub(super) line: u64,
    /// None if a quote is never closed. The next line is then the next row.
    pub(super) cells: Option<Vec<String>>,
    pub(super) is_utf8: bool,
    /// Whether lines were skipped before it.
    pub(super) follows_a_gap: bool,
}

/// Those that have something written in them, if only `""`.
pub(super) struct Rows<B> {
    bytes: B,
    delimiter: u8,
    at: usize,
    line: u64,
}

impl Row {
    /// Its cells, but for the blank ones at its end.
    pub(super) fn filled(&self) -> usize {
        let last = self.cells.as_ref().and_then(|cells| cells.iter().rposition(|cell| !cell.trim().is_empty()));
        last.map_or(0, |last| last + 1)
    }
}

impl<B: AsRef<[u8]>> Rows<B> {
    pub(super) fn new(bytes: B, delimiter: u8) -> Self {
        Self { bytes, delimiter, at: 0, line: 1 }
    }
}

impl<B: AsRef<[u8]>> Iterator for Rows<B> {
    type Item = Row;

    fn next(&mut self) -> Option<Row> {
        let first_line = self.line;
        loop {
            let rest = self.bytes.as_ref().get(self.at..).filter(|rest| !rest.is_empty())?;
            let (line, (length, next)) = (self.line, line_end(rest));
            if rest[..length].iter().all(|&byte| byte == self.delimiter || byte.is_ascii_whitespace()) {
                (self.at, self.line) = (self.at + next, line + 1);
                continue;
            }
            let (cells, length) = cells(rest, self.delimiter).map_or((None, length), |(all, end)| (Some(all), end));
            let mut raw = &rest[..length + line_end(&rest[length..]).1];
            self.at += raw.len();
            let is_utf8 = str::from_utf8(raw).is_ok();
            while !raw.is_empty() {
                (raw, self.line) = (&raw[line_end(raw).1..], self.line + 1);
            }
            return Some(Row { line, cells, is_utf8, follows_a_gap: line > first_line });
        }
    }
}

/// The first row of `bytes`, and where it ends.
fn cells(bytes: &[u8], delimiter: u8) -> Option<(Vec<String>, usize)> {
    let text_of = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let ends_cell = |byte: &u8| [delimiter, b'\n', b'\r'].contains(byte);
    let spaces = |at: usize| at + bytes[at..].iter().take_while(|&&byte| byte == b' ').count();
    let (mut cells, mut at) = (Vec::new(), 0);
    loop {
        let (mut end, start) = (bytes[at..].iter().position(ends_cell).map_or(bytes.len(), |it| at + it), spaces(at));
        let mut cell = text_of(&bytes[at..end]);
        if let Some(inside) = bytes[start..].strip_prefix(b"\"") {
            let inside = &inside[..closing_quote(inside)?];
            let after = spaces(start + inside.len() + 2);
            if bytes.get(after).is_none_or(ends_cell) {
                (cell, end) = (text_of(inside).replace("\"\"", "\""), after);
            } else if line_end(inside).0 < inside.len() {
                // That quote opens a later row. On one line both are part of a text, as in `"No," she said`.
                return None;
            }
        }
        // Past any table's width, it only matters whether there are more.
        if cells.len() <= MOST_CELLS {
            cells.push(cell);
        } else if !cell.trim().is_empty() {
            cells[MOST_CELLS] = cell;
        }
        if bytes.get(end) != Some(&delimiter) {
            return Some((cells, end));
        }
        at = end + 1;
    }
}

/// The first that is not doubled.
fn closing_quote(bytes: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += bytes[at..].iter().position(|&byte| byte == b'"')?;
        if bytes.get(at + 1) != Some(&b'"') {
            return Some(at);
        }
        at += 2;
    }
}
