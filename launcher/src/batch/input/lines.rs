//! A text's lines, whichever way they end, and never more of one than a record may have.

use std::collections::VecDeque;
use std::io;

use super::source::Text;

#[derive(Clone)]
pub struct Line {
    pub number: u64,
    /// Without its end, or why it cannot be read.
    pub text: Result<String, String>,
}

pub struct Lines {
    text: Text,
    pub most_bytes: usize,
    count: u64,
    given_back: VecDeque<Line>,
}

impl Line {
    pub fn is_blank(&self) -> bool {
        // DOS ends a file with Ctrl-Z.
        self.text.as_ref().is_ok_and(|text| text.chars().all(|it| it.is_whitespace() || it == '\x1a'))
    }
}

impl Lines {
    pub fn new(text: Text, most_bytes: usize) -> Self {
        Self { text, most_bytes, count: 0, given_back: VecDeque::new() }
    }

    pub fn next(&mut self) -> io::Result<Option<Line>> {
        if let Some(line) = self.given_back.pop_front() {
            return Ok(Some(line));
        }
        if self.text.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        let end = loop {
            let block = self.text.fill_buf()?;
            let length = block.iter().position(|&byte| byte == b'\n' || byte == b'\r').unwrap_or(block.len());
            if bytes.len() <= self.most_bytes {
                bytes.extend_from_slice(&block[..length]);
            }
            let end = block.get(length).copied();
            self.text.consume(length + usize::from(end.is_some()));
            if end.is_some() || length == 0 {
                break end;
            }
        };
        if end == Some(b'\r') && self.text.fill_buf()?.starts_with(b"\n") {
            self.text.consume(1);
        }
        self.count += 1;
        Ok(Some(Line { number: self.count, text: text_of(bytes, self.most_bytes) }))
    }

    pub fn next_filled(&mut self) -> io::Result<Option<Line>> {
        loop {
            match self.next()? {
                Some(line) if line.is_blank() => {}
                other => return Ok(other),
            }
        }
    }

    /// Makes line `number` the next one, from the start of the text.
    pub fn skip_to(&mut self, number: u64) -> io::Result<()> {
        while self.count + 1 < number && self.next()?.is_some() {}
        Ok(())
    }

    /// Makes `lines` the next ones again.
    pub fn give_back(&mut self, lines: Vec<Line>) {
        lines.into_iter().rev().for_each(|line| self.given_back.push_front(line));
    }
}

pub fn text_of(bytes: Vec<u8>, most_bytes: usize) -> Result<String, String> {
    if bytes.len() > most_bytes {
        return Err(too_long(most_bytes));
    }
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let at = error.utf8_error().valid_up_to() + 1;
        format!("byte {at} of the record is not UTF-8, as the rest of the input is (--input-encoding)")
    })?;
    // Files that were joined have a byte-order mark each.
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

pub fn too_long(most_bytes: usize) -> String {
    format!("the record has more than {most_bytes} bytes (--max-record-bytes)")
}
