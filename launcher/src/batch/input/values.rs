//! The items of a JSON array, or objects that follow each other, one at a time. It only finds where each ends, so one
//! that is not valid costs no other.

use std::io;

use super::json::{Strings, is_remark};
use super::lines::{Line, text_of};
use super::source::Text;

pub struct Values {
    text: Text,
    most_bytes: usize,
    line: u64,
    last_byte: u8,
    is_in_array: bool,
}

impl Values {
    pub fn new(text: Text, most_bytes: usize) -> Self {
        Self { text, most_bytes, line: 1, last_byte: 0, is_in_array: false }
    }

    /// With the number of the line that it begins on.
    pub fn next(&mut self) -> io::Result<Option<Line>> {
        let cut = |number, what: &str| Ok(Some(Line { number, text: Err(format!("the input ends {what}")) }));
        loop {
            match self.peek()? {
                None if std::mem::take(&mut self.is_in_array) => return cut(self.line, "before its array does"),
                None => return Ok(None),
                Some(b'[') if !self.is_in_array => self.is_in_array = true,
                Some(b']') if self.is_in_array => self.is_in_array = false,
                Some(byte) if byte == b',' || byte.is_ascii_whitespace() => {}
                Some(_) => break,
            }
            self.advance()?;
        }
        let (number, is_bare) = (self.line, !matches!(self.peek()?, Some(b'{' | b'[' | b'"')));
        let (mut bytes, mut strings, mut depth) = (Vec::new(), Strings::default(), 0_usize);
        loop {
            let byte = match self.peek()? {
                None | Some(b'\n' | b'\r') if is_bare => break,
                Some(b',' | b']') if is_bare && !bytes.is_empty() && !is_remark(&bytes) => break,
                None => {
                    self.is_in_array = false;
                    return cut(number, "inside this record: it is cut, or a bracket is missing");
                }
                Some(byte) => byte,
            };
            self.advance()?;
            if bytes.len() <= self.most_bytes {
                bytes.push(byte);
            }
            match (strings.holds(byte), byte) {
                (false, b'{' | b'[') => depth += 1,
                (false, b'}' | b']') => depth = depth.saturating_sub(1),
                _ => {}
            }
            if !is_bare && depth == 0 && !strings.is_open() {
                break;
            }
        }
        Ok(Some(Line { number, text: text_of(bytes, self.most_bytes) }))
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        Ok(self.text.fill_buf()?.first().copied())
    }

    fn advance(&mut self) -> io::Result<()> {
        let byte = self.peek()?.unwrap_or_default();
        self.line += u64::from(byte == b'\r' || byte == b'\n' && self.last_byte != b'\r');
        self.last_byte = byte;
        self.text.consume(1);
        Ok(())
    }
}
