//! What the formats' readers have in common: rows whose codes are still packed, and whose scales have been read.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use penstock_ops::{Codes, Offsets, PackedCodes, QuantizedRows, QuantizedTensor, RowSource, Scales, Scheme};

use super::members::Member;
use crate::checkpoint::selection::Reader;

/// A weight's shape, with a row for each output.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// How many matrices it stacks, unless it is only one.
    pub(super) stacked: Option<usize>,
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// Whether the model has the stack as `[experts, inputs, outputs]`.
    pub(super) is_transposed: bool,
}

impl Shape {
    pub(super) fn matrices(self) -> usize {
        self.stacked.unwrap_or(1)
    }

    /// The shape of a tensor that has `matrix` for each of the weight's matrices.
    pub(super) fn of_each(self, matrix: [usize; 2]) -> Vec<usize> {
        self.stacked.into_iter().chain(matrix).collect()
    }
}

/// It reads some rows of one matrix.
type Read = dyn Fn(usize, Range<usize>) -> io::Result<Rows> + Send + Sync;

pub(super) struct FormatReader {
    pub(super) name: String,
    pub(super) scheme: Scheme,
    pub(super) shape: Shape,
    pub(super) read: Box<Read>,
}

/// Each list has the values of one row after those of another, or is empty.
pub(super) struct Rows {
    pub(super) codes: PackedCodes,
    pub(super) scales: Vec<f32>,
    pub(super) zero_points: Vec<u8>,
    pub(super) outer_scales: Vec<f32>,
    /// Under act-order, the group of each column.
    pub(super) groups: Option<Arc<[u32]>>,
}

impl Rows {
    pub(super) fn new(codes: PackedCodes, scales: Vec<f32>) -> Self {
        Self { codes, scales, zero_points: Vec::new(), outer_scales: Vec::new(), groups: None }
    }
}

/// The scheme of integers with zero points, or else of integers whose zero is in the middle.
pub(super) fn integers(bits: usize, group: usize, scales: Scales, is_symmetric: bool) -> Scheme {
    let (zero, offsets) = if is_symmetric { (1 << (bits - 1), Offsets::None) } else { (0, Offsets::ZeroPoints) };
    // No back end has codes of one bit or of seven.
    let held = if matches!(bits, 1 | 7) { bits + 1 } else { bits };
    Scheme::integers(held as u8, zero, group, scales, offsets)
}

/// A byte for each code of the first `rows` rows.
pub(super) fn unpacked(codes: &PackedCodes, rows: usize) -> Vec<u8> {
    let mut bytes = vec![0; rows * codes.columns];
    codes.unpack(0..rows, &mut bytes, &mut Vec::new());
    bytes
}

/// Reads GPTQ's `g_idx`. Some tools save zeros or -1 there if the columns are in order.
pub(super) fn read_groups(indices: &Member, scheme: Scheme) -> io::Result<Option<Arc<[u32]>>> {
    let groups: Vec<u32> = indices.tensor.read_as()?;
    let in_order = groups.iter().enumerate().all(|(column, &group)| group as usize == column / scheme.group);
    if in_order || [0, u32::MAX].iter().any(|unset| groups.iter().all(|group| group == unset)) {
        return Ok(None);
    }
    let count = scheme.groups(groups.len());
    match groups.iter().find(|&&group| group as usize >= count) {
        Some(&group) => Err(indices.invalid(format_args!("names the group {} of {count}", group as i32))),
        None => Ok(Some(groups.into())),
    }
}

impl Reader for FormatReader {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn open(&self, rows: Range<usize>) -> io::Result<QuantizedTensor> {
        let (matrix, first) = (rows.start / self.shape.rows, rows.start % self.shape.rows);
        let (mut read, mut scheme) = ((self.read)(matrix, first..first + rows.len())?, self.scheme);
        // Symmetric weights may be saved with zero points, and are quicker without.
        if let (Codes::Integer { bits, .. }, Some(&first)) = (scheme.codes, read.zero_points.first()) {
            let is_shared = read.zero_points.iter().all(|&zero| zero == first) && usize::from(first) == 1 << (bits - 1);
            let (zero, offsets) = if is_shared { (first, Offsets::None) } else { (0, Offsets::ZeroPoints) };
            scheme = Scheme { codes: Codes::Integer { bits, zero }, offsets, ..scheme };
        }
        let groups = read.groups.take();
        let tensor = QuantizedTensor::new(Arc::new(read), scheme, rows.len(), self.shape.columns);
        Ok(groups.map_or_else(|| tensor.clone(), |groups| tensor.with_groups(groups)))
    }
}

impl RowSource for Rows {
    fn read(&self, rows: Range<usize>, to: &mut QuantizedRows) -> io::Result<()> {
        let (first, count) = (to.scales.len() / rows.len() * rows.start, to.scales.len());
        to.scales.copy_from_slice(&self.scales[first..][..count]);
        to.offsets.iter_mut().zip(self.zero_points.iter().skip(first)).for_each(|(to, &zero)| *to = zero.into());
        to.outer_scales.iter_mut().zip(self.outer_scales.iter().skip(rows.start)).for_each(|(to, &scale)| *to = scale);
        self.codes.unpack(rows, &mut to.codes, &mut to.spare);
        Ok(())
    }
}
