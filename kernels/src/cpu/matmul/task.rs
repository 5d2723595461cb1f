//! A matmul's operands, and the part of them that one thread takes at a time.

use std::ops::Range;

use crate::Activation;
use crate::cpu::matrix::Shape;
use crate::cpu::memory::Buffer;

pub(super) struct Matmul<'a> {
    pub(super) input: &'a Buffer,
    pub(super) words: &'a [f32],
    pub(super) shape: Shape,
    pub(super) bias: Option<&'a [f32]>,
    pub(super) activation: Activation,
}

pub(super) struct Task<'a> {
    pub(super) rows: Range<usize>,
    pub(super) panels: Range<usize>,
    pub(super) streams: usize,
    /// The packed block of input rows.
    pub(super) activations: &'a [f32],
    /// Values between two rows' sums.
    pub(super) sums_stride: usize,
}
