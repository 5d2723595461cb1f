//! Which row of a table is its header.
//!
//! It is the first row, or the first under titles of one cell. No other row is ever taken for it, since the rows above
//! that one would be lost.

/// How many of a table's first rows are looked at.
pub const HEADER_ROWS: usize = 50;

/// One of a table's first rows.
pub struct Glance {
    pub line: u64,
    /// None if the row cannot be read.
    pub cells: Vec<String>,
    pub follows_a_gap: bool,
}

/// With a row's place among the first rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Header {
    At(usize),
    /// This row has the key, but may be a record.
    Unclear(usize, Doubt),
    /// No row has the key.
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// Those above it are more than titles.
    UnderRows,
    /// Its cells are like those below them, as in a table without a header.
    LikeARecord,
    /// This earlier row has the key too.
    Rival(usize),
}

impl Glance {
    /// Only its first cell is filled, even where a spreadsheet has padded it to the table's width.
    pub fn is_title(&self) -> bool {
        self.cells.split_first().is_some_and(|(_, rest)| rest.iter().all(|cell| cell.trim().is_empty()))
    }

    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }
}

/// `text_column` says where a header with these cells would have the text, if they have the key.
pub fn find_header(rows: &[Glance], text_column: impl Fn(&[String]) -> Option<usize>) -> Header {
    let keyed = |place: usize| Some((place, text_column(&rows.get(place)?.cells)?));
    let titles = rows.iter().take_while(|row| row.is_title()).count();
    let under_titles = keyed(titles).filter(|_| titles > 0 && fits_rows_below(rows, titles));
    let (place, column) = match (keyed(0), under_titles) {
        // A table of one column may have separators in its texts.
        (Some(_), Some(_)) if rows[0].cells.len() == 1 && !rows[titles].follows_a_gap => {
            return Header::Unclear(titles, Doubt::Rival(0));
        }
        (_, Some(found)) | (Some(found), None) => found,
        (None, None) => {
            let later = (1..rows.len()).filter_map(keyed).min_by_key(|&(place, _)| !rows[place].follows_a_gap);
            return later.map_or(Header::Absent, |(place, _)| Header::Unclear(place, Doubt::UnderRows));
        }
    };
    // An export's details may stand above the table, as in `Description,Monthly export`.
    let has_gaps_all_over = rows[1..].iter().all(|row| row.follows_a_gap);
    let is_rival = |&later: &usize| {
        let (own, row) = (&rows[place], &rows[later]);
        let stands_out =
            row.follows_a_gap && !has_gaps_all_over || row.filled() >= 2 * own.filled() || heads_numbers(rows, later);
        let could_be = keyed(later).is_some() && !row.cells.iter().any(|cell| is_numeric(cell));
        could_be && stands_out && row.cells != own.cells && fits_rows_below(rows, later)
    };
    match (place + 1..rows.len()).find(is_rival) {
        Some(later) => Header::Unclear(later, Doubt::Rival(place)),
        None if is_like_a_record(rows, place, column) => Header::Unclear(place, Doubt::LikeARecord),
        None => Header::At(place),
    }
}

/// Whether the row at `place` has several cells, and most of the rows below it have as many.
pub fn fits_rows_below(rows: &[Glance], place: usize) -> bool {
    let (width, below) = (rows[place].cells.len(), &rows[place + 1..]);
    width > 1 && 2 * below.iter().filter(|row| row.cells.len() == width).count() > below.len()
}

/// Whether the row at `place` has a word above a column of numbers.
pub fn heads_numbers(rows: &[Glance], place: usize) -> bool {
    let is_name = |(column, cell): (usize, &String)| {
        let mut below = cells_below(rows, place, column).peekable();
        cell.contains(char::is_alphabetic) && below.peek().is_some() && below.all(is_numeric)
    };
    rows[place].cells.iter().enumerate().any(is_name)
}

/// A number, a date or a price.
pub fn is_numeric(cell: &str) -> bool {
    cell.contains(|it: char| it.is_ascii_digit()) && !cell.contains(char::is_alphabetic)
}

/// As `1,text,Hello` above `2,image,A cat`: the key is one of a column's labels, and the row is like the others.
fn is_like_a_record(rows: &[Glance], place: usize, text: usize) -> bool {
    let (own, below) = (&rows[place].cells, &rows[place + 1..]);
    let is_sentence = |cell: &str| cell.trim_end().ends_with(['.', '!']) && (!below.is_empty() || cell.contains(' '));
    let is_like_its_column = |(column, cell): (usize, &String)| {
        is_numeric(cell) && cells_below(rows, place, column).all(is_numeric)
            || is_sentence(cell) && cells_below(rows, place, column).all(is_sentence)
    };
    let key_recurs = below.iter().any(|row| row.cells != *own && row.cells.get(text) == own.get(text));
    let has_labels = cells_below(rows, place, text).all(|cell| !cell.trim().contains(' '));
    let is_alike = key_recurs || own.iter().enumerate().any(is_like_its_column);
    own.len() > 1 && has_labels && is_alike && !heads_numbers(rows, place)
}

fn cells_below(rows: &[Glance], place: usize, column: usize) -> impl Iterator<Item = &str> {
    let cells = rows[place + 1..].iter().filter_map(move |row| row.cells.get(column));
    cells.map(String::as_str).filter(|cell| !cell.trim().is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header_of(table: &str) -> Header {
        let lines: Vec<_> = table.lines().collect();
        let glance = |(at, line): (usize, &&str)| Glance {
            line: at as u64 + 1,
            cells: line.split(',').map(str::to_owned).collect(),
            follows_a_gap: at > 0 && lines[at - 1].is_empty(),
        };
        let rows: Vec<_> = lines.iter().enumerate().filter(|(_, line)| !line.is_empty()).map(glance).collect();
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
            ("author,kind,body\na,text,One.\nb,note,Two.", Header::Unclear(1, Doubt::UnderRows)),
            ("a\ntext\nb", Header::Unclear(1, Doubt::UnderRows)),
            ("Hello\nCall,text,write\nBye", Header::Unclear(1, Doubt::UnderRows)),
            ("1,text,Hello\n2,image,A cat", Header::Unclear(0, Doubt::LikeARecord)),
            ("a,text,One.\nb,note,Two.", Header::Unclear(0, Doubt::LikeARecord)),
            ("a,text,x\nb,note,y\nc,text,z", Header::Unclear(0, Doubt::LikeARecord)),
            ("text,An export\nid,text\n1,a", Header::Unclear(1, Doubt::Rival(0))),
            ("text,An export\n\nwho,text\nAda,a\nBob,b", Header::Unclear(1, Doubt::Rival(0))),
            ("id,body\n1,a", Header::Absent),
        ] {
            assert_eq!(header_of(table), expected, "{table}");
        }
    }
}
