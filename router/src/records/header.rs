//! Which row of a table is its header.
//!
//! It is the first row, or the first under titles of one cell if something shows that those are no records. No other row
//! is ever taken for it, since the rows above that one would be lost.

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
    /// Those above it may be records.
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
    let under_titles =
        keyed(titles).filter(|_| titles > 0 && (fits_rows_below(rows, titles) || heads_numbers(rows, titles)));
    let has_gaps_all_over = rows.iter().skip(1).all(|row| row.follows_a_gap);
    let is_set_off = |place: usize| rows[place].follows_a_gap && !has_gaps_all_over;
    let (place, column) = match (keyed(0), under_titles) {
        // A table of one column may have separators in its texts.
        (Some(_), Some(_)) if rows[0].cells.len() == 1 && !rows[titles].follows_a_gap => {
            return Header::Unclear(titles, Doubt::Rival(0));
        }
        (first, Some((place, column))) if !is_set_off(place) && !is_plainly_a_header(rows, place, column) => {
            return Header::Unclear(place, first.map_or(Doubt::UnderRows, |_| Doubt::Rival(0)));
        }
        (_, Some(found)) | (Some(found), None) => found,
        (None, None) => {
            let later = (1..rows.len()).filter_map(keyed).min_by_key(|&(place, _)| !rows[place].follows_a_gap);
            return later.map_or(Header::Absent, |(place, _)| Header::Unclear(place, Doubt::UnderRows));
        }
    };
    // An export's details may stand above the table, as in `Description,Monthly export`.
    let is_rival = |&later: &usize| {
        let (own, row) = (&rows[place], &rows[later]);
        let stands_out = is_set_off(later) || row.filled() >= 2 * own.filled() || heads_numbers(rows, later);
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

/// Whether only remarks stand above the row at `place`, or it has names where those below it have numbers or prose.
fn is_plainly_a_header(rows: &[Glance], place: usize, text: usize) -> bool {
    let own = &rows[place].cells;
    let is_remark = |row: &Glance| ["sep=", "# "].iter().any(|mark| row.cells[0].starts_with(mark));
    let has_names = 2 * own.iter().filter(|cell| is_word(cell)).count() > own.len();
    let texts = || cells_below(rows, place, text);
    let heads_prose = has_names && 2 * texts().filter(|cell| !is_word(cell)).count() > texts().count();
    rows[..place].iter().all(is_remark) || heads_numbers(rows, place) || heads_prose
}

/// As `1,text,Hello` above `2,image,A cat`: the key is one of a column's labels, and the row is like the others.
fn is_like_a_record(rows: &[Glance], place: usize, text: usize) -> bool {
    let (own, below) = (&rows[place].cells, &rows[place + 1..]);
    let is_phrase = |cell: &str| cell.trim().contains(' ');
    let is_sentence = |cell: &str| cell.trim_end().ends_with(['.', '!']) && (!below.is_empty() || is_phrase(cell));
    let is_like_its_column = |(column, cell): (usize, &String)| {
        let cells = || cells_below(rows, place, column);
        let names_a_year = column > text && cell.trim().parse().is_ok_and(|year: u16| (1900..2100).contains(&year));
        is_numeric(cell) && !names_a_year && cells().all(is_numeric)
            || is_sentence(cell) && cells().all(is_sentence)
            || is_phrase(cell) && cells().any(is_phrase)
    };
    // A list of words may have the key once.
    let key_recurs = below.iter().filter(|row| row.cells != *own && row.cells.get(text) == own.get(text)).count() > 1;
    let is_alike = key_recurs || own.iter().enumerate().any(is_like_its_column);
    own.len() > 1 && cells_below(rows, place, text).all(is_word) && is_alike && !heads_numbers(rows, place)
}

/// As a column's name or a label is. Some scripts have no spaces, so it takes ASCII to tell.
fn is_word(cell: &str) -> bool {
    cell.trim().chars().all(|it| it.is_ascii_graphic())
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
            ("Ada,text,Hello there\nBob,image,A cat\nCy,video,A dog", Header::Unclear(0, Doubt::LikeARecord)),
            ("text,Hello there\nimage,A cat", Header::Unclear(0, Doubt::LikeARecord)),
            ("Good morning\nA house\nPlease call,text\nThanks,Bob", Header::Unclear(2, Doubt::UnderRows)),
            ("Good morning\n\nPlease call,text\n\nThanks,Bob", Header::Unclear(1, Doubt::UnderRows)),
            ("One.,\nTwo.,\nThree.,text\nFour,image\nFive.,video", Header::Unclear(2, Doubt::UnderRows)),
            ("Reviews\nwho,text\nAda,A good film\nBob,A bad film", Header::At(1)),
            ("Reviews\nid,text,note\n1,a\n2,b", Header::At(1)),
            ("sep=,\nwho,text\nAda,a", Header::At(1)),
            ("text,label\nword,noun\ntext,noun", Header::At(0)),
            ("label,text\nnoun,word\nnoun,text", Header::At(0)),
            ("text,2023,2024\napple,1,2\npear,3,4", Header::At(0)),
            ("text,In English\n早上好,Good morning", Header::At(0)),
            ("", Header::Absent),
            ("a,text,x\nb,note,y\nc,text,z\nd,text,w", Header::Unclear(0, Doubt::LikeARecord)),
            ("text,An export\nid,text\n1,a", Header::Unclear(1, Doubt::Rival(0))),
            ("text,An export\n\nwho,text\nAda,a\nBob,b", Header::Unclear(1, Doubt::Rival(0))),
            ("id,body\n1,a", Header::Absent),
        ] {
            assert_eq!(header_of(table), expected, "{table}");
        }
    }
}
