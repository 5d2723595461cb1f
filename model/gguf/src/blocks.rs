//! Unpacks ggml's quantized blocks into codes and scales, a few rows at a time. No weight is computed or rounded.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use half::f16;
use penstock_ops::{Codes, QuantizedRows, RowSource, Scheme};

use crate::tensor::{TensorInfo, TensorType};

/// Fills the codes and the scales of whole blocks.
type Unpack = fn(&[u8], &mut QuantizedRows);

/// The rows of a quantized tensor. Those of a stack of matrices follow one another.
pub struct BlockRows {
    pub scheme: Scheme,
    /// NVFP4's outer scales, each for an equal share of the rows. A file keeps them in a tensor of their own.
    pub outer_scales: Vec<f32>,
    tensor: TensorInfo,
    unpack: Unpack,
}

impl BlockRows {
    /// The quantized types that are read.
    pub fn types() -> impl Iterator<Item = TensorType> {
        TensorType::ALL.iter().copied().filter(|&kind| layout(kind).is_some())
    }

    pub fn new(tensor: &TensorInfo) -> Option<Self> {
        let (scheme, unpack) = layout(tensor.kind)?;
        Some(Self { scheme, outer_scales: vec![1.0], tensor: tensor.clone(), unpack })
    }
}

impl RowSource for BlockRows {
    fn read(&self, rows: Range<usize>, to: &mut QuantizedRows) -> io::Result<()> {
        let TensorInfo { shape, kind, file, offset } = &self.tensor;
        let (columns, leading) = shape.split_last().expect("a block has more than one value");
        let (row_bytes, mut bytes) = (kind.bytes_of(*columns), std::mem::take(&mut to.spare));
        bytes.resize(rows.len() * row_bytes, 0);
        file.read_exact_at(&mut bytes, offset + (rows.start * row_bytes) as u64)?;
        (self.unpack)(&bytes, to);
        to.spare = bytes;
        if *kind == TensorType::NVFP4 {
            let share = leading.iter().product::<usize>().div_ceil(self.outer_scales.len());
            to.outer_scales.iter_mut().zip(rows).for_each(|(scale, row)| *scale = self.outer_scales[row / share]);
        }
        Ok(())
    }
}

fn layout(kind: TensorType) -> Option<(Scheme, Unpack)> {
    Some(match kind {
        TensorType::Q8_0 => (Scheme::Q8_0, q8_0),
        TensorType::Q4_0 => (Scheme::Q4_0, q4_0),
        TensorType::Q4_1 => (Scheme::Q4_1, q4_1),
        TensorType::Q5_0 => (Scheme::Q5_0, q5_0),
        TensorType::Q5_1 => (Scheme::Q5_1, q5_1),
        TensorType::Q2_K => (Scheme::Q2_K, q2_k),
        TensorType::Q3_K => (Scheme::Q3_K, q3_k),
        TensorType::Q4_K => (Scheme::Q4_K, q4_k),
        TensorType::Q5_K => (Scheme::Q5_K, q5_k),
        TensorType::Q6_K => (Scheme::Q6_K, q6_k),
        // It is laid out as Q4_0 is, and only its codes mean something else.
        TensorType::IQ4_NL => (Scheme::IQ4_NL, q4_0),
        TensorType::IQ4_XS => (Scheme::IQ4_XS, iq4_xs),
        TensorType::MXFP4 => (Scheme::MXFP4, mxfp4),
        TensorType::NVFP4 => (Scheme::NVFP4, nvfp4),
        _ => return None,
    })
}

/// Each block of `BYTES` bytes, with its index and the place for its codes.
fn blocks<'a, const BYTES: usize, const CODES: usize>(
    bytes: &'a [u8],
    codes: &'a mut [u8],
) -> impl Iterator<Item = (usize, (&'a [u8; BYTES], &'a mut [u8; CODES]))> {
    bytes.as_chunks().0.iter().zip(codes.as_chunks_mut().0).enumerate()
}

/// Reads `N` fields of `BITS` bits. Each `RUN` of bytes has the next `RUN` fields in its lowest bits, the `RUN` after
/// them in the bits above, and so on. The sizes are constants so that the loops become a few vector instructions.
#[inline(always)]
fn fields<const N: usize, const BITS: usize, const RUN: usize>(packed: &[u8]) -> [u8; N] {
    let (mut fields, planes) = ([0; N], 8 / BITS);
    let runs: &[[u8; RUN]] = packed[..N / planes].as_chunks().0;
    for (index, to) in fields.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        let shift = index % planes * BITS;
        to.iter_mut().zip(&runs[index / planes]).for_each(|(to, byte)| *to = byte >> shift & ((1 << BITS) - 1));
    }
    fields
}

/// Puts the bits of `high` above the `bits` of `low`.
#[inline(always)]
fn joined<const N: usize>(mut low: [u8; N], bits: u8, high: [u8; N]) -> [u8; N] {
    low.iter_mut().zip(&high).for_each(|(low, high)| *low |= high << bits);
    low
}

/// The 32 codes of Q5_0 and Q5_1: a word with the fifth bit of each, and then their nibbles.
#[inline(always)]
fn five_bits(packed: &[u8], codes: &mut [u8; 32]) {
    /// Each bit of a byte as the fifth bit of a byte of its own, so that eight codes are made at once.
    static FIFTH_BITS: [u64; 256] = {
        let (mut table, mut at) = ([0; 256], 0);
        while at < 256 * 8 {
            table[at / 8] |= ((at as u64 / 8) >> (at % 8) & 1) << (at % 8 * 8 + 4);
            at += 1;
        }
        table
    };
    let words = packed[4..20].as_chunks().0;
    for (at, to) in codes.as_chunks_mut().0.iter_mut().enumerate() {
        let nibbles = u64::from_le_bytes(words[at % 2]) >> (at / 2 * 4) & 0x0f0f_0f0f_0f0f_0f0f;
        *to = (nibbles | FIFTH_BITS[usize::from(packed[at])]).to_le_bytes();
    }
}

#[inline(always)]
fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

/// Sets the `N` values of one block.
#[inline(always)]
fn put<const N: usize>(list: &mut [f32], block: usize, values: [u8; N], value: impl Fn(u8) -> f32) {
    list[block * N..][..N].iter_mut().zip(&values).for_each(|(to, &byte)| *to = value(byte));
}

fn q8_0(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<34, 32>(bytes, &mut to.codes) {
        to.scales[at] = half(block);
        codes.iter_mut().zip(&block[2..]).for_each(|(code, signed)| *code = signed ^ 0x80);
    }
}

fn q4_0(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<18, 32>(bytes, &mut to.codes) {
        (to.scales[at], *codes) = (half(block), fields::<32, 4, 16>(&block[2..]));
    }
}

fn q4_1(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<20, 32>(bytes, &mut to.codes) {
        (to.scales[at], to.offsets[at], *codes) = (half(block), half(&block[2..]), fields::<32, 4, 16>(&block[4..]));
    }
}

fn q5_0(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<22, 32>(bytes, &mut to.codes) {
        to.scales[at] = half(block);
        five_bits(&block[2..], codes);
    }
}

fn q5_1(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<24, 32>(bytes, &mut to.codes) {
        (to.scales[at], to.offsets[at]) = (half(block), half(&block[2..]));
        five_bits(&block[4..], codes);
    }
}

fn q2_k(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<84, 256>(bytes, &mut to.codes) {
        let both: [u8; 16] = std::array::from_fn(|at| block[at]);
        put(&mut to.scales, at, both, |byte| f32::from(byte & 15));
        put(&mut to.offsets, at, both, |byte| f32::from(byte >> 4));
        *codes = fields::<256, 2, 32>(&block[16..]);
        (to.outer_scales[at], to.outer_offsets[at]) = (half(&block[80..]), -half(&block[82..]));
    }
}

fn q3_k(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<110, 256>(bytes, &mut to.codes) {
        *codes = joined(fields::<256, 2, 32>(&block[32..]), 2, fields::<256, 1, 32>(block));
        let scales = joined(fields::<16, 4, 8>(&block[96..]), 4, fields::<16, 2, 4>(&block[104..]));
        put(&mut to.scales, at, scales, |scale| f32::from(scale) - 32.0);
        to.outer_scales[at] = half(&block[108..]);
    }
}

/// The eight scales and the eight minimums of Q4_K and Q5_K, of six bits each. The first four of a kind have a byte
/// each, whose top bits complete the nibbles of the last four.
#[inline(always)]
fn six_bit_scales(block: &[u8]) -> [[u8; 8]; 2] {
    [0, 1].map(|kind| {
        let (own, nibbles) = (&block[4 + 4 * kind..][..4], &block[12..16]);
        let later = |at: usize| nibbles[at] >> (4 * kind) & 15 | own[at] >> 6 << 4;
        std::array::from_fn(|at| if at < 4 { own[at] & 63 } else { later(at - 4) })
    })
}

/// Q4_K and Q5_K, which differ in how their `codes` are packed after the first 16 bytes.
#[inline(always)]
fn with_minimums<const BYTES: usize>(bytes: &[u8], to: &mut QuantizedRows, unpack: impl Fn(&[u8]) -> [u8; 256]) {
    for (at, (block, codes)) in blocks::<BYTES, 256>(bytes, &mut to.codes) {
        (to.outer_scales[at], to.outer_offsets[at]) = (half(block), -half(&block[2..]));
        let [scales, minimums] = six_bit_scales(block);
        put(&mut to.scales, at, scales, f32::from);
        put(&mut to.offsets, at, minimums, f32::from);
        *codes = unpack(&block[16..]);
    }
}

fn q4_k(bytes: &[u8], to: &mut QuantizedRows) {
    with_minimums::<144>(bytes, to, fields::<256, 4, 32>);
}

fn q5_k(bytes: &[u8], to: &mut QuantizedRows) {
    with_minimums::<176>(bytes, to, |it| joined(fields::<256, 4, 32>(&it[32..]), 4, fields::<256, 1, 32>(it)));
}

fn q6_k(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<210, 256>(bytes, &mut to.codes) {
        *codes = joined(fields::<256, 4, 64>(block), 4, fields::<256, 2, 32>(&block[128..]));
        put::<16>(&mut to.scales, at, std::array::from_fn(|at| block[192 + at]), |scale| f32::from(scale as i8));
        to.outer_scales[at] = half(&block[208..]);
    }
}

fn iq4_xs(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<136, 256>(bytes, &mut to.codes) {
        let scales = joined(fields::<8, 4, 1>(&block[4..]), 4, fields::<8, 2, 1>(&block[2..]));
        put(&mut to.scales, at, scales, |scale| f32::from(scale) - 32.0);
        (to.outer_scales[at], *codes) = (half(block), fields::<256, 4, 16>(&block[8..]));
    }
}

fn mxfp4(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<17, 32>(bytes, &mut to.codes) {
        // The smallest scale, 2⁻¹²⁷, is a subnormal float32.
        to.scales[at] = f32::from_bits((u32::from(block[0]) << 23).max(1 << 22));
        *codes = fields::<32, 4, 16>(&block[1..]);
    }
}

fn nvfp4(bytes: &[u8], to: &mut QuantizedRows) {
    for (at, (block, codes)) in blocks::<36, 64>(bytes, &mut to.codes) {
        // ggml ignores a scale's sign, and reads FP8's NaN as zero.
        let scales: [u8; 4] = std::array::from_fn(|at| block[at] & 0x7f);
        put(&mut to.scales, at, scales, |scale| if scale == 0x7f { 0.0 } else { Codes::E4m3.level(scale) });
        *codes = fields::<64, 4, 8>(&block[4..]);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use penstock_ops::QuantizedTensor;

    use super::*;
    use crate::{Gguf, Writer};

    /// The weights of a tensor of 2 × 10 × 512 values whose bytes are random, and never 255.
    fn weights(kind: TensorType, outer_scales: &[f32]) -> Vec<f32> {
        let states = std::iter::successors(Some(1_u32), |it| Some(it.wrapping_mul(1_664_525).wrapping_add(12_345)));
        let bytes = states.map(|state| ((state >> 16) % 255) as u8).take(kind.bytes_of(20 * 512)).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, Writer::default().tensor("t", &[2, 10, 512], kind, bytes).bytes()).unwrap();
        let mut rows = BlockRows::new(&Gguf::open(file.path()).unwrap().tensors["t"]).unwrap();
        rows.outer_scales = outer_scales.into();
        let scheme = rows.scheme;
        QuantizedTensor::new(Arc::new(rows), scheme, 20, 512).dequantize().unwrap().into_f32()
    }

    /// The hashes are those of `gguf.quants.dequantize` on the same bytes. NaN and minus zero count as zero.
    #[test]
    fn every_type_gives_the_bits_that_gguf_py_gives() {
        let hash = |kind: TensorType| {
            let bits = weights(kind, &[1.0]).into_iter().map(|it| if it.is_nan() { 0 } else { (it + 0.0).to_bits() });
            (kind, bits.fold(0_u32, |hash, bits| (hash.rotate_left(5) ^ bits).wrapping_mul(0x9e37_79b9)))
        };
        let expected = [
            (TensorType::Q4_0, 0x2608_b220),
            (TensorType::Q4_1, 0x25da_1ca8),
            (TensorType::Q5_0, 0x029b_e461),
            (TensorType::Q5_1, 0x3a5f_d33c),
            (TensorType::Q8_0, 0xcc1a_3793),
            (TensorType::Q2_K, 0xe05e_f8f3),
            (TensorType::Q3_K, 0x6402_0969),
            (TensorType::Q4_K, 0x432b_f56f),
            (TensorType::Q5_K, 0xe35a_921f),
            (TensorType::Q6_K, 0x8ff0_68b1),
            (TensorType::IQ4_NL, 0x6494_e586),
            (TensorType::IQ4_XS, 0x09f2_a09a),
            (TensorType::MXFP4, 0x1555_858e),
            (TensorType::NVFP4, 0x416c_8e56),
        ];
        assert_eq!(Vec::from_iter(BlockRows::types().map(hash)), expected);
    }

    #[test]
    fn each_matrix_of_an_nvfp4_stack_has_its_own_outer_scale() {
        let scaled = |(at, weight): (usize, f32)| weight * if at < 10 * 512 { 2.0 } else { 0.25 };
        let expected = Vec::from_iter(weights(TensorType::NVFP4, &[1.0]).into_iter().enumerate().map(scaled));
        assert_eq!(weights(TensorType::NVFP4, &[2.0, 0.25]), expected);
    }
}
