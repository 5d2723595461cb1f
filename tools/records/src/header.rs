//! Finds which row of a table is its header.
//!
//! It is the first row, or the first under titles of one cell. No other row is ever taken for it, since the rows above
//! that one would be lost.

/// How many of a table's first rows are sampled to find its header.
pub const SAMPLE_ROWS: usize = 50;

/// One of a table's first rows.
pub struct SampleRow {
    pub line: u64,
    /// Empty if the row is malformed.
    pub cells: Vec<String>,
    pub follows_blank_line: bool,
}

/// The indexes count the sampled rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Header {
    At(usize),
    /// This row has the key, but may be a record.
    Ambiguous(usize, Ambiguity),
    /// No row has the key.
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ambiguity {
    /// The rows above it are not all titles.
    BelowOtherRows,
    /// Its cells are like those below them, as in a table without a header.
    LikeARecord,
    /// This earlier row has the key too.
    RivalRow(usize),
}

impl SampleRow {
    /// Whether only its first cell is filled, even where a spreadsheet has padded it to the table's width.
    pub fn is_title(&self) -> bool {
        self.cells.split_first().is_some_and(|(_, rest)| rest.iter().all(|cell| cell.trim().is_empty()))
    }

    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }
}

/// `text_column` returns the column that would hold the text if these cells were the header, or None if they lack the
/// key.
pub fn find_header(rows: &[SampleRow], text_column: impl Fn(&[String]) -> Option<usize>) -> Header {
    let keyed = |index: usize| Some((index, text_column(&rows.get(index)?.cells)?));
    let titles = rows.iter().take_while(|row| row.is_title()).count();
    let under_titles = keyed(titles).filter(|_| titles > 0 && fits_rows_below(rows, titles));
    let (index, column) = match (keyed(0), under_titles) {
        // A table of one column may have delimiters in its texts.
        (Some(_), Some(_)) if rows[0].cells.len() == 1 && !rows[titles].follows_blank_line => {
            return Header::Ambiguous(titles, Ambiguity::RivalRow(0));
        }
        (_, Some(found)) | (Some(found), None) => found,
        (None, None) => {
            let later = (1..rows.len()).filter_map(keyed).min_by_key(|&(index, _)| !rows[index].follows_blank_line);
            return later.map_or(Header::Absent, |(index, _)| Header::Ambiguous(index, Ambiguity::BelowOtherRows));
        }
    };
    // An export's details may stand above the table, as in `Description,Monthly export`.
    let is_double_spaced = rows[1..].iter().all(|row| row.follows_blank_line);
    let is_rival = |&later: &usize| {
        let (own, row) = (&rows[index], &rows[later]);
        let stands_out = row.follows_blank_line && !is_double_spaced
            || row.filled() >= 2 * own.filled()
            || labels_numeric_column(rows, later);
        let could_be = keyed(later).is_some() && !row.cells.iter().any(|cell| is_numeric(cell));
        could_be && stands_out && row.cells != own.cells && fits_rows_below(rows, later)
    };
    match (index + 1..rows.len()).find(is_rival) {
        Some(later) => Header::Ambiguous(later, Ambiguity::RivalRow(index)),
        None if is_like_a_record(rows, index, column) => Header::Ambiguous(index, Ambiguity::LikeARecord),
        None => Header::At(index),
    }
}

/// Whether the row at `index` has several cells, and most of the rows below it have as many.
pub fn fits_rows_below(rows: &[SampleRow], index: usize) -> bool {
    let (width, below) = (rows[index].cells.len(), &rows[index + 1..]);
    width > 1 && 2 * below.iter().filter(|row| row.cells.len() == width).count() > below.len()
}

/// Whether the row at `index` has a word above a column of numbers.
pub fn labels_numeric_column(rows: &[SampleRow], index: usize) -> bool {
    let is_name = |(column, cell): (usize, &String)| {
        let mut below = cells_below(rows, index, column).peekable();
        cell.contains(char::is_alphabetic) && below.peek().is_some() && below.all(is_numeric)
    };
    rows[index].cells.iter().enumerate().any(is_name)
}

/// Whether `cell` is a number, a date or a price.
pub fn is_numeric(cell: &str) -> bool {
    cell.contains(|it: char| it.is_ascii_digit()) && !cell.contains(char::is_alphabetic)
}

/// Whether the row is like `1,text,Hello` above `2,image,A cat`, where the key is only one of a column's values.
fn is_like_a_record(rows: &[SampleRow], index: usize, text: usize) -> bool {
    let (own, below) = (&rows[index].cells, &rows[index + 1..]);
    let is_sentence = |cell: &str| cell.trim_end().ends_with(['.', '!']) && (!below.is_empty() || cell.contains(' '));
    let is_like_its_column = |(column, cell): (usize, &String)| {
        is_numeric(cell) && cells_below(rows, index, column).all(is_numeric)
            || is_sentence(cell) && cells_below(rows, index, column).all(is_sentence)
    };
    let key_recurs = below.iter().any(|row| row.cells != *own && row.cells.get(text) == own.get(text));
    let has_labels = cells_below(rows, index, text).all(|cell| !cell.trim().contains(' '));
    let is_alike = key_recurs || own.iter().enumerate().any(is_like_its_column);
    own.len() > 1 && has_labels && is_alike && !labels_numeric_column(rows, index)
}

fn cells_below(rows: &[SampleRow], index: usize, column: usize) -> impl Iterator<Item = &str> {
    let cells = rows[index + 1..].iter().filter_map(move |row| row.cells.get(column));
    cells.map(String::as_str).filter(|cell| !cell.trim().is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header_of(table: &str) -> Header {
        let lines: Vec<_> = table.lines().collect();
        let sample = |(at, line): (usize, &&str)| SampleRow {
            line: at as u64 + 1,
            cells: line.split(',').map(str::to_owned).collect(),
            follows_blank_line: at > 0 && lines[at - 1].is_empty(),
        };
        let rows: Vec<_> = lines.iter().enumerate().filter(|(_, line)| !line.is_empty()).map(sample).collect();
        find_header(&rows, |cells| cells.iter().position(|cell| cell == "text"))
    }

    #[test]
    fn only_titles_stand_above_a_header() {
        for (table, expected) in [
            ("id,kind,text\n1,text,a\n2,image,b", Header::At(0)),
            ("id,text\n1,a\n2,text\n3,b", Header::At(0)),
            ("text\na\ntext\nCall,text,write", Header::At(0)),
            ("text,2023,2024\nA good year,1,2", Header::At(0)),
            ("Reviews\nMarch,\n\nid,text\n1,a", Header::At(2)),
            ("text,\nid,text\n1,a", Header::At(1)),
            ("author,kind,body\na,text,One.\nb,note,Two.", Header::Ambiguous(1, Ambiguity::BelowOtherRows)),
            ("a\ntext\nb", Header::Ambiguous(1, Ambiguity::BelowOtherRows)),
            ("Hello\nCall,text,write\nBye", Header::Ambiguous(1, Ambiguity::BelowOtherRows)),
            ("1,text,Hello\n2,image,A cat", Header::Ambiguous(0, Ambiguity::LikeARecord)),
            ("a,text,One.\nb,note,Two.", Header::Ambiguous(0, Ambiguity::LikeARecord)),
            ("a,text,x\nb,note,y\nc,text,z", Header::Ambiguous(0, Ambiguity::LikeARecord)),
            ("text,An export\nid,text\n1,a", Header::Ambiguous(1, Ambiguity::RivalRow(0))),
            ("text,An export\n\nwho,text\nAda,a\nBob,b", Header::Ambiguous(1, Ambiguity::RivalRow(0))),
            ("id,body\n1,a", Header::Absent),
        ] {
            assert_eq!(header_of(table), expected, "{table}");
        }
    }
}
