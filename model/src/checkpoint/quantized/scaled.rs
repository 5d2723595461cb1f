//! The formats that save rows of codes beside a grid of scales: FP8, compressed-tensors, ModelOpt and MXFP4.
//!
//! The type of the codes says what they are: FP8, int8, two FP4 in a byte, or a stream of integers in 32-bit words. A scale
//! serves the whole tensor, a channel, a group within one, or a block of several.

use std::io;
use std::ops::Range;

use penstock_ops::{Codes, PackedCodes, Packing, Scales, Scheme, Table};
use safetensors::Dtype;

use super::members::{Fault, Member, Members};
use super::rows::{FormatReader, Rows, Shape, integers, read_groups, unpacked};
use super::settings::Settings;
use crate::checkpoint::InFile;
use crate::checkpoint::in_file::transpose;

/// All of these multiply the codes, even the one that is called an inverse.
const SCALES: [&str; 5] = ["_scale", "_scale_inv", "_scales", "_weight_scale", "qscale_weight"];
/// NVFP4's second scale, which ModelOpt multiplies by and compressed-tensors divides by.
const OUTER_SCALES: [&str; 3] = ["_scale_2", "_weight_scale_2", "_global_scale"];
/// These change a layer's result in ways that are not implemented.
const REFUSED: [&str; 2] = ["pre_quant_scale", "svdquant_lora_a"];
pub(super) const ROLES: &[&str] = &[
    SCALES[0],
    SCALES[1],
    SCALES[2],
    SCALES[3],
    SCALES[4],
    OUTER_SCALES[0],
    OUTER_SCALES[1],
    OUTER_SCALES[2],
    REFUSED[0],
    REFUSED[1],
    "_zero_point",
    "_g_idx",
    "_shape",
];

pub(super) fn is_fp8(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2)
}

pub(super) fn reader(members: &Members, settings: &Settings, mut shape: Shape) -> Result<FormatReader, Fault> {
    if let Some(member) = REFUSED.iter().find_map(|role| members.get(role)) {
        return Err(member.misfit("changes its layer in a way that Penstock does not implement".into()));
    }
    let (mut codes, columns) = (members.codes.clone(), shape.columns);
    // gpt-oss has a dimension for the blocks, and a row for each output.
    if let [experts, rows, blocks, bytes] = codes.tensor.shape[..] {
        shape.is_transposed = false;
        codes.tensor =
            codes.tensor.subtensor(0, &[experts, rows, blocks.saturating_mul(bytes)]).unwrap_or(codes.tensor);
    }
    let dtype = codes.of_type(&[Dtype::F8_E4M3, Dtype::F8_E5M2, Dtype::I8, Dtype::U8, Dtype::I32])?.tensor.dtype;
    let widths = match dtype {
        Dtype::I32 => &settings.bits[..],
        Dtype::U8 => &[4],
        _ => &[8],
    };
    let saved_columns = |bits: usize| (columns * bits).div_ceil(dtype.bitsize());
    let (bits, codes) = stack(&codes, shape, widths.iter().map(|&bits| (bits, [shape.rows, saved_columns(bits)])))?;
    let stride = saved_columns(bits) * dtype.bitsize() / 8;
    let packing = if dtype == Dtype::I8 { Packing::SignedBytes } else { Packing::Streams { stride } };

    let outer = OUTER_SCALES.iter().find_map(|&role| Some((members.get(role)?, role == "_global_scale")));
    let scales = Grid::of_scales(members, settings, shape, outer.is_some())?;
    let (group, held) = (scales.block[1], scales.member.scales());
    let is_integer = matches!(dtype, Dtype::I8 | Dtype::I32);
    let zeros = match members.get("_zero_point") {
        Some(zeros) if is_integer => Some(ZeroPoints::new(zeros, shape, bits, scales.block)?),
        Some(zeros) if !settings.is_symmetric => return Err(zeros.misfit("gives floats a zero point".into())),
        None if is_integer && settings.is_asymmetric => return Err(members.missing("_zero_point")),
        _ => None,
    };
    let of_floats = |name: &str, codes| (name.to_owned(), Scheme::scaled(codes, group, held));
    let (name, scheme) = match (dtype, held) {
        (Dtype::F8_E4M3, _) => of_floats("fp8", Codes::E4m3),
        (Dtype::F8_E5M2, _) => of_floats("fp8", Codes::E5m2),
        (Dtype::U8, Scales::E8m0) => of_floats("mxfp4", Codes::Table(Table::E2m1)),
        (Dtype::U8, _) if outer.is_none() => return Err(members.missing(settings.outer_scale_role())),
        (Dtype::U8, _) => of_floats("nvfp4", Codes::Table(Table::E2m1)),
        _ => (format!("int{bits}"), integers(bits, group, held, zeros.is_none())),
    };
    let outer = match outer {
        Some((member, _)) if held != Scales::E4m3 => {
            return Err(member.misfit("is a second scale, and the first is not FP8".into()));
        }
        Some((member, divides)) => Some((Grid::new(member.of_floats()?, shape, [[1, Scheme::WHOLE_ROW]])?, divides)),
        None => None,
    };
    let needs_order = settings.has_act_order && is_integer && group < columns;
    let indices = if needs_order { Some(members.require("_g_idx")?) } else { members.get("_g_idx") };
    let indices = indices.map(|it| it.of_type(&[Dtype::I32])?.shaped(&[shape.matrices(), 1, columns])).transpose()?;

    let read = move |matrix: usize, rows: Range<usize>| {
        let bytes = codes.tensor.matrix(matrix).rows(rows.clone()).read_bytes()?;
        let mut read = Rows::new(PackedCodes { packing, bits, columns, bytes }, scales.read(matrix, rows.clone())?);
        read.outer_scales = match &outer {
            Some((outer, true)) => outer.read(matrix, rows.clone())?.into_iter().map(f32::recip).collect(),
            Some((outer, false)) => outer.read(matrix, rows.clone())?,
            None => vec![1.0; rows.len()],
        };
        if let Some(zeros) = &zeros {
            read.zero_points = zeros.read(matrix, rows)?;
        }
        if let Some(indices) = &indices {
            read.groups = read_groups(&indices.with(indices.tensor.matrix(matrix)), scheme)?;
        }
        Ok(read)
    };
    Ok(FormatReader { name, scheme, shape, read: Box::new(read) })
}

/// The member as `[matrices, rows, columns]`, for the first of some settings whose rows and columns fit.
fn stack<T>(
    member: &Member,
    shape: Shape,
    choices: impl Iterator<Item = (T, [usize; 2])>,
) -> Result<(T, Member), Fault> {
    let saved = |[rows, columns]: [usize; 2]| if shape.is_transposed { [columns, rows] } else { [rows, columns] };
    let (choice, member) = member.shaped_as_any(choices.map(|(choice, own)| (choice, shape.of_each(saved(own)))))?;
    let &[.., rows, columns] = &member.tensor.shape[..] else { unreachable!("it was just given a matrix's shape") };
    let stack = member.shaped(&[shape.matrices(), rows, columns])?;
    Ok((choice, if shape.is_transposed { stack.with(stack.tensor.transposed()) } else { stack }))
}

/// A number for each block of a weight.
struct Grid {
    /// It is `[matrices, blocks down, blocks across]`, or has one matrix for all.
    member: Member,
    /// A block's rows and columns.
    block: [usize; 2],
}

impl Grid {
    /// A whole tensor or matrix may always have one number, and otherwise it has one of the `blocks`.
    fn new(member: &Member, shape: Shape, blocks: impl IntoIterator<Item = [usize; 2]>) -> Result<Self, Fault> {
        let whole = [Scheme::WHOLE_ROW; 2];
        let blocks = Vec::from_iter(blocks.into_iter().chain([whole]));
        let grids = blocks.iter().map(|&it| (it, [shape.rows.div_ceil(it[0]), shape.columns.div_ceil(it[1])]));
        let (block, member) = stack(member, shape, grids)
            .or_else(|fault| member.shaped(&[1, 1, 1]).map(|member| (whole, member)).map_err(|_| fault))?;
        Ok(Self { member, block })
    }

    fn of_scales(members: &Members, settings: &Settings, shape: Shape, has_outer: bool) -> Result<Self, Fault> {
        let scales = SCALES.iter().find_map(|role| members.get(role));
        let scales = scales.ok_or_else(|| members.missing(settings.scale_role()))?;
        // Small scales are often saved as plain bytes.
        let dtype = match scales.tensor.dtype {
            Dtype::U8 if has_outer => Dtype::F8_E4M3,
            Dtype::U8 => Dtype::F8_E8M0,
            dtype => dtype,
        };
        let scales = scales.with(InFile { dtype, ..scales.tensor.clone() });
        let dtypes = [Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::F8_E4M3, Dtype::F8_E8M0];
        Self::new(scales.of_type(&dtypes)?, shape, settings.blocks(shape))
    }

    /// The numbers of each of `rows` in turn.
    fn read(&self, matrix: usize, rows: Range<usize>) -> io::Result<Vec<f32>> {
        let (tensor, height) = (&self.member.tensor, self.block[0]);
        let (first, across) = (rows.start / height, tensor.shape[2]);
        let blocks = tensor.matrix(matrix % tensor.shape[0]).rows(first..rows.end.div_ceil(height));
        let numbers = self.member.with(blocks).read_scales()?;
        let of_row = |row: usize| &numbers[(row / height - first) * across..][..across];
        Ok(if height == 1 { numbers } else { Vec::from_iter(rows.map(of_row)).concat() })
    }
}

/// Those of compressed-tensors, which are signed like its integers.
enum ZeroPoints {
    Bytes {
        grid: Grid,
        middle: f32,
    },
    /// Each group has a stream of words that runs down the rows, in which the middle code stands for zero.
    Packed {
        member: Member,
        bits: usize,
        rows: usize,
    },
}

impl ZeroPoints {
    fn new(member: &Member, shape: Shape, bits: usize, block: [usize; 2]) -> Result<Self, Fault> {
        let (down, across) = (shape.rows.div_ceil(block[0]), shape.columns.div_ceil(block[1]));
        if member.of_type(&[Dtype::I8, Dtype::I32])?.tensor.dtype == Dtype::I8 {
            let (block, member) = stack(member, shape, [(block, [down, across])].into_iter())?;
            return Ok(Self::Bytes { grid: Grid { member, block }, middle: (1 << (bits - 1)) as f32 });
        }
        let words = (shape.rows * bits).div_ceil(32);
        Ok(Self::Packed { member: member.shaped(&[shape.matrices(), words, across])?, bits, rows: shape.rows })
    }

    fn read(&self, matrix: usize, wanted: Range<usize>) -> io::Result<Vec<u8>> {
        match *self {
            Self::Bytes { ref grid, middle } => {
                Ok(grid.read(matrix, wanted)?.into_iter().map(|zero| (zero + middle) as u8).collect())
            }
            Self::Packed { ref member, bits, rows } => {
                let (groups, bytes) = (member.tensor.shape[2], member.tensor.matrix(matrix).read_bytes()?);
                let packed =
                    PackedCodes { packing: Packing::TransposedWords { rows: groups }, bits, columns: rows, bytes };
                Ok(transpose(&unpacked(&packed, groups), rows)[wanted.start * groups..wanted.end * groups].to_vec())
            }
        }
    }
}
