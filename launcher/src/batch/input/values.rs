//! The items of a JSON array, or objects that follow each other, one at a time. It only finds where each ends, so one
//! that is not valid costs no other.

use std::collections::VecDeque;
use std::io;

use super::json::{Strings, fault, is_remark};
use super::lines::{Line, text_of};
use super::source::Text;

/// These two keep the search for the item after a broken one from reading the input over and over.
const MOST_DEPTH: usize = 128;
const MOST_CHECKS: usize = 16;

pub struct Values {
    text: Text,
    /// What a broken item had swallowed.
    given_back: VecDeque<u8>,
    most_bytes: usize,
    place: Place,
    is_in_array: bool,
}

/// Of the next byte.
#[derive(Clone, Copy)]
struct Place {
    line: u64,
    column: usize,
    is_first_on_line: bool,
    follows_return: bool,
}

/// A brace in an item at which the next one may begin, with its offset.
type Brace = (usize, Place);

impl Values {
    pub fn new(text: Text, most_bytes: usize) -> Self {
        let place = Place { line: 1, column: 0, is_first_on_line: true, follows_return: false };
        Self { text, given_back: VecDeque::new(), most_bytes, place, is_in_array: false }
    }

    /// With the number of the line that it begins on.
    pub fn next(&mut self) -> io::Result<Option<Line>> {
        loop {
            let number = self.place.line;
            match self.peek()? {
                None if std::mem::take(&mut self.is_in_array) => {
                    return Ok(Some(Line { number, text: Err("the input ends before its array does".into()) }));
                }
                None => return Ok(None),
                Some(b'[') if !self.is_in_array => self.is_in_array = true,
                Some(b']') if self.is_in_array => self.is_in_array = false,
                Some(byte) if byte == b',' || byte.is_ascii_whitespace() => {}
                Some(b'{' | b'[' | b'"') => return Ok(Some(Line { number, text: self.enclosed()? })),
                Some(_) => return Ok(Some(Line { number, text: self.bare()? })),
            }
            self.advance()?;
        }
    }

    fn bare(&mut self) -> io::Result<Result<String, String>> {
        let mut bytes = Vec::new();
        loop {
            match self.peek()? {
                None | Some(b'\n' | b'\r') => break,
                Some(b',' | b']') if !bytes.is_empty() && !is_remark(&bytes) => break,
                Some(byte) => bytes.extend((bytes.len() <= self.most_bytes).then_some(byte)),
            }
            self.advance()?;
        }
        Ok(text_of(bytes, self.most_bytes))
    }

    /// If it turns out broken, it ends before a brace that begins a line in its own column, or before an object that
    /// has its own first key. A valid item may hold either.
    fn enclosed(&mut self) -> io::Result<Result<String, String>> {
        let (mut bytes, mut strings, mut depth, mut is_closed) = (Vec::new(), Strings::default(), 0_usize, false);
        let (column, mut last_brace, mut aligned) = (self.place.column, None::<Brace>, None::<Brace>);
        let (mut opening, mut checks) = (None, 0);
        let is_broken = |start: &[u8]| fault(start).is_some_and(|it| !it.is_eof());
        while let Some(byte) = self.peek()? {
            let (place, at) = (self.place, bytes.len());
            if let Some(brace) = aligned.filter(|_| at > self.most_bytes || depth > MOST_DEPTH) {
                return Ok(self.end_at(brace, bytes));
            }
            self.advance()?;
            if at <= self.most_bytes {
                bytes.push(byte);
                if byte == b'{' && at > 0 {
                    last_brace = Some((at, place));
                    if aligned.is_none() && place.is_first_on_line && place.column <= column && bytes[0] == b'{' {
                        aligned = last_brace;
                        if is_broken(&bytes) {
                            return Ok(self.end_at((at, place), bytes));
                        }
                    }
                } else if byte == b':' {
                    let opening = *opening.get_or_insert(bytes.len());
                    let is_sibling = |&(at, _): &Brace| bytes[at..] == bytes[..opening];
                    if let Some(brace) = last_brace.take().filter(|it| checks < MOST_CHECKS && is_sibling(it)) {
                        checks += 1;
                        if is_broken(&bytes) {
                            return Ok(self.end_at(aligned.unwrap_or(brace), bytes));
                        }
                    }
                }
            }
            match (strings.holds(byte), byte) {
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
        if let Some(brace) = aligned.filter(|_| fault(&bytes).is_some()) {
            return Ok(self.end_at(brace, bytes));
        }
        while !is_closed && self.peek()?.is_some_and(|byte| byte.is_ascii_whitespace()) {
            self.advance()?;
        }
        if is_closed || self.peek()?.is_some() {
            return Ok(text_of(bytes, self.most_bytes));
        }
        self.is_in_array = false;
        Ok(Err(
            "the record has no end: it is cut, or a bracket or a quote is wrong; the rest of the input was not read"
                .into(),
        ))
    }

    fn end_at(&mut self, (at, place): Brace, mut bytes: Vec<u8>) -> Result<String, String> {
        bytes.drain(at..).rev().for_each(|byte| self.given_back.push_front(byte));
        bytes.truncate(bytes.trim_ascii_end().len());
        self.place = place;
        text_of(bytes, self.most_bytes)
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        match self.given_back.front() {
            Some(&byte) => Ok(Some(byte)),
            None => Ok(self.text.fill_buf()?.first().copied()),
        }
    }

    fn advance(&mut self) -> io::Result<()> {
        let (byte, was) = (self.peek()?.unwrap_or_default(), self.place);
        let ends_line = matches!(byte, b'\r' | b'\n');
        self.place = Place {
            line: was.line + u64::from(ends_line && !(byte == b'\n' && was.follows_return)),
            column: if ends_line { 0 } else { was.column + 1 },
            is_first_on_line: ends_line || was.is_first_on_line && byte.is_ascii_whitespace(),
            follows_return: byte == b'\r',
        };
        if self.given_back.pop_front().is_none() {
            self.text.consume(1);
        }
        Ok(())
    }
}
