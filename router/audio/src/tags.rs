//! The tags that programs put before, after and between MP3, AAC and FLAC files. Cover art looks like frames to a
//! demuxer that searches for the next one.

use crate::recording::Recording;

/// So many bytes tell whether a tag starts, and how long it is.
pub(crate) const HEADER_BYTES: usize = 24;
const ID3V1_BYTES: u64 = 128;
/// Real files start with one tag, or a few if several programs have written to them.
const MOST_LEADING: usize = 16;

/// The length of the ID3v2 or APEv2 tag that `bytes` start with, if they do.
pub(crate) fn length(bytes: &[u8]) -> Option<u64> {
    match *bytes.first_chunk::<HEADER_BYTES>()? {
        [b'I', b'D', b'3', 2..=4, 0, flags, ..] if flags & 0xf == 0 && bytes[6..10].is_ascii() => {
            let footer = if flags & 0x10 == 0 { 0 } else { 10 };
            Some(10 + bytes[6..10].iter().fold(0, |size, &digit| size << 7 | u64::from(digit)) + footer)
        }
        // The flag tells a header from a footer, which ends its tag.
        [b'A', .., flags] if bytes.starts_with(b"APETAGEX") && flags & 0x20 != 0 => {
            Some(32 + u64::from(u32::from_le_bytes(*bytes[12..].first_chunk()?)))
        }
        _ => None,
    }
}

pub(crate) fn without_leading(recording: &Recording) -> Recording {
    let next = |rest: &Recording| Some(rest.after(length(&rest.array::<HEADER_BYTES>(0)?)?));
    std::iter::successors(Some(recording.clone()), next).take(MOST_LEADING).last().expect("it starts with one")
}

pub(crate) fn without_id3v1(recording: Recording) -> Recording {
    match recording.len().checked_sub(ID3V1_BYTES) {
        Some(start) if recording.array(start) == Some(*b"TAG") => recording.slice(0..start),
        _ => recording,
    }
}
