//! A recording's bytes, which can be read any number of times.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use symphonia::core::io::MediaSource;

/// A program that writes WAV to a pipe cannot know its size, and gives 0 or at least this much.
const WAV_PLACEHOLDER: u32 = 0x7fff_0000;
/// Real files have a handful of chunks before their samples.
const MOST_WAV_CHUNKS: usize = 64;

#[derive(Clone)]
pub struct Recording {
    bytes: Arc<Bytes>,
    len: u64,
}

enum Bytes {
    Memory(Vec<u8>),
    File(File),
}

impl From<Vec<u8>> for Recording {
    fn from(bytes: Vec<u8>) -> Self {
        Self { len: bytes.len() as u64, bytes: Arc::new(Bytes::Memory(bytes)) }
    }
}

impl Recording {
    pub fn of_file(file: File) -> io::Result<Self> {
        Ok(Self { len: file.metadata()?.len(), bytes: Arc::new(Bytes::File(file)) })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn reader(&self) -> Reader {
        Reader { unknown_sizes: self.placeholder_size().map(|at| [4, at]), recording: self.clone(), position: 0 }
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        match &*self.bytes {
            Bytes::Memory(bytes) => (&bytes[position.min(self.len) as usize..]).read(buffer),
            Bytes::File(file) => file.read_at(buffer, position),
        }
    }

    /// Where the size of a WAV file's samples stands, if it was never filled in.
    fn placeholder_size(&self) -> Option<u64> {
        let chunk = |position: u64| {
            let mut header = [[0; 4]; 2];
            let count = self.read_at(header.as_flattened_mut(), position).ok()?;
            (count == 8).then(|| (header[0], u32::from_le_bytes(header[1])))
        };
        let (_, whole) = chunk(0).filter(|(name, _)| name == b"RIFF")?;
        let mut position = 12;
        for _ in 0..MOST_WAV_CHUNKS {
            let (name, size) = chunk(position)?;
            if &name == b"data" {
                // An empty file may have other chunks after its samples, which its whole size then covers.
                let is_unset = size == 0 && u64::from(whole) + 8 != self.len;
                return (is_unset || size >= WAV_PLACEHOLDER && u64::from(size) > self.len).then_some(position + 4);
            }
            position += 8 + u64::from(size).next_multiple_of(2);
        }
        None
    }
}

pub(crate) struct Reader {
    recording: Recording,
    position: u64,
    /// Two 32-bit sizes that read as all ones, which is the only placeholder that the decoder knows.
    unknown_sizes: Option<[u64; 2]>,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.recording.read_at(buffer, self.position)?;
        let places = self.unknown_sizes.iter().flatten().flat_map(|&start| start..start + 4);
        for index in places.filter_map(|place| place.checked_sub(self.position)).filter(|&it| it < count as u64) {
            buffer[index as usize] = u8::MAX;
        }
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.recording.len.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

impl MediaSource for Reader {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.recording.len)
    }
}
