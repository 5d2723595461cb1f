//! WAV as recorders write it: RF64, sizes that are wrong or were never filled in, and chunks of their own in any order.
//! The demuxer takes only a strict header, so it gets a new one with nothing but the format.

use crate::error::AudioError;
use crate::recording::Recording;

/// A program that writes WAV to a pipe cannot know its size, and gives 0 or at least this much.
const PLACEHOLDER: u64 = 0x7fff_0000;
/// Real files have a handful of chunks before their samples.
const MOST_CHUNKS: usize = 256;
const MOST_FORMAT_BYTES: u64 = 1024;
/// The format tags of integers, floats, A-law and μ-law.
const UNCOMPRESSED: [u16; 4] = [1, 3, 6, 7];
const MP3: u16 = 0x55;
const EXTENSIBLE: u16 = 0xfffe;

/// The header that the demuxer is to read, and the samples that follow it.
pub(crate) fn rewritten(file: &Recording) -> Result<(Vec<u8>, Recording), AudioError> {
    if file.array(8).is_some_and(|form| form != *b"WAVE") {
        return Err(AudioError::UnknownFormat);
    }
    let lacks = |name| AudioError::Header(format!("it has no whole `{name}` chunk"));
    let (start, size) = find(file, b"fmt ").ok_or_else(|| lacks("fmt"))?;
    let mut format = vec![0; size.min(MOST_FORMAT_BYTES) as usize];
    if format.len() < 16 || file.read_at(&mut format, start).ok() != Some(format.len()) {
        return Err(lacks("fmt"));
    }
    let (start, size) = find(file, b"data").ok_or_else(|| lacks("data"))?;
    let size = data_size(file, size);
    let samples = file.slice(start..size.map_or(u64::MAX, |size| start.saturating_add(size)));

    let field = |at: usize| u16::from_le_bytes([format[at], format[at + 1]]);
    let tag = if field(0) == EXTENSIBLE && format.len() >= 40 { field(24) } else { field(0) };
    if tag == MP3 {
        return Ok((Vec::new(), samples));
    }
    // The speakers' places do not matter to an average, and narrow samples fill their bytes from the top.
    if UNCOMPRESSED.contains(&tag) {
        let bits = field(14).saturating_add(7) / 8 * 8;
        format = [&tag.to_le_bytes(), &format[2..14], &bits.to_le_bytes(), &[0, 0]].concat();
    }
    format.resize(format.len().next_multiple_of(2), 0);
    // The demuxer reads all ones as a size that is unknown, and then cannot tell what is missing.
    let size = match size.map(|size| (size, u32::try_from(size))) {
        Some((_, Ok(size))) => size,
        Some((size, Err(_))) if size > samples.len() => return Err(lacks("data")),
        _ => u32::MAX,
    };
    let [format_size, size] = [format.len() as u32, size].map(u32::to_le_bytes);
    Ok(([&b"RIFF\xff\xff\xff\xffWAVEfmt "[..], &format_size, &format, b"data", &size].concat(), samples))
}

/// Where the first chunk of this name has its contents, and the size that it gives.
fn find(file: &Recording, name: &[u8; 4]) -> Option<(u64, u64)> {
    let mut position = 12;
    for _ in 0..MOST_CHUNKS {
        let size = u64::from(u32::from_le_bytes(file.array(position + 4)?));
        if file.array(position)? == *name {
            return Some((position + 8, size));
        }
        position += 8 + size.next_multiple_of(2);
    }
    None
}

/// The size of the samples, unless it was never filled in. Their chunk has `given` this one.
fn data_size(file: &Recording, given: u64) -> Option<u64> {
    if let Some((sizes, _)) = find(file, b"ds64").filter(|_| given == u32::MAX.into()) {
        return Some(u64::from_le_bytes(file.array(sizes + 8)?)).filter(|size| (1..i64::MAX as u64).contains(size));
    }
    // An empty file may have other chunks after its samples, which its whole size then covers.
    let is_unset = given == 0 && u64::from(u32::from_le_bytes(file.array(4)?)) + 8 != file.len();
    let has_overflowed = file.len() > u32::MAX.into();
    (!is_unset && !has_overflowed && (given < PLACEHOLDER || given <= file.len())).then_some(given)
}
