//! A few quantized rows in a plain form, between a checkpoint's reader and a back end.

use std::io;
use std::ops::Range;

use super::scheme::{Offsets, Scheme};

/// A checkpoint's tensor. A back end calls it from several threads at once, for about sixteen rows each time.
pub trait RowSource: Send + Sync {
    /// Overwrites all of `to`, which has the size of these rows.
    fn read(&self, rows: Range<usize>, to: &mut QuantizedRows) -> io::Result<()>;
}

/// Each list is row-major, and empty if the scheme has no use for it. The floats are exact in the scheme's types.
#[derive(Clone, Default)]
pub struct QuantizedRows {
    pub codes: Vec<u8>,
    /// One for each group.
    pub scales: Vec<f32>,
    /// A zero point or an added offset for each group.
    pub offsets: Vec<f32>,
    /// [`Scheme::outer_groups`] for each row. They multiply the scales.
    pub outer_scales: Vec<f32>,
    /// They multiply added offsets, so a K-quant's is minus its `dmin`.
    pub outer_offsets: Vec<f32>,
    /// Scratch space for the source, such as for the file's bytes.
    pub spare: Vec<u8>,
}

impl QuantizedRows {
    pub fn resize(&mut self, scheme: Scheme, rows: usize, columns: usize) {
        let (groups, outer) = (rows * scheme.groups(columns), rows * scheme.outer_groups(columns));
        self.codes.resize(rows * columns, 0);
        self.scales.resize(groups, 0.0);
        self.offsets.resize(if scheme.offsets == Offsets::None { 0 } else { groups }, 0.0);
        self.outer_scales.resize(outer, 0.0);
        self.outer_offsets.resize(if scheme.offsets == Offsets::Added { outer } else { 0 }, 0.0);
    }

    /// Writes the weights of `row`, which has as many columns as `to`.
    pub fn dequantize(&self, scheme: Scheme, row: usize, to: &mut [f32]) {
        let columns = to.len();
        let (groups, outer_groups) = (scheme.groups(columns), scheme.outer_groups(columns));
        let codes = self.codes[row * columns..][..columns].chunks(scheme.group);
        for (group, (to, codes)) in to.chunks_mut(scheme.group).zip(codes).enumerate() {
            let block = if scheme.has_super_blocks() { group * scheme.group / Scheme::SUPER_BLOCK } else { 0 };
            let outer = |list: &[f32]| if list.is_empty() { 1.0 } else { list[row * outer_groups + block] };
            let at = row * groups + group;
            let scale = self.scales[at] * outer(&self.outer_scales);
            let (zero, offset) = match scheme.offsets {
                Offsets::None => (0.0, 0.0),
                Offsets::ZeroPoints => (self.offsets[at], 0.0),
                Offsets::Added => (0.0, self.offsets[at] * outer(&self.outer_offsets)),
            };
            for (to, &code) in to.iter_mut().zip(codes) {
                *to = (scheme.codes.level(code) - zero) * scale + offset;
            }
        }
    }
}
