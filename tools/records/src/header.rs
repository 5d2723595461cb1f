//! Finds which row of a table is its header.
//!
//! It is the first row, or the first under titles of one cell if something shows that those are no records. No other row
//! is ever taken for it, since the rows above that one would be lost.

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
    /// The rows above it may be records.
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
    let under_titles =
        keyed(titles).filter(|_| titles > 0 && (fits_rows_below(rows, titles) || labels_numeric_column(rows, titles)));
    let is_double_spaced = rows.iter().skip(1).all(|row| row.follows_blank_line);
    let is_set_off = |index: usize| rows[index].follows_blank_line && !is_double_spaced;
    let (index, column) = match (keyed(0), under_titles) {
        // A table of one column may have delimiters in its texts.
        (Some(_), Some(_)) if rows[0].cells.len() == 1 && !rows[titles].follows_blank_line => {
            return Header::Ambiguous(titles, Ambiguity::RivalRow(0));
        }
        (first, Some((index, column))) if !is_set_off(index) && !is_plainly_a_header(rows, index, column) => {
            return Header::Ambiguous(index, first.map_or(Ambiguity::BelowOtherRows, |_| Ambiguity::RivalRow(0)));
        }
        (_, Some(found)) | (Some(found), None) => found,
        (None, None) => {
            let later = (1..rows.len()).filter_map(keyed).min_by_key(|&(index, _)| !rows[index].follows_blank_line);
            return later.map_or(Header::Absent, |(index, _)| Header::Ambiguous(index, Ambiguity::BelowOtherRows));
        }
    };
    // An export's details may stand above the table, as in `Description,Monthly export`.
    let is_rival = |&later: &usize| {
        let (own, row) = (&rows[index], &rows[later]);
        let stands_out = is_set_off(later) || row.filled() >= 2 * own.filled() || labels_numeric_column(rows, later);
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

/// Whether only remarks stand above the row at `index`, or it has names where those below it have numbers or prose.
fn is_plainly_a_header(rows: &[SampleRow], index: usize, text: usize) -> bool {
    let own = &rows[index].cells;
    let is_remark = |row: &SampleRow| ["sep=", "# "].iter().any(|mark| row.cells[0].starts_with(mark));
    let has_names = 2 * own.iter().filter(|cell| is_word(cell)).count() > own.len();
    let texts = || cells_below(rows, index, text);
    let heads_prose = has_names && 2 * texts().filter(|cell| !is_word(cell)).count() > texts().count();
    rows[..index].iter().all(is_remark) || labels_numeric_column(rows, index) || heads_prose
}

/// Whether the row is like `1,text,Hello` above `2,image,A cat`, where the key is only one of a column's values.
fn is_like_a_record(rows: &[SampleRow], index: usize, text: usize) -> bool {
    let (own, below) = (&rows[index].cells, &rows[index + 1..]);
    let is_phrase = |cell: &str| cell.trim().contains(' ');
    let is_sentence = |cell: &str| cell.trim_end().ends_with(['.', '!']) && (!below.is_empty() || is_phrase(cell));
    let is_like_its_column = |(column, cell): (usize, &String)| {
        let cells = || cells_below(rows, index, column);
        let names_a_year = column > text && cell.trim().parse().is_ok_and(|year: u16| (1900..2100).contains(&year));
        is_numeric(cell) && !names_a_year && cells().all(is_numeric)
            || is_sentence(cell) && cells().all(is_sentence)
            || is_phrase(cell) && cells().any(is_phrase)
    };
    // A list of words may have the key once.
    let key_recurs = below.iter().filter(|row| row.cells != *own && row.cells.get(text) == own.get(text)).count() > 1;
    let is_alike = key_recurs || own.iter().enumerate().any(is_like_its_column);
    own.len() > 1 && cells_below(rows, index, text).all(is_word) && is_alike && !labels_numeric_column(rows, index)
}

/// As a column's name or a label is. Some scripts have no spaces, so it takes ASCII to tell.
fn is_word(cell: &str) -> bool {
    cell.trim().chars().all(|it| it.is_ascii_graphic())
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
            ("Ada,text,Hello there\nBob,image,A cat\nCy,video,A dog", Header::Ambiguous(0, Ambiguity::LikeARecord)),
            ("text,Hello there\nimage,A cat", Header::Ambiguous(0, Ambiguity::LikeARecord)),
            ("Good morning\nA house\nPlease call,text\nThanks,Bob", Header::Ambiguous(2, Ambiguity::BelowOtherRows)),
            ("Good morning\n\nPlease call,text\n\nThanks,Bob", Header::Ambiguous(1, Ambiguity::BelowOtherRows)),
            ("One.,\nTwo.,\nThree.,text\nFour,image\nFive.,video", Header::Ambiguous(2, Ambiguity::BelowOtherRows)),
            ("Reviews\nwho,text\nAda,A good film\nBob,A bad film", Header::At(1)),
            ("Reviews\nid,text,note\n1,a\n2,b", Header::At(1)),
            ("sep=,\nwho,text\nAda,a", Header::At(1)),
            ("text,label\nword,noun\ntext,noun", Header::At(0)),
            ("label,text\nnoun,word\nnoun,text", Header::At(0)),
            ("text,2023,2024\napple,1,2\npear,3,4", Header::At(0)),
            ("text,In English\n早上好,Good morning", Header::At(0)),
            ("", Header::Absent),
            ("a,text,x\nb,note,y\nc,text,z\nd,text,w", Header::Ambiguous(0, Ambiguity::LikeARecord)),
            ("text,An export\nid,text\n1,a", Header::Ambiguous(1, Ambiguity::RivalRow(0))),
            ("text,An export\n\nwho,text\nAda,a\nBob,b", Header::Ambiguous(1, Ambiguity::RivalRow(0))),
            ("id,body\n1,a", Header::Absent),
        ] {
            assert_eq!(header_of(table), expected, "{table}");
        }
    }
}
