//! bitsandbytes: NF4 and FP4 in blocks that run on from row to row, and int8 with a scale for each row.

use std::io;
use std::ops::Range;

use penstock_ops::{Codes, PackedCodes, Packing, Scales, Scheme, Table};
use safetensors::Dtype;
use serde::Deserialize;

use super::members::{Fault, Member, Members};
use super::rows::{FormatReader, Rows, Shape, integers};

const NF4_STATE: &str = ".quant_state.bitsandbytes__nf4";
const FP4_STATE: &str = ".quant_state.bitsandbytes__fp4";
pub(super) const ROLES: &[&str] =
    &[".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", NF4_STATE, FP4_STATE, "SCB", "weight_format"];

const SCALES: Scales = Scales::Float(penstock_ops::Dtype::F32);
const BLOCK_SIZES: [usize; 8] = [64, 32, 128, 256, 512, 1024, 2048, 4096];
/// Under double quantization, so many blocks' scales share a scale.
const NESTED_BLOCK: usize = 256;

/// The JSON in a weight's `quant_state`.
#[derive(Deserialize)]
struct State {
    blocksize: usize,
    shape: Vec<usize>,
    nested_offset: Option<f64>,
}

pub(super) fn reader(members: &Members, shape: Shape) -> Result<FormatReader, Fault> {
    match members.get(".absmax") {
        _ if shape.is_transposed => {
            Err(members.codes.misfit("stacks transposed experts in bitsandbytes' blocks".into()))
        }
        None if members.codes.tensor.dtype == Dtype::I8 => int8(members, shape),
        _ => four_bits(members, shape),
    }
}

fn int8(members: &Members, shape: Shape) -> Result<FormatReader, Fault> {
    let (Shape { rows, columns, .. }, count) = (shape, shape.matrices());
    let codes = members.codes.shaped(&[count, rows, columns])?;
    let maxima = members.require("SCB")?.of_floats()?.shaped(&[count, rows, 1])?;
    let layout = members.get("weight_format").map(|it| it.of_type(&[Dtype::U8])?.shaped(&[1])).transpose()?;
    let read = move |matrix, rows: Range<usize>| {
        if let Some(layout) = &layout
            && layout.tensor.read_bytes()? != [0]
        {
            return Err(layout.invalid("names a GPU's tiled layout; save the model again with a current bitsandbytes"));
        }
        let bytes = codes.tensor.matrix(matrix).rows(rows.clone()).read_bytes()?;
        let scales = maxima.with(maxima.tensor.matrix(matrix).rows(rows)).read_scales()?;
        let codes = PackedCodes { packing: Packing::SignedBytes, bits: 8, columns, bytes };
        Ok(Rows::new(codes, scales.into_iter().map(|largest| largest / 127.0).collect()))
    };
    let scheme = integers(8, Scheme::WHOLE_ROW, SCALES, true);
    Ok(FormatReader { name: "int8".into(), scheme, shape, read: Box::new(read) })
}

fn four_bits(members: &Members, shape: Shape) -> Result<FormatReader, Fault> {
    let (name, table, state) = match members.get(FP4_STATE) {
        Some(state) => ("fp4", Table::Fp4, state),
        None => ("nf4", Table::Nf4, members.require(NF4_STATE)?),
    };
    let state = state.of_type(&[Dtype::U8])?.clone();
    let (columns, count) = (shape.columns, shape.matrices() * shape.rows * shape.columns);
    // For FSDP, the bytes may be saved under any type.
    let codes = members.codes.tensor.as_bytes().map_or_else(|| members.codes.clone(), |it| members.codes.with(it));
    let codes = codes.of_type(&[Dtype::U8])?.shaped(&[count.div_ceil(2), 1])?;
    let sizes = BLOCK_SIZES.map(|size| (size, vec![count.div_ceil(size), 1]));
    let (block, maxima) = members.require(".absmax")?.shaped_as_any(sizes)?;
    let nested = match maxima.tensor.dtype {
        Dtype::U8 => Some([
            members.require(".nested_absmax")?.of_floats()?.shaped(&[count.div_ceil(block * NESTED_BLOCK)])?,
            members.require(".nested_quant_map")?.of_floats()?.shaped(&[256])?,
        ]),
        _ => maxima.of_floats().map(|_| None)?,
    };
    // No group of this size has weights of two blocks, in any row.
    let group = block.min(1 << columns.trailing_zeros());

    let read = move |matrix: usize, rows: Range<usize>| {
        let offset = read_state(&state, shape, count.div_ceil(block), nested.is_some())?;
        let [start, end] = [rows.start, rows.end].map(|row| (matrix * shape.rows + row) * columns);
        let blocks = start / block..end.div_ceil(block);
        let saved = maxima.with(maxima.tensor.rows(blocks.clone()));
        let scales = match &nested {
            Some([outer, levels]) => {
                let (outer, levels) = (outer.read_scales()?, levels.read_scales()?);
                let scale = |(at, code): (usize, u8)| levels[usize::from(code)] * outer[at / NESTED_BLOCK] + offset;
                blocks.clone().zip(saved.tensor.read_bytes()?).map(scale).collect()
            }
            None => saved.read_scales()?,
        };
        let bytes = codes.tensor.rows(start / 2..end.div_ceil(2)).read_bytes()?;
        let codes = PackedCodes { packing: Packing::HighNibbles { skipped: start % 2 }, bits: 4, columns, bytes };
        Ok(Rows::new(codes, (start..end).step_by(group).map(|at| scales[at / block - blocks.start]).collect()))
    };
    let scheme = Scheme::scaled(Codes::Table(table), group, SCALES);
    Ok(FormatReader { name: name.into(), scheme, shape, read: Box::new(read) })
}

/// Checks what the headers implied, and returns the offset of scales that are quantized themselves.
fn read_state(member: &Member, shape: Shape, blocks: usize, is_nested: bool) -> io::Result<f32> {
    let state: State = serde_json::from_slice(&member.tensor.read_bytes()?)
        .map_err(|error| member.invalid(format_args!("is damaged: {:.200}", error.to_string())))?;
    let implied = shape.of_each([shape.rows, shape.columns]);
    let has_blocks = state.blocksize > 0 && implied.iter().product::<usize>().div_ceil(state.blocksize) == blocks;
    if state.shape != implied || !has_blocks || state.nested_offset.is_some() != is_nested {
        let (found, size) = (format!("{:?}", state.shape), state.blocksize);
        return Err(member.invalid(format_args!(
            "describes {found:.80} in blocks of {size}, which does not fit its scales or config.json's {implied:?}"
        )));
    }
    Ok(state.nested_offset.unwrap_or(0.0) as f32)
}
