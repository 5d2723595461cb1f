//! Splits CSV or TSV into rows of cells.
//!
//! The `csv` crate's reader is not used because it never reports a quoting error. It merges all the rows after an
//! unclosed quote into one cell, and drops the quotes of `"No," she said`. Here the first gets an error for its own
//! line only, and the second is kept as written.

use std::io;

use crate::lines::{Lines, is_blank};
use crate::text::{Item, Malformed, Options, Text};

#[derive(Clone, Copy)]
pub struct Dialect {
    /// A table of one column has none, so its cells may contain any.
    pub delimiter: Option<char>,
    /// Whether spaces after a delimiter are padding, like `skipinitialspace` in Python's `csv`.
    pub is_padded: bool,
}

pub struct Row {
    pub line: u64,
    pub cells: Result<Vec<String>, Malformed>,
}

/// Rows without a value are skipped. In a table of one column, `""` is an empty text and is kept.
pub struct Rows {
    lines: Lines,
    dialect: Dialect,
    options: Options,
}

/// What a cell that begins with a quote turns out to be.
enum Quoted {
    /// `last_line` is the line that it ends on, unless that is its first, and `rest` bytes of that line follow it.
    Cell {
        cell: String,
        last_line: Option<String>,
        rest: usize,
    },
    /// The quote is part of the text, as in `"No," she said`.
    Literal,
    Unclosed,
}

impl Iterator for Rows {
    type Item = io::Result<Row>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

impl Rows {
    pub fn new(text: &Text, dialect: Dialect, first_line: u64) -> io::Result<Self> {
        let mut lines = Lines::new(text)?;
        lines.skip_to(first_line)?;
        Ok(Self { lines, dialect, options: text.options })
    }

    fn read(&mut self) -> io::Result<Option<Row>> {
        while let Some(Item { line, text }) = self.lines.next().transpose()? {
            let is_kept = self.options.keeps_quoted_blanks && text.as_ref().is_ok_and(|text| text.contains('"'));
            let cells = match text {
                Ok(text) => self.split(text)?,
                Err(error) => Err(error),
            };
            let is_blank = cells.as_ref().is_ok_and(|cells| cells.iter().all(|cell| cell.trim().is_empty()));
            if !is_blank || is_kept || self.dialect.delimiter.is_none() {
                return Ok(Some(Row { line, cells }));
            }
        }
        Ok(None)
    }

    fn split(&mut self, mut line: String) -> io::Result<Result<Vec<String>, Malformed>> {
        let (Dialect { delimiter, is_padded }, Options { max_record_bytes, max_cells, .. }) =
            (self.dialect, self.options);
        let mut cells: Vec<String> = Vec::new();
        let (mut at, mut bytes) = (0, 0);
        loop {
            let rest = &line[at..];
            let quoted = match rest.trim_start_matches(' ').strip_prefix('"') {
                Some(inside) => self.read_quoted(inside, cells.len())?,
                None => Quoted::Literal,
            };
            let cell = match quoted {
                Quoted::Cell { cell, last_line, rest } => {
                    line = last_line.unwrap_or(line);
                    at = line.len() - rest;
                    cell
                }
                // TSV is often written without quoting, so there an unclosed quote is part of the text.
                Quoted::Unclosed if delimiter != Some('\t') => {
                    return Ok(Err(Malformed::UnclosedQuote(cells.len() + 1)));
                }
                Quoted::Literal | Quoted::Unclosed => {
                    let cell = &rest[..delimiter.and_then(|it| rest.find(it)).unwrap_or(rest.len())];
                    at += cell.len();
                    if is_padded { cell.trim_start_matches(' ') } else { cell }.to_owned()
                }
            };
            bytes += cell.len();
            if cells.len() <= max_cells {
                cells.push(cell);
            } else if !cell.trim().is_empty() {
                cells[max_cells] = cell;
            }
            if at == line.len() {
                return Ok(if bytes > max_record_bytes {
                    Err(Malformed::TooLong(max_record_bytes))
                } else {
                    Ok(cells)
                });
            }
            at += 1;
        }
    }

    /// Reads the cell in `column` whose opening quote is followed by `first`. Lines that turn out not to belong to the
    /// cell are pushed back.
    fn read_quoted(&mut self, first: &str, column: usize) -> io::Result<Quoted> {
        let (mut cell, mut lookahead) = (String::new(), String::new());
        let mut last_line: Option<String> = None;
        let mut error = None;
        loop {
            if let Some(after) = unquote(last_line.as_deref().unwrap_or(first), &mut cell) {
                let after = after.trim_start_matches(' ');
                let ends_cell = after.chars().next().is_none_or(|next| Some(next) == self.dialect.delimiter);
                // In TSV without quoting, one text may begin with a quote and a later one end with a quote.
                let spans_rows = self.dialect.delimiter == Some('\t')
                    && last_line.is_some()
                    && cell.contains('\t')
                    && are_tsv_rows(&lookahead, column + first.split('\t').count());
                match (ends_cell, after.len()) {
                    (true, rest) if !spans_rows => return Ok(Quoted::Cell { cell, last_line, rest }),
                    (false, _) if last_line.is_none() => return Ok(Quoted::Literal),
                    _ => break,
                }
            }
            cell.push('\n');
            if cell.len() > self.options.max_record_bytes {
                break;
            }
            match self.lines.read()?.map(|item| item.text) {
                Some(Ok(line)) => lookahead.extend([last_line.insert(line).as_str(), "\n"]),
                other => {
                    error = other.and_then(Result::err);
                    break;
                }
            }
        }
        self.lines.push_back(&lookahead, error);
        Ok(Quoted::Unclosed)
    }
}

/// Whether most of `lines` are TSV rows with `width` cells. A tab at the start of a line only indents a text.
fn are_tsv_rows(lines: &str, width: usize) -> bool {
    let lines = lines.split('\n').filter(|line| !is_blank(line));
    let rows = lines.clone().filter(|line| !line.starts_with('\t') && line.split('\t').count() == width);
    width > 1 && 2 * rows.count() > lines.count()
}

/// Appends `text` to `cell` up to its first quote that is not doubled, and returns what follows that quote.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_after_an_unclosed_quote_are_read_again_in_order() {
        let options = Options { max_record_bytes: 100, max_cells: 1, keeps_quoted_blanks: true };
        let text = Text::new(|| Ok(&b"\"open\r\na\r\n\r\n\"\"\r\xff\n\"b\nc\",,d,\n"[..]), options);
        let rows = Rows::new(&text, Dialect { delimiter: Some(','), is_padded: false }, 1).unwrap();
        let rows: Vec<_> = rows.map(Result::unwrap).map(|row| format!("{} {:?}", row.line, row.cells)).collect();
        let expected = [
            "1 Err(UnclosedQuote(1))",
            r#"2 Ok(["a"])"#,
            r#"4 Ok([""])"#,
            "5 Err(NotUtf8(1))",
            r#"6 Ok(["b\nc", "d"])"#,
        ];
        assert_eq!(rows, expected);
    }
}
