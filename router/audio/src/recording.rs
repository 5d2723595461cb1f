//! A recording's bytes, which can be read any number of times.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

#[derive(Clone)]
pub struct Recording {
    bytes: Arc<Bytes>,
    start: u64,
    len: u64,
}

enum Bytes {
    Memory(Vec<u8>),
    File(File),
}

impl From<Vec<u8>> for Recording {
    fn from(bytes: Vec<u8>) -> Self {
        Self { start: 0, len: bytes.len() as u64, bytes: Arc::new(Bytes::Memory(bytes)) }
    }
}

impl Recording {
    pub fn of_file(file: File) -> io::Result<Self> {
        Ok(Self { start: 0, len: file.metadata()?.len(), bytes: Arc::new(Bytes::File(file)) })
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// As much of the `range` as there is.
    pub(crate) fn slice(&self, range: Range<u64>) -> Self {
        let (start, end) = (range.start.min(self.len), range.end.min(self.len));
        Self { bytes: self.bytes.clone(), start: self.start + start, len: end.saturating_sub(start) }
    }

    pub(crate) fn after(&self, count: u64) -> Self {
        self.slice(count..self.len)
    }

    pub(crate) fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let Self { start, len, .. } = self.slice(position..position.saturating_add(buffer.len() as u64));
        let buffer = &mut buffer[..len as usize];
        match &*self.bytes {
            Bytes::Memory(bytes) => (&bytes[start as usize..]).read(buffer),
            Bytes::File(file) => file.read_exact_at(buffer, start).map(|()| buffer.len()),
        }
    }

    /// The bytes from `position` on, if there are so many.
    pub(crate) fn array<const LEN: usize>(&self, position: u64) -> Option<[u8; LEN]> {
        let mut bytes = [0; LEN];
        (self.read_at(&mut bytes, position).ok()? == LEN).then_some(bytes)
    }
}
