//! Reads a pickle as plain data. Nothing in it is imported or called: a call stays a record of what would be called.
//!
//! Candle's reader is not used because it copies each memoized object, which a short file can make exponential, and
//! panics on a malformed tensor.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

/// A state dict takes about 25 for each tensor.
const MOST_OPERATIONS: usize = 1 << 22;
const LONGEST_TEXT: u64 = 1 << 20;

/// An index into [`Pickle::objects`].
pub(super) type Id = usize;

#[derive(Debug, PartialEq)]
pub(super) enum Object {
    /// None, a boolean, a float, bytes, or an integer past 64 bits.
    Other,
    Integer(i64),
    Text(String),
    /// A module's attribute, as `module.name`.
    Global(String),
    /// A tuple or a list.
    Items(Vec<Id>),
    /// Keys and values by turns.
    Dict(Vec<Id>),
    Call {
        callable: Id,
        arguments: Id,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
}

#[derive(Default)]
pub(super) struct Pickle {
    pub(super) objects: Vec<Object>,
    pub(super) root: Id,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

fn malformed(fault: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("its pickle {fault}"))
}

/// An unsigned little-endian number of `bytes` bytes.
fn number(from: &mut impl Read, bytes: usize) -> io::Result<u64> {
    let mut buffer = [0; 8];
    from.read_exact(&mut buffer[..bytes]).map(|()| u64::from_le_bytes(buffer))
}

/// Bytes that follow their count, which takes `width` bytes.
fn counted(from: &mut impl Read, width: usize) -> io::Result<Vec<u8>> {
    let (len, mut bytes) = (number(from, width)?, Vec::new());
    from.take(len.min(LONGEST_TEXT)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 == len { Ok(bytes) } else { Err(malformed(format!("has a string of {len} bytes"))) }
}

fn line(from: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    from.take(1000).read_line(&mut line).map(|_| line.trim_end().to_owned())
}

impl Pickle {
    /// Reads up to the end of one pickle, and no further.
    pub(super) fn read(from: &mut impl BufRead) -> io::Result<Self> {
        let mut pickle = Self::default();
        for _ in 0..MOST_OPERATIONS {
            match number(from, 1)? as u8 {
                b'.' => return Ok(Self { root: pickle.pop()?, ..pickle }),
                operation => pickle.apply(operation, from)?,
            }
        }
        Err(malformed(format!("has more than {MOST_OPERATIONS} operations")))
    }

    /// The operations of protocols 2 to 5 that tensors and plain containers use, by their codes in Python's `pickle`.
    fn apply(&mut self, operation: u8, from: &mut impl BufRead) -> io::Result<()> {
        let text = |bytes: Vec<u8>| Object::Text(String::from_utf8_lossy(&bytes).into_owned());
        let object = match operation {
            0x80 => return number(from, 1).map(drop),
            0x95 => return number(from, 8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'q' | b'r' | 0x94 | b'h' | b'j' => return self.memoize(operation, from),
            b'a' | b's' | b'e' | b'u' => return self.extend(operation),
            // An object's state, such as a state dict's `_metadata`.
            b'b' => return self.pop().map(drop),
            b'N' | 0x88 | 0x89 => Object::Other,
            b'G' => number(from, 8).map(|_| Object::Other)?,
            b'C' | b'B' => counted(from, if operation == b'C' { 1 } else { 4 }).map(|_| Object::Other)?,
            b'K' => Object::Integer(number(from, 1)? as i64),
            b'M' => Object::Integer(number(from, 2)? as i64),
            b'J' => Object::Integer((number(from, 4)? as i32).into()),
            0x8a => match &counted(from, 1)?[..] {
                bytes @ [.., 0..0x80] if bytes.len() <= 8 => {
                    Object::Integer(number(&mut &bytes[..], bytes.len())? as i64)
                }
                _ => Object::Other,
            },
            b'U' | 0x8c => text(counted(from, 1)?),
            b'T' | b'X' => text(counted(from, 4)?),
            b'c' => Object::Global(format!("{}.{}", line(from)?, line(from)?)),
            0x93 => match self.pop_many(2)?[..] {
                [module, name] => Object::Global(format!("{:.200}.{:.200}", self.text(module), self.text(name))),
                _ => Object::Other,
            },
            b')' | b']' => Object::Items(Vec::new()),
            0x85..=0x87 => Object::Items(self.pop_many(usize::from(operation - 0x84))?),
            b't' => Object::Items(self.pop_to_mark()?),
            b'}' => Object::Dict(Vec::new()),
            b'Q' => Object::Persistent(self.pop()?),
            b'R' | 0x81 => match (self.pop()?, self.pop()?) {
                (_, callable) if self.global(callable) == "collections.OrderedDict" => Object::Dict(Vec::new()),
                (arguments, callable) => Object::Call { callable, arguments },
            },
            other => return Err(malformed(format!("has the operation {other:#04x}, which no state dict uses"))),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    fn memoize(&mut self, operation: u8, from: &mut impl Read) -> io::Result<()> {
        let slot = match operation {
            0x94 => self.memo.len() as u64,
            b'q' | b'h' => number(from, 1)?,
            _ => number(from, 4)?,
        };
        if matches!(operation, b'h' | b'j') {
            self.stack.push(*self.memo.get(&slot).ok_or_else(|| malformed("recalls what it never kept"))?);
        } else {
            self.memo.insert(slot, self.top()?);
        }
        Ok(())
    }

    fn extend(&mut self, operation: u8) -> io::Result<()> {
        let more = match operation {
            b'a' => self.pop_many(1)?,
            b's' => self.pop_many(2)?,
            _ => self.pop_to_mark()?,
        };
        let container = self.top()?;
        if let Object::Items(items) | Object::Dict(items) = &mut self.objects[container] {
            items.extend(more);
        }
        Ok(())
    }

    fn top(&self) -> io::Result<Id> {
        self.stack.last().copied().ok_or_else(|| malformed("runs out of operands"))
    }

    fn pop(&mut self) -> io::Result<Id> {
        Ok(self.pop_many(1)?[0])
    }

    fn pop_many(&mut self, count: usize) -> io::Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(|| malformed("runs out of operands"))?;
        Ok(self.stack.split_off(start))
    }

    fn pop_to_mark(&mut self) -> io::Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_many(count.unwrap_or(usize::MAX))
    }

    /// It is empty for any other kind of object, like [`Pickle::global`] and [`Pickle::items`].
    pub(super) fn text(&self, id: Id) -> &str {
        if let Object::Text(text) = &self.objects[id] { text } else { "" }
    }

    pub(super) fn global(&self, id: Id) -> &str {
        if let Object::Global(name) = &self.objects[id] { name } else { "" }
    }

    pub(super) fn items(&self, id: Id) -> &[Id] {
        if let Object::Items(items) = &self.objects[id] { items } else { &[] }
    }

    pub(super) fn size(&self, id: Id) -> Option<usize> {
        if let Object::Integer(value) = self.objects[id] { value.try_into().ok() } else { None }
    }
}
