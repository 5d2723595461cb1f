//! The decoded input that every reader starts from, and the items that it is split into.

use std::io::{self, BufRead};

pub type Reader = Box<dyn BufRead + Send>;

/// UTF-8 text that can be read again from its start, since finding its format takes several passes.
pub struct Text {
    open: Box<dyn Fn() -> io::Result<Reader> + Send + Sync>,
    pub(crate) options: Options,
}

#[derive(Clone, Copy)]
pub struct Options {
    /// A longer record is malformed, and is never held in memory whole.
    pub max_record_bytes: usize,
    /// Past this many cells a row keeps only one more, which is blank only if all the rest are.
    pub max_cells: usize,
    /// Whether a row of only `""` is a record even in a table that has a delimiter.
    pub keeps_quoted_blanks: bool,
}

/// A line or a JSON value.
pub struct Item {
    /// The line that it begins on, counted from 1.
    pub line: u64,
    pub text: Result<String, Malformed>,
}

#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("the record has more than {0} bytes (--max-record-bytes)")]
    TooLong(usize),
    #[error("byte {0} of the record is not UTF-8, as the rest of the input is (--input-encoding)")]
    NotUtf8(usize),
    #[error("the quote that begins cell {0} is not closed (within --max-record-bytes)")]
    UnclosedQuote(usize),
    #[error("the input ends before its array does")]
    UnclosedArray,
    #[error("the record has no end: it is cut, or a bracket or a quote is wrong; the rest of the input was not read")]
    UnclosedValue,
}

impl Text {
    /// The readers that `open` returns may share a file position, since only the latest one is read.
    pub fn new<R: BufRead + Send + 'static>(
        open: impl Fn() -> io::Result<R> + Send + Sync + 'static,
        options: Options,
    ) -> Self {
        Self { open: Box::new(move || Ok(Box::new(open()?))), options }
    }

    pub(crate) fn open(&self) -> io::Result<Reader> {
        (self.open)()
    }
}

pub fn record_text(bytes: Vec<u8>, max_bytes: usize) -> Result<String, Malformed> {
    if bytes.len() > max_bytes {
        return Err(Malformed::TooLong(max_bytes));
    }
    let mut text = String::from_utf8(bytes).map_err(|it| Malformed::NotUtf8(it.utf8_error().valid_up_to() + 1))?;
    // Files that were concatenated have a byte-order mark each.
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}
