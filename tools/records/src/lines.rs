//! Splits a text into lines that end in LF, CRLF or CR.

use std::collections::VecDeque;
use std::io::{self, BufRead};

use crate::text::{Item, Malformed, Reader, Text, record_text};

/// As an iterator it skips blank lines.
pub struct Lines {
    reader: Reader,
    max_bytes: usize,
    count: u64,
    /// Lines that were read ahead and pushed back. They are kept as bytes, so that many short ones take little memory.
    pushed_back: VecDeque<u8>,
    /// The malformed line that follows those, if one ended the lookahead.
    pushed_back_error: Option<Malformed>,
}

impl Lines {
    pub fn new(text: &Text) -> io::Result<Self> {
        let (reader, max_bytes) = (text.open()?, text.options.max_record_bytes);
        Ok(Self { reader, max_bytes, count: 0, pushed_back: VecDeque::new(), pushed_back_error: None })
    }

    /// The next line, blank or not.
    pub(crate) fn read(&mut self) -> io::Result<Option<Item>> {
        let text = if !self.pushed_back.is_empty() {
            read_line(&mut self.pushed_back, self.max_bytes)?
        } else if let Some(error) = self.pushed_back_error.take() {
            Some(Err(error))
        } else {
            read_line(&mut self.reader, self.max_bytes)?
        };
        self.count += u64::from(text.is_some());
        Ok(text.map(|text| Item { line: self.count, text }))
    }

    pub(crate) fn skip_to(&mut self, line: u64) -> io::Result<()> {
        while self.count + 1 < line && self.read()?.is_some() {}
        Ok(())
    }

    /// Makes the last `lines` that were read, each ending in LF, the next ones again, followed by the malformed one.
    pub(crate) fn push_back(&mut self, lines: &str, error: Option<Malformed>) {
        self.count -= lines.matches('\n').count() as u64 + u64::from(error.is_some());
        lines.bytes().rev().for_each(|byte| self.pushed_back.push_front(byte));
        self.pushed_back_error = error.or(self.pushed_back_error.take());
    }
}

impl Iterator for Lines {
    type Item = io::Result<Item>;

    fn next(&mut self) -> Option<Self::Item> {
        std::iter::from_fn(|| self.read().transpose())
            .find(|item| !matches!(item, Ok(Item { text: Ok(text), .. }) if is_blank(text)))
    }
}

pub fn is_blank(line: &str) -> bool {
    // DOS ends a file with Ctrl-Z.
    line.chars().all(|it| it.is_whitespace() || it == '\x1a')
}

fn read_line(reader: &mut dyn BufRead, max_bytes: usize) -> io::Result<Option<Result<String, Malformed>>> {
    if reader.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    let terminator = loop {
        let block = reader.fill_buf()?;
        let length = block.iter().position(|&byte| byte == b'\n' || byte == b'\r').unwrap_or(block.len());
        if bytes.len() <= max_bytes {
            bytes.extend_from_slice(&block[..length]);
        }
        let terminator = block.get(length).copied();
        reader.consume(length + usize::from(terminator.is_some()));
        if terminator.is_some() || length == 0 {
            break terminator;
        }
    };
    if terminator == Some(b'\r') && reader.fill_buf()?.starts_with(b"\n") {
        reader.consume(1);
    }
    Ok(Some(record_text(bytes, max_bytes)))
}
