//! Matmuls with quantized weights (W8A16 and W4A16). Few rows are bound by reading the weights, so our own kernels
//! dequantize them in registers. Many rows are bound by arithmetic, so the weights are dequantized (*expanded*) into
//! memory for cuBLASLt.

use super::kernels::{Grid, Kernel};
use super::operands::word;
use super::operation::Operation;
use super::params::{
    Expand, FEW_ROWS, FEW_WARPS, MANY_ROWS, Matmul, PAIRED_SHARED_BYTES, Rows, SLAB_INPUTS, SLAB_OUTPUTS, SOME_ROWS,
    STAGES, Type, WIDE_STRIPS, WIDE_WARPS,
};
use super::slabs::slab_bytes;
use super::{Context, Matrix};
use crate::{Bits, Result};

/// Up to so many rows, writing the expanded weights and reading them again should cost more than cuBLASLt gains.
pub(super) const MOST_UNEXPANDED_ROWS: usize = 256;
/// Split-K: inputs are split until the thread blocks fill the card once, while each block keeps this many slabs.
const FEWEST_SLABS: usize = 8;
const WIDE_OUTPUTS: usize = (WIDE_WARPS * WIDE_STRIPS * SLAB_OUTPUTS) as usize;

/// The launch config of a quantized matmul kernel. The two wide ones give the same sums.
pub(super) struct Tiling<'a> {
    pub(super) kernel: &'a Kernel<Matmul>,
    pub(super) block: Grid,
    pub(super) rows: usize,
    /// A thread block's stage has so many strips, and so many slabs of each.
    strips: u32,
    slabs: u32,
}

impl Context {
    /// Allocates all the scratch that matmuls with `matrix` need. The warm-up would not, since only smaller steps use
    /// split-K.
    pub(super) fn prepare_for(&self, matrix: &Matrix) -> Result<()> {
        if let Some(bits) = matrix.bits.filter(|_| !self.options.batch_invariant) {
            for rows in [SOME_ROWS, MANY_ROWS] {
                self.split_sums(&self.quantized_tiling(matrix.weights.kind, bits, rows as usize))?;
            }
            self.expanded(matrix.weights, matrix.sums())?;
        }
        Ok(())
    }

    fn split_sums(&self, tiling: &Tiling) -> Result<*mut f32> {
        let blocks = tiling.kernel.resident_blocks(&self.device, tiling.block)?;
        self.quantized.parts.reserve(&self.device, blocks * tiling.rows * WIDE_OUTPUTS)
    }

    /// So many outputs are expanded at a time, which gives each multiprocessor a tile and spares a vocabulary's memory.
    fn outputs_at_once(&self) -> usize {
        128 * self.device.multiprocessors
    }

    fn expanded(&self, weights: Rows, outputs: usize) -> Result<Rows> {
        let outputs = outputs.next_multiple_of(SLAB_OUTPUTS as usize).min(self.outputs_at_once());
        self.quantized.expanded.rows(&self.device, outputs, weights.stride as usize, weights.kind)
    }

    /// The tiling for a matmul of about this many `rows`.
    pub(super) fn quantized_tiling(&self, kind: Type, bits: Bits, rows: usize) -> Tiling<'_> {
        let (kernels, wide) = (self.kernels.quantized(kind, bits), (WIDE_WARPS * WIDE_STRIPS, 1, WIDE_WARPS));
        let (kernel, rows, (strips, slabs, warps)) = match (word(rows), &kernels.many) {
            (..=FEW_ROWS, _) if !self.options.batch_invariant => (&kernels.few, FEW_ROWS, (1, FEW_WARPS, FEW_WARPS)),
            (..=SOME_ROWS, _) | (_, None) => (&kernels.some, SOME_ROWS, wide),
            (_, Some(many)) => (many, MANY_ROWS, wide),
        };
        let stage_bytes = slabs * (strips * slab_bytes(bits) + rows * word(kind.bytes()) * SLAB_INPUTS);
        let block = Grid::new([1; 3], 32 * warps).sharing(STAGES.min(PAIRED_SHARED_BYTES / stage_bytes) * stage_bytes);
        Tiling { kernel, block, rows: rows as usize, strips, slabs }
    }

    /// # Safety
    /// The operands are as large as `matmul` says, and its rows are in so many `groups` of at most the tiling's.
    pub(super) unsafe fn multiply_quantized(&self, tiling: Tiling, groups: usize, matmul: Matmul) -> Result<()> {
        let Tiling { kernel, block, strips, slabs, .. } = tiling;
        let (outputs, weights) = (matmul.outputs as usize, matmul.weights);
        let across = outputs.div_ceil((strips * SLAB_OUTPUTS) as usize);
        // Where warps take turns, the inputs are split already.
        let splits = if self.options.batch_invariant || slabs > 1 {
            1
        } else {
            let wanted = kernel.resident_blocks(&self.device, block)? / (groups * across).max(1);
            wanted.min((weights.stride / SLAB_INPUTS) as usize / FEWEST_SLABS).max(1)
        };
        let grid = block.times([groups, across, splits]);
        if splits == 1 {
            // SAFETY: the caller's.
            unsafe { self.launch(kernel.on(grid, matmul)) };
            return Ok(());
        }
        let parts = Rows::new(self.split_sums(&tiling)?, outputs, Type::F32);
        // SAFETY: the caller's, and `parts` has room for the sums of as many blocks as were wanted.
        unsafe {
            self.launch(kernel.on(grid, Matmul { output: parts, ..matmul }));
            self.launch(self.sum_parts(parts, splits, matmul.output, matmul.rows as usize, outputs));
        }
        Ok(())
    }

    /// # Safety
    /// The operands are as large as `matmul` says, and start their allocations.
    pub(super) unsafe fn multiply_expanded(&self, bits: Bits, matmul: Matmul) -> Result<()> {
        let (from, all) = (matmul.weights, matmul.outputs as usize);
        let (to, kernel) = (self.expanded(from, all)?, &self.kernels.quantized(from.kind, bits).expand);
        for first in (0..all).step_by(self.outputs_at_once()) {
            let outputs = word((all - first).min(self.outputs_at_once()));
            let grid = Grid::across(outputs.div_ceil(SLAB_OUTPUTS) as usize, 32 * (from.stride / SLAB_INPUTS) as usize);
            let piece = Matmul { weights: to, output: matmul.output.skip(first), outputs, ..matmul };
            // SAFETY: `to` has room for a piece's whole slabs, and 128 outputs keep the alignment of an allocation.
            unsafe {
                self.launch(kernel.on(grid, Expand { from, to, first_strip: word(first) / SLAB_OUTPUTS }));
                self.queue().push(Operation::Matmul(piece));
            }
        }
        Ok(())
    }
}
