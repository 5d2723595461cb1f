//! The ways in which safetensors checkpoints pack codes into bytes. It is here because this crate is built for speed.

use std::ops::Range;

const WORD: usize = size_of::<u32>();

/// Some rows of codes, as they were saved.
pub struct PackedCodes {
    pub packing: Packing,
    pub bits: usize,
    pub columns: usize,
    pub bytes: Vec<u8>,
}

/// A *stream* is a run of little-endian bytes that has its first code in the lowest bits. A code may straddle two.
#[derive(Clone, Copy)]
pub enum Packing {
    /// Each row is a stream of `stride` bytes.
    Streams { stride: usize },
    /// Two's-complement bytes. Their codes are 128 more.
    SignedBytes,
    /// GPTQ's: each row is a stream of 32-bit words, and the words of all `rows` take turns.
    TransposedWords { rows: usize },
    /// AWQ's: each column has `words` words, each with the even ones of a few rows and then the odd ones. The first word
    /// begins with `skipped` other rows.
    Interleaved { words: usize, skipped: usize },
    /// That of bitsandbytes: high nibbles come first, and rows are not padded. The bytes begin with `skipped` other codes.
    HighNibbles { skipped: usize },
}

impl PackedCodes {
    /// Writes a byte for each code of `rows`. `spare` is scratch space.
    pub fn unpack(&self, rows: Range<usize>, to: &mut [u8], spare: &mut Vec<u8>) {
        let Self { packing, bits, columns, ref bytes } = *self;
        let outputs = rows.clone().zip(to.chunks_mut(columns));
        match packing {
            Packing::Streams { stride } => outputs.for_each(|(row, to)| from_stream(bits, &bytes[row * stride..], to)),
            Packing::SignedBytes => {
                to.iter_mut().zip(&bytes[rows.start * columns..]).for_each(|(to, byte)| *to = byte ^ 0x80);
            }
            Packing::TransposedWords { rows: all } => {
                let stride = bytes.len() / all;
                spare.resize(rows.len() * stride, 0);
                let gathered = spare.as_chunks_mut::<WORD>().0;
                for (index, words) in bytes.as_chunks::<WORD>().0.chunks(all).enumerate() {
                    let places = gathered[index..].iter_mut().step_by(stride / WORD);
                    places.zip(&words[rows.clone()]).for_each(|(to, word)| *to = *word);
                }
                outputs.zip(spare.chunks(stride)).for_each(|((_, to), stream)| from_stream(bits, stream, to));
            }
            Packing::Interleaved { words, skipped } => {
                let (each, mask) = (32 / bits, u32::MAX >> (32 - bits));
                spare.resize(columns * WORD, 0);
                let gathered = spare.as_chunks_mut::<WORD>().0;
                for (row, to) in outputs {
                    let (word, within) = ((skipped + row) / each, (skipped + row) % each);
                    if within == 0 || row == rows.start {
                        let saved = bytes.as_chunks::<WORD>().0[word..].iter().step_by(words);
                        gathered.iter_mut().zip(saved).for_each(|(to, word)| *to = *word);
                    }
                    let shift = bits * (within / 2 + within % 2 * each / 2);
                    for (to, word) in to.iter_mut().zip(&*gathered) {
                        *to = (u32::from_le_bytes(*word) >> shift & mask) as u8;
                    }
                }
            }
            Packing::HighNibbles { skipped } => {
                let first = skipped + rows.start * columns;
                let (odd, to) = to.split_at_mut(first % 2);
                odd.fill(bytes[first / 2] & 15);
                from_nibbles(&bytes[first.div_ceil(2)..], to, |byte| [byte >> 4, byte & 15]);
            }
        }
    }
}

fn from_stream(bits: usize, stream: &[u8], to: &mut [u8]) {
    match bits {
        8 => to.copy_from_slice(&stream[..to.len()]),
        4 => from_nibbles(stream, to, |byte| [byte & 15, byte >> 4]),
        _ => {
            for (to, from) in to.chunks_mut(8).zip(stream.chunks(bits)) {
                let eight = from.iter().rev().fold(0, |eight, &byte| eight << 8 | u64::from(byte));
                to.iter_mut().enumerate().for_each(|(at, to)| *to = (eight >> (at * bits)) as u8 & !(0xff << bits));
            }
        }
    }
}

fn from_nibbles(bytes: &[u8], to: &mut [u8], split: impl Fn(u8) -> [u8; 2]) {
    let (pairs, last) = to.as_chunks_mut::<2>();
    pairs.iter_mut().zip(bytes).for_each(|(to, &byte)| *to = split(byte));
    last.iter_mut().for_each(|to| *to = split(bytes[pairs.len()])[0]);
}
