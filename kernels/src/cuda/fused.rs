//! The matmul kernels that apply their own epilogue: the matvec for few rows, and Hopper's for many.

use super::launch::{Grid, Launch};
use super::matmul::Grouping;
use super::matrix::Segment;
use super::module::Kernel;
use super::operands::word;
use super::params::{
    Activate, FEW_ROWS, FEW_STAGES, FEW_WARPS, FLOAT_PIECE_BYTES, Form, FusedMatmul, HOPPER_OUTPUTS, HOPPER_ROWS,
    HOPPER_STAGES, HOPPER_THREADS, Matmul, NIBBLE_PIECE_BYTES, PANEL_BYTES, RING_AT, Rows, SLAB_INPUTS, SLAB_OUTPUTS,
    Type,
};
use super::queue::Ticket;
use super::{Adapted, Context};
use crate::{Fusion, Result};

/// The launch config of such a kernel.
#[derive(Clone, Copy)]
pub(super) struct FusedTiling<'a> {
    pub(super) kernel: &'a Kernel<FusedMatmul>,
    pub(super) rows: u32,
    /// In a matvec, the bytes of a piece's weights and of each row's inputs for it.
    piece: Option<[u32; 2]>,
}

impl<'a> FusedTiling<'a> {
    pub(super) fn matvec(kernel: &'a Kernel<FusedMatmul>, piece: [u32; 2]) -> Self {
        Self { kernel, rows: FEW_ROWS, piece: Some(piece) }
    }

    fn stage_bytes(&self, most_rows: u32) -> Option<u32> {
        self.piece.map(|[weights, inputs]| weights + most_rows.min(self.rows) * inputs)
    }

    pub(super) fn block(&self, most_rows: u32) -> Grid {
        match self.stage_bytes(most_rows) {
            Some(bytes) => Grid::new([1; 3], 32 * FEW_WARPS).sharing(FEW_WARPS * (RING_AT + FEW_STAGES * bytes)),
            None => {
                Grid::new([1; 3], HOPPER_THREADS).sharing(HOPPER_STAGES * (HOPPER_ROWS + HOPPER_OUTPUTS) * PANEL_BYTES)
            }
        }
    }

    pub(super) fn launch(&self, groups: usize, matmul: Matmul, finish: Activate) -> Launch {
        let blocks = match self.piece {
            Some(_) => [groups, finish.width.div_ceil(SLAB_OUTPUTS) as usize, 1],
            None => {
                let across = finish.width.div_ceil(HOPPER_OUTPUTS / if finish.gated_at > 0 { 2 } else { 1 });
                [groups * across as usize, 1, 1]
            }
        };
        let params = FusedMatmul { matmul, finish, stage_bytes: self.stage_bytes(matmul.most_rows).unwrap_or(0) };
        self.kernel.on(self.block(matmul.most_rows).times(blocks), params)
    }
}

impl Context {
    /// The tiling for a matmul of about this many `rows`, if there is one. The order of its sums depends on it.
    pub(super) fn fused_tiling(&self, kind: Type, form: &Form, rows: usize) -> Option<FusedTiling<'_>> {
        if self.options.batch_invariant {
            return None;
        }
        if rows <= self.tuning.get().matvec_rows {
            let (quantized, slab_inputs) =
                (&self.quantized_kernels(kind, form).matvec, SLAB_INPUTS * word(kind.bytes()));
            let (kernel, piece) = match form.bits {
                0 => (self.kernels.matvec.of(kind), [FLOAT_PIECE_BYTES, FLOAT_PIECE_BYTES / SLAB_OUTPUTS]),
                _ if form.is_nibbles() => (quantized, [NIBBLE_PIECE_BYTES, 2 * slab_inputs]),
                _ => (quantized, [form.staged_bytes, slab_inputs]),
            };
            return Some(FusedTiling::matvec(kernel, piece));
        }
        let kernel = &self.kernels.halves.of(kind).as_ref()?.hopper.as_ref()?.matmul;
        (form.bits == 0 && rows > self.tuning.get().thin_rows).then_some(FusedTiling {
            kernel,
            rows: HOPPER_ROWS,
            piece: None,
        })
    }

    /// The tiling, if one launch can multiply each of the `matrices` by about this many `rows` and finish their sums.
    pub(super) fn fusion_of<'a>(
        &self,
        mut matrices: impl Iterator<Item = &'a Adapted> + Clone,
        rows: usize,
    ) -> Option<FusedTiling<'_>> {
        let first = matrices.clone().next()?;
        let segment = &first.segments[0];
        let is_plain = |it: &Adapted| {
            !it.has_lora() && it.fp8_scales.is_none() && matches!(&it.segments[..], [only] if only.is_like(segment))
        };
        // Quantized weights can be read only from the start of a strip.
        let splits_a_strip = first.fusion == Fusion::Gated && !(first.sums() / 2).is_multiple_of(SLAB_OUTPUTS as usize);
        let tiling = self.fused_tiling(first.kind, &segment.form, rows)?;
        (!(splits_a_strip && segment.is_quantized()) && matrices.all(is_plain)).then_some(tiling)
    }

    /// # Safety
    /// The `tiling` is from [`Context::fusion_of`] for the segment's matrix. Both operands have the `rows` and fit it.
    pub(super) unsafe fn multiply_fused(
        &self,
        tiling: FusedTiling,
        segment: &Segment,
        input: Rows,
        rows: usize,
        finish: Activate,
    ) -> Result<Ticket> {
        // SAFETY: the caller's.
        unsafe {
            let matmul = self.map_columns(Matmul::new(input, rows, segment, Rows::NONE), rows)?;
            Ok(self.launch(tiling.launch(rows.div_ceil(tiling.rows as usize), matmul, finish)))
        }
    }

    /// # Safety
    /// As for [`Context::multiply_grouped`], and the `tiling` is from [`Context::fusion_of`] for these `matrices`.
    pub(super) unsafe fn multiply_grouped_fused<'a>(
        &self,
        (tiling, grouping): (FusedTiling, Grouping),
        matrices: impl Iterator<Item = &'a Adapted>,
        input: Rows,
        rows: usize,
        finish: Activate,
    ) -> Result<()> {
        let segments = Vec::from_iter(matrices.map(|matrix| &matrix.segments[0]));
        let addresses = Vec::from_iter(segments.iter().map(|segment| segment.weights.data.cast_const()));
        let matmul =
            Matmul::new(input, rows, segments[0], Rows::NONE).grouped(grouping, self.queue().stage(&addresses)?);
        // SAFETY: the caller's.
        unsafe { self.launch(tiling.launch(grouping.count, self.map_columns(matmul, grouping.count)?, finish)) };
        Ok(())
    }
}
