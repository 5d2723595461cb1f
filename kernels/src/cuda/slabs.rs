//! Lays out quantized weights so that a lane's loads hold just what it gives to a tensor core, in no more bits than
//! they were saved in.
//!
//! A *strip* is 16 outputs. It has a *slab* of codes for each 64 columns, then a *record* for each group, and then any
//! outer records. After all the strips come any table of levels and any column map.
//!
//! Lane `4g + t` has the slab's *grain* `t`, which is 16 columns and so within one group, of the outputs `2g` and
//! `2g + 1`. With a byte for each code, that makes eight words. A slab is *planes* of 8, 4, 2 or 1 of each code's bits,
//! the widest plane first and with the highest bits. In a plane, as many of the eight words as fit share a word, each
//! shifted further than the last. The lanes follow one another, with four words at most at a time.
//!
//! A record has the 16 outputs' scales and then any offsets, except that a scale and an offset of four bits share a
//! byte. An outer record has 16 float32 scales for whole rows, or a super-block's 16 float16 scales and its offsets.

use std::io;

use half::{bf16, f16};
use rayon::prelude::*;

use super::operands::word;
use super::params::{
    CodeKind, Form, GRAIN, NO_INPUT, OUTER_BYTES, OffsetKind, PLANE_BYTES, SLAB_INPUTS, SLAB_OUTPUTS, ScaleKind,
    TABLE_BYTES, Type,
};
use crate::{Codes, Dtype, Offsets, PADDING, QuantizedRows, QuantizedTensor, ReadBuffer, Scales, Scheme};

const OUTPUTS: usize = SLAB_OUTPUTS as usize;
const INPUTS: usize = SLAB_INPUTS as usize;
const LANES: usize = 32;
/// The card reads memory in pieces of this size, so each strip starts one.
const SECTOR_BYTES: usize = 32;
/// Up to here, a [`Form::reciprocal`] gives every quotient exactly.
pub(super) const MOST_COLUMNS: usize = 1 << 19;

const _: () = assert!(GRAIN as usize == Scheme::GRAIN && NO_INPUT == PADDING);

impl Form {
    /// For a matrix that is multiplied in `kind`. The `columns` are its held ones.
    pub(super) fn new(scheme: Scheme, kind: Type, [outputs, columns]: [usize; 2], has_map: bool) -> Self {
        let (codes, zero) = match scheme.codes {
            Codes::Integer { zero, .. } => (CodeKind::Integer, zero.into()),
            Codes::Table(_) => (CodeKind::Table, 0),
            Codes::E4m3 => (CodeKind::E4m3, 0),
            Codes::E5m2 => (CodeKind::E5m2, 0),
        };
        let (scales, scale_bytes) = match scheme.scales {
            Scales::Float(Dtype::F32) => (ScaleKind::F32, 4 * OUTPUTS),
            Scales::Float(Dtype::Bf16) => (ScaleKind::Bf16, 2 * OUTPUTS),
            Scales::Float(Dtype::F16) => (ScaleKind::F16, 2 * OUTPUTS),
            Scales::E8m0 => (ScaleKind::E8m0, OUTPUTS),
            Scales::E4m3 => (ScaleKind::E4m3, OUTPUTS),
            Scales::Bytes => (ScaleKind::Bytes, OUTPUTS),
            Scales::Nibbles => (ScaleKind::Nibbles, OUTPUTS),
        };
        let (offsets, offsets_at, record_bytes) = match scheme.offsets {
            Offsets::None => (OffsetKind::None, 0, scale_bytes),
            Offsets::ZeroPoints => (OffsetKind::ZeroPoints, scale_bytes, scale_bytes + OUTPUTS),
            Offsets::Added if scales == ScaleKind::Nibbles => (OffsetKind::Added, 0, scale_bytes),
            Offsets::Added => (OffsetKind::Added, scale_bytes, 2 * scale_bytes),
        };
        let (bits, columns) = (scheme.codes.bits(), columns.next_multiple_of(INPUTS));
        let (code_bytes, outer_groups) = (bits * PLANE_BYTES as usize, scheme.outer_groups(columns));
        let records_at = columns / INPUTS * code_bytes;
        let outer_at = records_at + scheme.groups(columns) * record_bytes;
        let strip_bytes = (outer_at + outer_groups * OUTER_BYTES as usize).next_multiple_of(SECTOR_BYTES);
        let table_at = (outputs.div_ceil(OUTPUTS) * strip_bytes) as u64;
        let map_at = table_at + u64::from(if codes == CodeKind::Table { TABLE_BYTES } else { 0 });
        let reciprocal = |group: usize| (1_u32 << 31).div_ceil(word(group / Scheme::GRAIN));
        // A bfloat16 has room for a code of seven bits.
        let is_own_type =
            matches!((scales, kind, bits), (ScaleKind::F16, Type::F16, _) | (ScaleKind::Bf16, Type::Bf16, ..8));
        Self {
            bits: word(bits),
            codes,
            scales,
            offsets,
            zero,
            reciprocal: reciprocal(scheme.group),
            outer_reciprocal: if scheme.has_super_blocks() { reciprocal(Scheme::SUPER_BLOCK) } else { 0 },
            record_bytes: word(record_bytes),
            offsets_at: word(offsets_at),
            records_at: word(records_at),
            outer_at: if outer_groups > 0 { word(outer_at) } else { 0 },
            strip_bytes: word(strip_bytes),
            staged_bytes: word(code_bytes + 4 * record_bytes) + if outer_groups > 0 { OUTER_BYTES } else { 0 },
            table_at,
            map_at: if has_map { map_at } else { 0 },
            in_pairs: codes == CodeKind::Integer && offsets != OffsetKind::Added && is_own_type,
        }
    }

    /// The form for these arranged `words`. Bfloat16 counts in ones only from 128 to 256, so a larger zero point than
    /// 128 needs float32.
    pub(super) fn fitting(self, words: &[u32]) -> Self {
        if !self.in_pairs || self.scales != ScaleKind::Bf16 {
            return self;
        }
        let strips = bytemuck::cast_slice::<_, u8>(words)[..self.table_at as usize].chunks(self.strip_bytes as usize);
        let records =
            strips.flat_map(|strip| strip[self.records_at as usize..].chunks_exact(self.record_bytes as usize));
        let points = records.flat_map(|record| &record[self.offsets_at as usize..]);
        let highest = if self.offsets == OffsetKind::ZeroPoints { points.copied().max() } else { None };
        Self { in_pairs: self.zero + u32::from(highest.unwrap_or(0)) <= 128, ..self }
    }

    /// Whether it is the form that has kernels of its own: GPTQ, AWQ and `--quantize int4` in their own 16-bit type,
    /// with whole pairs of slabs.
    pub(super) fn is_nibbles(&self) -> bool {
        self.bits == 4 && self.in_pairs && self.outer_at == 0 && self.records_at.is_multiple_of(2 * 4 * PLANE_BYTES)
    }
}

/// The `parts` are alike, and each comes with its first row. All padding is zeros, which give finite weights.
pub(super) fn arrange(parts: &[(usize, &QuantizedTensor)], form: &Form) -> io::Result<Vec<u32>> {
    let (scheme, map) = (parts[0].1.scheme(), parts[0].1.column_map().map_or(&[][..], |map| map));
    let table = if let Codes::Table(table) = scheme.codes { bytemuck::cast_slice(table.levels()) } else { &[][..] };
    let strips_len = form.table_at as usize / size_of::<u32>();
    let mut words = vec![0; strips_len + table.len() + map.len()];
    let (strips, rest) = words.split_at_mut(strips_len);
    rest.copy_from_slice(&[table, map].concat());
    let strips = strips.par_chunks_mut(form.strip_bytes as usize / size_of::<u32>()).enumerate();
    strips.try_for_each_init(ReadBuffer::default, |buffer, (index, strip)| {
        for &(first, part) in parts {
            let outputs = first.max(index * OUTPUTS)..(first + part.rows()).min((index + 1) * OUTPUTS);
            if outputs.is_empty() {
                continue;
            }
            let rows = part.read(outputs.start - first..outputs.end - first, buffer)?;
            for (codes, output) in rows.codes.chunks(part.held_columns()).zip(outputs.clone()) {
                put_codes(strip, form.bits as usize, output % OUTPUTS, codes);
            }
            put_records(bytemuck::cast_slice_mut(strip), form, rows, outputs.start % OUTPUTS, outputs.len());
        }
        io::Result::Ok(())
    })?;
    Ok(words)
}

fn put_codes(strip: &mut [u32], bits: usize, output: usize, codes: &[u8]) {
    let (whole, rest) = codes.as_chunks::<INPUTS>();
    let mut last = [0; INPUTS];
    last[..rest.len()].copy_from_slice(rest);
    let slabs = whole.iter().chain((!rest.is_empty()).then_some(&last));
    for (slab, codes) in strip.chunks_mut(bits * LANES).zip(slabs) {
        let grains = &bytemuck::cast(*codes);
        put_plane::<8>(slab, bits, output, grains);
        put_plane::<4>(slab, bits, output, grains);
        put_plane::<2>(slab, bits, output, grains);
        put_plane::<1>(slab, bits, output, grains);
    }
}

/// Adds one output's codes to the slab's plane of this width, if codes of so many `bits` have one.
#[inline]
fn put_plane<const WIDTH: usize>(slab: &mut [u32], bits: usize, output: usize, grains: &[[u32; 4]; 4]) {
    if bits & WIDTH == 0 {
        return;
    }
    let (lower_bits, mask) = (bits % WIDTH, ((1 << WIDTH) - 1) * 0x0101_0101);
    let plane = &mut slab[(bits - lower_bits - WIDTH) * LANES..][..WIDTH * LANES];
    for (t, grain) in grains.iter().enumerate() {
        for (index, codes) in grain.iter().enumerate() {
            let (lane, bit) = (output / 2 * 4 + t, (output % 2 * 4 + index) * WIDTH);
            let at = (bit / 32 * LANES + lane) * WIDTH.min(4) + bit / 8 % 4;
            plane[at] |= (codes >> lower_bits & mask) << (bit % 8);
        }
    }
}

/// Writes the scales and offsets of so many `rows`, as the strip's outputs from `first` on.
fn put_records(strip: &mut [u8], form: &Form, from: &QuantizedRows, first: usize, rows: usize) {
    // Each value's bits go to its place in a record. `start` is that of the first record's list.
    let mut put = |values: &[f32], start: u32, record_bytes: u32, size: usize, bits: &dyn Fn(f32) -> u32| {
        for (row, values) in values.chunks((values.len() / rows).max(1)).enumerate() {
            let records = strip[start as usize + (first + row) * size..].chunks_mut(record_bytes as usize);
            for (record, &value) in records.zip(values) {
                record[..size].iter_mut().zip(bits(value).to_le_bytes()).for_each(|(to, byte)| *to |= byte);
            }
        }
    };
    let half = |value: f32| u32::from(f16::from_f32(value).to_bits());
    let (size, bits): (_, &dyn Fn(f32) -> u32) = match form.scales {
        ScaleKind::F32 => (4, &f32::to_bits),
        ScaleKind::Bf16 => (2, &|value| bf16::from_f32(value).to_bits().into()),
        ScaleKind::F16 => (2, &half),
        ScaleKind::E8m0 => (1, &|value| value.to_bits() >> 23),
        // Float16 has one more bit of exponent, so its bias is larger by eight.
        ScaleKind::E4m3 => (1, &|value| match half(value / 256.0) {
            _ if value.is_nan() => 0x7f,
            bits => bits >> 8 & 0x80 | bits >> 7 & 0x7f,
        }),
        ScaleKind::Bytes | ScaleKind::Nibbles => (1, &|value| value as i32 as u32),
    };
    put(&from.scales, form.records_at, form.record_bytes, size, bits);
    let offsets_at = form.records_at + form.offsets_at;
    match (form.offsets, form.scales) {
        (OffsetKind::ZeroPoints, _) => put(&from.offsets, offsets_at, form.record_bytes, 1, &|value| value as u32),
        (_, ScaleKind::Nibbles) => put(&from.offsets, offsets_at, form.record_bytes, 1, &|value| bits(value) << 4),
        _ => put(&from.offsets, offsets_at, form.record_bytes, size, bits),
    }
    if form.scales == ScaleKind::E4m3 {
        put(&from.outer_scales, form.outer_at, OUTER_BYTES, 4, &f32::to_bits);
    } else {
        put(&from.outer_scales, form.outer_at, OUTER_BYTES, 2, &half);
        put(&from.outer_offsets, form.outer_at + OUTER_BYTES / 2, OUTER_BYTES, 2, &half);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_scheme_takes_what_the_memory_plan_expects() {
        for (name, scheme) in Scheme::SAMPLES {
            let tensor = QuantizedTensor::random(scheme, 32, 1024, 1.0, 1);
            let form = Form::new(tensor.scheme(), Type::Bf16, [32, tensor.held_columns()], false);
            let (bytes, planned) = (form.table_at as usize, 32 * tensor.row_bytes());
            assert!((planned..=planned * 105 / 100).contains(&bytes), "{name} takes {bytes} bytes, not {planned}");
        }
    }
}
