//! A matmul's operands, and the part of them that one thread takes at a time.

use std::ops::Range;

use super::reading::Reading;
use crate::Activation;
use crate::cpu::lora::Addend;
use crate::cpu::matrix::{Matrix, Shape};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{MAX_LANES, Simd};

/// Sums that a task holds before its epilogue.
const TASK_SUMS: usize = 32 * 1024;
/// Words of weights that a task reads at most. Smaller tasks even out the threads; longer streams read faster.
const TASK_WORDS: usize = 256 * 1024;
/// Words of activations that a task keeps in the second-level cache at once. A deeper block takes several passes.
pub(super) const PASS_WORDS: usize = 96 * 1024;

/// The most panels that a task of so many `rows` takes.
pub(super) fn most_panels(shape: Shape, rows: usize) -> usize {
    (TASK_SUMS / (rows * shape.lanes)).min(TASK_WORDS / shape.panel_len())
}

pub(super) struct Matmul<'a> {
    pub(super) input: &'a Buffer,
    pub(super) words: &'a [f32],
    pub(super) shape: Shape,
    pub(super) addend: Option<Addend<'a>>,
    pub(super) bias: Option<&'a [f32]>,
    pub(super) activation: Activation,
}

impl<'a> Matmul<'a> {
    pub(super) fn new(input: &'a Buffer, weights: &'a Matrix, bias: Option<&'a [f32]>, activation: Activation) -> Self {
        Self {
            input,
            words: bytemuck::cast_slice(&weights.words),
            shape: weights.shape,
            addend: None,
            bias,
            activation,
        }
    }
}

pub(super) struct Task<'a> {
    pub(super) rows: Range<usize>,
    pub(super) panels: Range<usize>,
    pub(super) reading: Reading,
    /// The packed block of input rows.
    pub(super) activations: &'a [f32],
    /// Values between two rows' sums.
    pub(super) sums_stride: usize,
}

impl<'a> Task<'a> {
    pub(super) fn new<S: Simd>(
        rows: Range<usize>,
        panels: Range<usize>,
        reading: Reading,
        activations: &'a [f32],
    ) -> Self {
        // There is room for whole tiles of both parts of a gated matrix. An odd number of cache lines keeps the rows out
        // of each other's cache sets.
        let sums_stride =
            ((panels.len().next_multiple_of(2 * reading.streams) * S::LANES).div_ceil(MAX_LANES) | 1) * MAX_LANES;
        Self { rows, panels, reading, activations, sums_stride }
    }
}
