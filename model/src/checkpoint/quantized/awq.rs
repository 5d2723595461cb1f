//! AWQ's GEMM version, as AutoAWQ, GPTQModel and AutoRound save it.
//!
//! `qweight` is `[inputs, words]` and `qzeros` is `[groups, words]`. Both interleave the outputs within a word.

use std::ops::Range;

use penstock_ops::{PackedCodes, Packing};
use safetensors::Dtype;

use super::gptq;
use super::members::{Fault, Member, Members};
use super::rows::{FormatReader, Rows, Shape, integers, unpacked};
use super::settings::Settings;

pub(super) fn reader(members: &Members, settings: &Settings, shape: Shape) -> Result<FormatReader, Fault> {
    let words = |bits: usize| (shape.rows * bits).div_ceil(32);
    let widths = settings.bits.iter().map(|&bits| (bits, shape.of_each([shape.columns, words(bits)])));
    let (bits, codes) = members.codes.of_type(&[Dtype::I32])?.shaped_as_any(widths)?;
    let (group, scales) = gptq::scales(members, settings, shape)?;
    let scheme = integers(bits, group, scales.scales(), settings.is_symmetric);
    let zeros = if settings.is_symmetric { members.get("qzeros") } else { Some(members.require("qzeros")?) };
    let zeros_shape = [scheme.groups(shape.columns), words(bits)];
    let zeros = zeros.map(|zeros| zeros.of_type(&[Dtype::I32])?.shaped(&zeros_shape)).transpose()?;

    let read = move |_, rows: Range<usize>| {
        let each = 32 / bits;
        let (words, skipped) = (rows.start / each..rows.end.div_ceil(each), rows.start % each);
        let packed = |Member { tensor, .. }: &Member| {
            let (columns, packing) = (tensor.shape[0], Packing::Interleaved { words: words.len(), skipped });
            tensor.window([0..columns, words.clone()]).read_bytes().map(|bytes| PackedCodes {
                packing,
                bits,
                columns,
                bytes,
            })
        };
        let zero_points = zeros.as_ref().map(packed).transpose()?.map(|zeros| unpacked(&zeros, rows.len()));
        let scales = scales.with(scales.tensor.transposed().rows(rows.clone())).read_scales()?;
        Ok(Rows { zero_points: zero_points.unwrap_or_default(), ..Rows::new(packed(&codes)?, scales) })
    };
    Ok(FormatReader { name: format!("awq-int{bits}"), scheme, shape, read: Box::new(read) })
}
