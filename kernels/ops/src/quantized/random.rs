//! Seeded random quantized rows, for checks and benchmarks.

use std::io;
use std::ops::Range;

use half::f16;

use super::rows::{QuantizedRows, RowSource};
use super::scheme::{Codes, Offsets, Scales, Scheme, Table};

pub(super) struct RandomRows {
    pub(super) scheme: Scheme,
    pub(super) columns: usize,
    /// About the size of the largest weights.
    pub(super) magnitude: f32,
    pub(super) seed: u64,
}

/// SplitMix64.
fn next(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

/// Rounds to a value that float16 and bfloat16 both hold.
fn narrow(value: f32) -> f32 {
    f32::from_bits(f16::from_f32(value).to_f32().to_bits() & 0xffff_0000)
}

/// The part of `list` that belongs to one of its `rows`.
fn row_of<T>(list: &mut [T], rows: usize, row: usize) -> &mut [T] {
    let len = list.len() / rows;
    &mut list[row * len..][..len]
}

impl RowSource for RandomRows {
    fn read(&self, rows: Range<usize>, to: &mut QuantizedRows) -> io::Result<()> {
        let (scheme, count) = (self.scheme, rows.len());
        let (largest, middle) = match scheme.codes {
            Codes::Integer { bits, zero } => (f32::from(1_u8 << (bits - 1)), f32::from((1 << (bits - 1)) - zero)),
            Codes::Table(Table::Nf4 | Table::Fp4) => (1.0, 0.0),
            Codes::Table(Table::E2m1) => (6.0, 0.0),
            Codes::Table(Table::Iq4) => (127.0, 0.0),
            Codes::E4m3 | Codes::E5m2 => (448.0, 0.0),
        };
        let (unit, mask) = (self.magnitude / largest, u8::MAX >> (8 - scheme.codes.bits()));
        // It keeps FP8 finite, and within one range.
        let top = match scheme.codes {
            Codes::E4m3 => 0x7e,
            Codes::E5m2 => 0x5f,
            _ => 0x7f,
        };
        for (index, row) in rows.enumerate() {
            let state = &mut next(&mut (self.seed.rotate_left(32) ^ row as u64));
            for codes in to.codes[index * self.columns..][..self.columns].chunks_mut(8) {
                for (code, byte) in codes.iter_mut().zip(next(state).to_le_bytes()) {
                    *code = (byte & 0x80 | (byte & 0x7f).min(top)) & mask;
                }
            }
            // It is from a half to one.
            let mut share = || 0.5 + (next(state) >> 40) as f32 / (1 << 25) as f32;
            let inner = match scheme.scales {
                Scales::Float(_) | Scales::E8m0 => unit,
                Scales::E4m3 => 256.0,
                Scales::Bytes => 63.0,
                Scales::Nibbles => 15.0,
            };
            for scale in row_of(&mut to.scales, count, index) {
                let sign = if share() < 0.6 && scheme.offsets == Offsets::None { -1.0 } else { 1.0 };
                *scale = match scheme.scales {
                    Scales::Float(_) => narrow(sign * inner * share()),
                    Scales::E8m0 => f32::from_bits((inner * share() * share()).to_bits() & 0x7f80_0000),
                    Scales::E4m3 => f32::from_bits((inner * share()).to_bits() & 0x7ff0_0000),
                    Scales::Bytes => (sign * inner * share()).round(),
                    Scales::Nibbles => (inner * share()).round(),
                };
            }
            for offset in row_of(&mut to.offsets, count, index) {
                *offset = match scheme.offsets {
                    Offsets::ZeroPoints => (middle + largest * (share() - 0.75)).round().max(0.0),
                    _ if scheme.has_super_blocks() => (inner * share()).round(),
                    _ => narrow(-middle * unit * share()),
                };
            }
            for scale in row_of(&mut to.outer_scales, count, index) {
                let value = unit / inner * share();
                *scale = if scheme.has_super_blocks() { narrow(value) } else { value };
            }
            for offset in row_of(&mut to.outer_offsets, count, index) {
                *offset = narrow(-middle * unit / inner * share());
            }
        }
        Ok(())
    }
}
