//! What the demuxer reads: a recording, without the parts that would mislead it.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use symphonia::core::io::MediaSource;

use crate::error::AudioError;
use crate::recording::Recording;
use crate::{tags, wav};

pub(crate) struct Source {
    /// It comes before the body.
    header: Vec<u8>,
    body: Recording,
    position: u64,
    /// Among bare MP3 or AAC frames, where the latest tag lies. Tags read as zeros there.
    tag: Option<Range<u64>>,
}

impl Source {
    pub(crate) fn new(recording: &Recording) -> Result<Self, AudioError> {
        if recording.len() == 0 {
            return Err(AudioError::Empty);
        }
        let file = tags::without_leading(recording);
        let (header, body, tag) = match &file.array(0).unwrap_or_default() {
            b"RIFF" | b"RF64" | b"BW64" => wav::rewritten(&file).map(|(header, body)| (header, body, None))?,
            b"fLaC" => (Vec::new(), tags::without_id3v1(file), None),
            [0xff, ..] => (Vec::new(), tags::without_id3v1(file), Some(0..0)),
            // Some programs pad a tag with zeros that its size leaves out.
            [0, 0, 0, 0] if file.len() < recording.len() => (Vec::new(), tags::without_id3v1(file), Some(0..0)),
            _ => (Vec::new(), file, None),
        };
        Ok(Self { header, body, position: 0, tag })
    }

    fn len(&self) -> u64 {
        self.header.len() as u64 + self.body.len()
    }

    fn read_body(&mut self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let Some(tag) = &mut self.tag else { return self.body.read_at(buffer, position) };
        // A tag may start in the buffer's last byte.
        let mut ahead = vec![0; buffer.len() + tags::HEADER_BYTES];
        let count = self.body.read_at(&mut ahead, position)?.min(buffer.len());
        for (index, place) in (0..count).zip(position..) {
            if let Some(length) = tags::length(&ahead[index..]).filter(|_| !tag.contains(&place)) {
                *tag = place..place + length;
            }
            buffer[index] = if tag.contains(&place) { 0 } else { ahead[index] };
        }
        Ok(count)
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match self.position.checked_sub(self.header.len() as u64) {
            Some(position) => self.read_body(buffer, position)?,
            None => (&self.header[self.position as usize..]).read(buffer)?,
        };
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Source {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.len().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

impl MediaSource for Source {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.len())
    }
}
