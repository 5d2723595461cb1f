//! Splits a JSON array, or values that follow each other, into items. It only finds where each item ends, so an invalid
//! one does not take the others with it.

use std::collections::VecDeque;
use std::io;

use crate::json::{StringState, is_comment, syntax_error};
use crate::lines::Lines;
use crate::text::{Item, Malformed, Reader, Text, record_text};

/// These two limits keep recovery from a broken item linear in the size of the input.
const MAX_DEPTH: usize = 128;
const MAX_CHECKS: usize = 16;

pub struct Values {
    reader: Reader,
    /// Bytes that a broken item had swallowed, to be read again.
    pushed_back: VecDeque<u8>,
    max_bytes: usize,
    position: Position,
    is_strict: bool,
    is_in_array: bool,
}

/// The position of the next byte.
#[derive(Clone, Copy)]
struct Position {
    line: u64,
    column: usize,
    is_first_on_line: bool,
    follows_return: bool,
}

/// A brace inside an item where the next item may begin, with its offset.
type Brace = (usize, Position);

impl Iterator for Values {
    type Item = io::Result<Item>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

impl Values {
    /// Unwraps top-level arrays, and after a broken item looks for the start of the next.
    pub fn new(text: &Text) -> io::Result<Self> {
        let position = Position { line: 1, column: 0, is_first_on_line: true, follows_return: false };
        let (reader, max_bytes) = (text.open()?, text.options.max_record_bytes);
        Ok(Self { reader, pushed_back: VecDeque::new(), max_bytes, position, is_strict: false, is_in_array: false })
    }

    /// Takes an array for one item, and makes no attempt at recovery, so it reads each byte once.
    pub fn strict(text: &Text) -> io::Result<Self> {
        Ok(Self { is_strict: true, ..Self::new(text)? })
    }

    /// Whether a valid object spans several lines of `text`, which then cannot be read as JSON Lines. With `is_strict`,
    /// all its other values must be valid too.
    pub fn has_multiline_object(text: &Text, is_strict: bool) -> io::Result<bool> {
        let is_valid = |item: &Item| item.text.as_ref().is_ok_and(|text| syntax_error(text.as_bytes()).is_none());
        // Checking each line is much faster than splitting values, and settles the usual case.
        if Lines::new(text)?.all(|line| line.is_ok_and(|line| is_valid(&line))) {
            return Ok(false);
        }
        let mut is_found = false;
        for item in (Self { is_strict, ..Self::new(text)? }) {
            let item = item?;
            let is_multiline = item.text.as_ref().is_ok_and(|it| it.starts_with('{') && it.contains(['\n', '\r']));
            match is_valid(&item) {
                true => is_found |= is_multiline,
                false if is_strict => return Ok(false),
                false => {}
            }
        }
        Ok(is_found)
    }

    fn read(&mut self) -> io::Result<Option<Item>> {
        loop {
            let line = self.position.line;
            match self.peek()? {
                None if std::mem::take(&mut self.is_in_array) => {
                    return Ok(Some(Item { line, text: Err(Malformed::UnclosedArray) }));
                }
                None => return Ok(None),
                Some(b'[') if !self.is_in_array && !self.is_strict => self.is_in_array = true,
                Some(b']') if self.is_in_array => self.is_in_array = false,
                Some(byte) if byte == b',' || byte.is_ascii_whitespace() => {}
                Some(b'{' | b'[' | b'"') => return Ok(Some(Item { line, text: self.read_enclosed()? })),
                Some(_) => return Ok(Some(Item { line, text: self.read_bare()? })),
            }
            self.advance()?;
        }
    }

    fn read_bare(&mut self) -> io::Result<Result<String, Malformed>> {
        let mut bytes = Vec::new();
        loop {
            match self.peek()? {
                None | Some(b'\n' | b'\r') => break,
                Some(b',' | b']') if !bytes.is_empty() && !is_comment(&bytes) => break,
                Some(byte) => bytes.extend((bytes.len() <= self.max_bytes).then_some(byte)),
            }
            self.advance()?;
        }
        Ok(record_text(bytes, self.max_bytes))
    }

    /// Reads an object, an array or a string. If it turns out to be broken, it ends before a brace that begins a line
    /// in the same column, or before an object with the same first key. A valid item may contain either.
    fn read_enclosed(&mut self) -> io::Result<Result<String, Malformed>> {
        let (mut bytes, mut strings, mut depth, mut is_closed) = (Vec::new(), StringState::default(), 0_usize, false);
        let (column, mut last_brace, mut aligned) = (self.position.column, None::<Brace>, None::<Brace>);
        let (mut opening, mut checks) = (None, 0);
        let is_broken = |start: &[u8]| syntax_error(start).is_some_and(|it| !it.is_eof());
        while let Some(byte) = self.peek()? {
            let (position, at) = (self.position, bytes.len());
            if let Some(brace) = aligned.filter(|_| at > self.max_bytes || depth > MAX_DEPTH) {
                return Ok(self.end_at(brace, bytes));
            }
            self.advance()?;
            if at <= self.max_bytes {
                bytes.push(byte);
                if byte == b'{' && at > 0 && !self.is_strict {
                    last_brace = Some((at, position));
                    if aligned.is_none() && position.is_first_on_line && position.column <= column && bytes[0] == b'{' {
                        aligned = last_brace;
                        if is_broken(&bytes) {
                            return Ok(self.end_at((at, position), bytes));
                        }
                    }
                } else if byte == b':' {
                    let opening = *opening.get_or_insert(bytes.len());
                    let is_sibling = |&(at, _): &Brace| bytes[at..] == bytes[..opening];
                    if let Some(brace) = last_brace.take().filter(|it| checks < MAX_CHECKS && is_sibling(it)) {
                        checks += 1;
                        if is_broken(&bytes) {
                            return Ok(self.end_at(aligned.unwrap_or(brace), bytes));
                        }
                    }
                }
            }
            match (strings.contains(byte), byte) {
                (false, b'{' | b'[') => depth += 1,
                (false, b'}' | b']') => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth == 0 && !strings.is_open() {
                // An object that lacks its brace ends with the array's bracket.
                is_closed = (bytes[0], byte) != (b'{', b']');
                break;
            }
        }
        if let Some(brace) = aligned.filter(|_| syntax_error(&bytes).is_some()) {
            return Ok(self.end_at(brace, bytes));
        }
        while !is_closed && self.peek()?.is_some_and(|byte| byte.is_ascii_whitespace()) {
            self.advance()?;
        }
        if is_closed || self.peek()?.is_some() {
            return Ok(record_text(bytes, self.max_bytes));
        }
        self.is_in_array = false;
        Ok(Err(Malformed::UnclosedValue))
    }

    fn end_at(&mut self, (at, position): Brace, mut bytes: Vec<u8>) -> Result<String, Malformed> {
        bytes.drain(at..).rev().for_each(|byte| self.pushed_back.push_front(byte));
        bytes.truncate(bytes.trim_ascii_end().len());
        self.position = position;
        record_text(bytes, self.max_bytes)
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        match self.pushed_back.front() {
            Some(&byte) => Ok(Some(byte)),
            None => Ok(self.reader.fill_buf()?.first().copied()),
        }
    }

    fn advance(&mut self) -> io::Result<()> {
        let (byte, was) = (self.peek()?.unwrap_or_default(), self.position);
        let ends_line = matches!(byte, b'\r' | b'\n');
        self.position = Position {
            line: was.line + u64::from(ends_line && !(byte == b'\n' && was.follows_return)),
            column: if ends_line { 0 } else { was.column + 1 },
            is_first_on_line: ends_line || was.is_first_on_line && byte.is_ascii_whitespace(),
            follows_return: byte == b'\r',
        };
        if self.pushed_back.pop_front().is_none() {
            self.reader.consume(1);
        }
        Ok(())
    }
}
