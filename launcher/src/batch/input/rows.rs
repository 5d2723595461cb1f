//! The rows of CSV or TSV, as cells.
//!
//! The `csv` crate takes any input in silence: after a quote that is never closed, the rows that follow become one cell.
//! Here that row gets an error, and the next line is the next row.

use std::io;

use super::lines::{Line, Lines, too_long};

#[derive(Clone, Copy)]
pub struct Dialect {
    /// A table of one column has none, and its cells may hold any.
    pub separator: Option<char>,
    /// Whether spaces after a separator are only layout.
    pub is_padded: bool,
}

pub struct Row {
    pub line: u64,
    pub cells: Result<Vec<String>, String>,
}

/// How a cell that begins with a quote goes on.
enum Quoted {
    /// With its last line, if that is another, and how many bytes of its last line follow it.
    Cell(String, Option<String>, usize),
    /// The quote was part of a text, as in `"No," she said`.
    Literal,
    Unclosed,
}

impl Dialect {
    /// Rows without a value are skipped, but for `""`, which is how a table of one column has an empty text.
    pub fn next_row(self, lines: &mut Lines) -> io::Result<Option<Row>> {
        while let Some(Line { number, text }) = lines.next_filled()? {
            let cells = match text {
                Ok(text) => self.cells(text, lines)?,
                Err(fault) => Err(fault),
            };
            let is_blank = cells.as_ref().is_ok_and(|cells| cells.iter().all(|cell| cell.trim().is_empty()));
            if !is_blank || self.separator.is_none() {
                return Ok(Some(Row { line: number, cells }));
            }
        }
        Ok(None)
    }

    fn cells(self, mut line: String, lines: &mut Lines) -> io::Result<Result<Vec<String>, String>> {
        let (mut cells, mut at, mut bytes) = (Vec::new(), 0, 0);
        loop {
            let rest = &line[at..];
            let quoted = match rest.trim_start_matches(' ').strip_prefix('"') {
                Some(inside) => self.quoted(inside, cells.len(), lines)?,
                None => Quoted::Literal,
            };
            let cell = match quoted {
                Quoted::Cell(cell, last_line, left) => {
                    line = last_line.unwrap_or(line);
                    at = line.len() - left;
                    cell
                }
                // Much TSV is written without quoting.
                Quoted::Unclosed if self.separator != Some('\t') => {
                    let cell = cells.len() + 1;
                    return Ok(Err(format!(
                        "the quote that begins cell {cell} is not closed (within --max-record-bytes)"
                    )));
                }
                Quoted::Literal | Quoted::Unclosed => {
                    let cell = &rest[..self.separator.and_then(|it| rest.find(it)).unwrap_or(rest.len())];
                    at += cell.len();
                    if self.is_padded { cell.trim_start_matches(' ') } else { cell }.to_owned()
                }
            };
            bytes += cell.len();
            cells.push(cell);
            if at == line.len() {
                return Ok(if bytes > lines.most_bytes { Err(too_long(lines.most_bytes)) } else { Ok(cells) });
            }
            at += 1;
        }
    }

    /// `first` follows the opening quote, and that follows `before` cells. Lines are taken only if they belong to the cell.
    fn quoted(self, first: &str, before: usize, lines: &mut Lines) -> io::Result<Quoted> {
        let (mut cell, mut taken) = (String::new(), Vec::<Line>::new());
        while let Ok(text) = taken.last().map_or(Ok(first), |line| line.text.as_deref()) {
            if let Some(after) = unquote(text, &mut cell).map(|after| after.trim_start_matches(' ')) {
                let left = after.len();
                match after.chars().next().is_none_or(|next| Some(next) == self.separator) {
                    // In TSV without quoting, one text may begin with a quote and a later one end with one.
                    true if self.separator == Some('\t')
                        && cell.contains('\t')
                        && are_rows(&taken, before + first.split('\t').count()) =>
                    {
                        break;
                    }
                    true => return Ok(Quoted::Cell(cell, taken.pop().and_then(|line| line.text.ok()), left)),
                    false if taken.is_empty() => return Ok(Quoted::Literal),
                    false => break,
                }
            }
            cell.push('\n');
            let has_room = cell.len() <= lines.most_bytes;
            let Some(line) = has_room.then(|| lines.next()).transpose()?.flatten() else { break };
            taken.push(line);
        }
        lines.give_back(taken);
        Ok(Quoted::Unclosed)
    }
}

/// Whether most of `lines` are rows of TSV with `width` cells. A tab that begins one only indents a text.
fn are_rows(lines: &[Line], width: usize) -> bool {
    let texts = lines.iter().filter(|line| !line.is_blank()).filter_map(|line| line.text.as_deref().ok());
    let rows = texts.clone().filter(|text| !text.starts_with('\t') && text.split('\t').count() == width);
    width > 1 && 2 * rows.count() > texts.count()
}

/// Adds `text` to `cell` up to its first quote that is not doubled, and returns what follows that.
fn unquote<'a>(mut text: &'a str, cell: &mut String) -> Option<&'a str> {
    while let Some((before, after)) = text.split_once('"') {
        cell.push_str(before);
        let Some(after) = after.strip_prefix('"') else { return Some(after) };
        cell.push('"');
        text = after;
    }
    cell.push_str(text);
    None
}
