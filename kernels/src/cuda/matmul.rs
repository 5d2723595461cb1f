//! Matmuls (GEMM), by cuBLASLt or by our own kernel, and their epilogue.

use std::ptr::null;

use super::launch::{Grid, Launch};
use super::matrix::Segment;
use super::module::Kernel;
use super::operands::{stride_for, word};
use super::operation::Operation;
use super::params::{
    ACTIVATED_QUADS, Activate, ActivationKind, Group, Matmul, Rows, STAGES, TALL_DEPTH, TALL_OUTPUTS, TALL_ROWS,
    TALL_THREADS, THIN_DEPTH, THIN_OUTPUTS, THIN_ROWS, THIN_THREADS, TILE_PADDING, Type,
};
use super::{Adapted, Buffer, Context, Matrix, Vector};
use crate::{Activation, Epilogue, Fusion, Result};

/// cuBLASLt's plans assume that each operand starts at a multiple of this.
const BLAS_ALIGNMENT: usize = 256;

/// The launch config of our own matmul kernel. Every tiling gives the same sums.
pub(super) struct Tiling<'a> {
    pub(super) kernel: &'a Kernel<Matmul>,
    rows: usize,
    outputs: usize,
    depth: u32,
    threads: u32,
}

impl Tiling<'_> {
    pub(super) fn block(&self) -> Grid {
        Grid::new([1; 3], self.threads).sharing(STAGES * (word(self.rows + self.outputs) * self.depth + TILE_PADDING))
    }

    fn launch(&self, groups: usize, matmul: Matmul) -> Launch {
        self.kernel.on(self.block().times([groups, (matmul.outputs as usize).div_ceil(self.outputs), 1]), matmul)
    }
}

/// How the rows of a grouped GEMM are dealt out to its matrices.
#[derive(Clone, Copy)]
pub(super) struct Grouping {
    pub(super) groups: *const Group,
    pub(super) count: usize,
    /// These two are as in [`Matmul`].
    pub(super) order: *const u32,
    pub(super) repeats: usize,
    /// About how many rows a matrix has. No group has more than [`Context::group_rows`] for this.
    pub(super) usual_rows: usize,
    /// No matrix has more.
    pub(super) most_rows: usize,
}

impl Matmul {
    pub(super) fn new(input: Rows, rows: usize, segment: &Segment, output: Rows) -> Self {
        Self {
            input,
            weights: segment.weights,
            output,
            groups: null(),
            matrices: null(),
            order: null(),
            repeats: 1,
            rows: word(rows),
            most_rows: word(rows),
            inputs: word(segment.columns),
            outputs: word(segment.outputs),
            first_output: word(segment.first),
            stages: 0,
            form: segment.form,
        }
    }

    pub(super) fn grouped(self, grouping: Grouping, matrices: *const *const u8) -> Self {
        let Grouping { groups, order, repeats, most_rows, .. } = grouping;
        Self { groups, matrices, order, repeats: word(repeats), most_rows: word(most_rows), ..self }
    }

    /// The same as cuBLASLt takes it, if the sums are aligned for that.
    fn for_blas(self) -> Option<Self> {
        let first = self.first_output as usize;
        let is_aligned = (first * self.output.kind.bytes()).is_multiple_of(BLAS_ALIGNMENT);
        is_aligned.then(|| Self { output: self.output.skip(first), first_output: 0, ..self })
    }
}

impl ActivationKind {
    /// The kind, its cap or limit, and its `alpha`.
    pub(super) fn of(activation: Activation) -> (Self, f32, f32) {
        match activation {
            Activation::Identity => (ActivationKind::Identity, 0.0, 0.0),
            Activation::Relu => (ActivationKind::Relu, 0.0, 0.0),
            Activation::Silu => (ActivationKind::Silu, 0.0, 0.0),
            Activation::Gelu => (ActivationKind::Gelu, 0.0, 0.0),
            Activation::GeluTanh => (ActivationKind::GeluTanh, 0.0, 0.0),
            Activation::SoftCap(cap) => (ActivationKind::SoftCap, cap, 0.0),
            Activation::Relu2 => (ActivationKind::Relu2, 0.0, 0.0),
            Activation::Sigmoid => (ActivationKind::Sigmoid, 0.0, 0.0),
            Activation::ClampedSwiglu { alpha, limit } => (ActivationKind::ClampedSwiglu, limit, alpha),
        }
    }
}

impl Activate {
    pub(super) fn new(sums: Rows, matrix: &Matrix, epilogue: &Epilogue<Vector>, output: Rows) -> Self {
        let (activation, cap, alpha) = ActivationKind::of(epilogue.activation);
        let gated_at = word(if matrix.fusion == Fusion::Gated { stride_for(matrix.outputs) } else { 0 });
        let (bias, width) = (epilogue.bias.map_or(null(), |bias| bias.values(matrix.biases())), word(matrix.outputs));
        let (experts, factors, scales) = (null(), null(), null());
        Self { sums, output, bias, experts, factors, scales, width, gated_at, activation, cap, alpha }
    }

    /// The epilogue that only moves `width` sums to the `output`.
    pub(super) fn plain(sums: Rows, output: Rows, width: u32) -> Self {
        let (activation, bias, experts, factors, scales) = (ActivationKind::Identity, null(), null(), null(), null());
        Self { sums, output, bias, experts, factors, scales, width, gated_at: 0, activation, cap: 0.0, alpha: 0.0 }
    }
}

impl Context {
    /// The tiling for a matmul of about this many `rows`.
    pub(super) fn tiling(&self, kind: Type, rows: usize) -> Tiling<'_> {
        let (kernels, rows, outputs, depth, threads) = match rows <= self.tuning.get().thin_rows {
            true => (&self.kernels.matmul_thin, THIN_ROWS, THIN_OUTPUTS, THIN_DEPTH, THIN_THREADS),
            false => (&self.kernels.matmul_tall, TALL_ROWS, TALL_OUTPUTS, TALL_DEPTH, TALL_THREADS),
        };
        Tiling { kernel: kernels.of(kind), rows: rows as usize, outputs: outputs as usize, depth, threads }
    }

    fn tile_rows(&self, segment: &Segment, rows: usize) -> usize {
        let kind = segment.weights.kind;
        match self.fused_tiling(kind, &segment.form, rows) {
            Some(tiling) => tiling.rows as usize,
            None if segment.is_quantized() => self.quantized_rows(kind, rows) as usize,
            None => self.tiling(kind, rows).rows,
        }
    }

    /// The most rows in a group of our own kernels, if each of the `matrices` multiplies about this many `rows`.
    pub(super) fn group_rows<'a>(&self, matrices: impl Iterator<Item = &'a Matrix>, rows: usize) -> usize {
        let segments = matrices.flat_map(|matrix| &matrix.segments);
        segments.map(|segment| self.tile_rows(segment, rows)).fold(usize::MAX, usize::min)
    }

    /// Writes the sums of a matmul, without its epilogue.
    ///
    /// # Safety
    /// Both operands start their allocations, and have so many `rows` for this matrix. The input has its type.
    pub(super) unsafe fn multiply(&self, matrix: &Matrix, input: Rows, rows: usize, sums: Rows) -> Result<()> {
        if matrix.fp8_scales.is_some() {
            let finish = Activate::plain(sums, sums, word(matrix.sums()));
            // SAFETY: the caller's.
            return unsafe { self.multiply_fp8(matrix, input, rows, finish) }.map(drop);
        }
        for segment in &matrix.segments {
            // SAFETY: the caller's.
            unsafe {
                let matmul = self.map_columns(Matmul::new(input, rows, segment, sums), rows)?;
                match matmul
                    .for_blas()
                    .filter(|_| !self.options.batch_invariant && rows > self.tuning.get().matvec_rows)
                {
                    Some(matmul) if !segment.is_quantized() => _ = self.queue().push(Operation::Matmul(matmul)),
                    Some(matmul) if rows > self.tuning.get().unexpanded_rows => self.multiply_expanded(matmul)?,
                    _ => self.multiply_tiles(matmul, rows, rows.div_ceil(self.tile_rows(segment, rows)), true)?,
                }
            }
        }
        Ok(())
    }

    /// A grouped GEMM. It takes one launch for each kind of segment that the `matrices` have, so usually one in all.
    /// The rows of a matrix that is missing are left alone.
    ///
    /// # Safety
    /// The matrices fit both operands and have the input's type. The groups name only these, and cover the `rows`.
    pub(super) unsafe fn multiply_grouped<'a>(
        &self,
        matrices: impl ExactSizeIterator<Item = Option<&'a Matrix>>,
        grouping @ Grouping { count, usual_rows, .. }: Grouping,
        input: Rows,
        rows: usize,
        sums: Rows,
    ) -> Result<()> {
        let (all, mut kinds) = (matrices.len(), Vec::<(&Segment, Vec<*const u8>)>::new());
        for (index, matrix) in matrices.enumerate() {
            for segment in matrix.into_iter().flat_map(|matrix| &matrix.segments) {
                let kind = kinds.iter().position(|(other, _)| other.is_like(segment)).unwrap_or(kinds.len());
                if kind == kinds.len() {
                    kinds.push((segment, vec![null(); all]));
                }
                kinds[kind].1[index] = segment.weights.data;
            }
        }
        for (segment, addresses) in kinds {
            let (matrices, plain) = (self.queue().stage(&addresses)?, Matmul::new(input, rows, segment, sums));
            // SAFETY: the caller's, and the segments that are named are all like this one.
            unsafe {
                let matmul = self.map_columns(plain.grouped(grouping, matrices), count)?;
                self.multiply_tiles(matmul, usual_rows, count, !addresses.contains(&null()))?;
            }
        }
        Ok(())
    }

    /// Launches our own kernel, in the tiling for about this many `rows`.
    ///
    /// # Safety
    /// The operands are as large as `matmul` says, and its rows are in so many `groups` of at most the tiling's.
    unsafe fn multiply_tiles(&self, matmul: Matmul, rows: usize, groups: usize, has_all_rows: bool) -> Result<()> {
        // SAFETY: the caller's.
        unsafe {
            match self.fused_tiling(matmul.weights.kind, &matmul.form, rows) {
                Some(tiling) => {
                    let output = matmul.output.skip(matmul.first_output as usize);
                    self.launch(tiling.launch(groups, matmul, Activate::plain(Rows::NONE, output, matmul.outputs)));
                }
                None if matmul.form.bits == 0 => {
                    _ = self.launch(self.tiling(matmul.weights.kind, rows).launch(groups, matmul))
                }
                None => self.multiply_quantized(matmul, rows, groups, has_all_rows)?,
            }
        }
        Ok(())
    }

    /// The rows of `input` in the type of `matrix`. They last until the next call.
    pub(super) fn input_for(&self, matrix: &Matrix, input: &Buffer) -> Result<Rows> {
        assert_eq!(input.width, matrix.inputs, "matmul: the input does not fit the matrix");
        let kind = matrix.kind;
        let given = input.view_as(&mut self.queue(), kind);
        if given.kind == kind {
            return Ok(given);
        }
        let converted = self.copied.rows(&self.device, input.rows, input.width, kind)?;
        // SAFETY: both have the input's shape.
        unsafe { self.launch(self.copy(given, converted, input.rows, input.width)) };
        Ok(converted)
    }

    /// Scratch rows for a matmul's sums before the activation.
    pub(super) fn sums_for(&self, matrix: &Matrix, rows: usize, is_biased: bool) -> Result<Rows> {
        self.sums.rows(&self.device, rows, matrix.sums(), matrix.sums_kind(is_biased))
    }

    pub(super) fn activate(&self, rows: usize, params: Activate) -> Launch {
        self.kernels.activate.on(Grid::across(rows, params.width.div_ceil(4 * ACTIVATED_QUADS) as usize), params)
    }

    pub(super) fn matmul(
        &self,
        input: &Buffer,
        matrix: &Adapted,
        epilogue: Epilogue<Vector>,
        output: &mut Buffer,
    ) -> Result<()> {
        let (rows, factors) = (input.rows, self.input_for(matrix, input)?);
        let results = output.reshape(rows, matrix.outputs);
        output.note_product(matrix.kind);
        // Projections and logits stay float32, so they are finished in place.
        let in_place = matrix.fusion == Fusion::Stacked
            && matches!(epilogue.activation, Activation::Identity | Activation::SoftCap(_));
        let sums = if in_place { results } else { self.sums_for(matrix, rows, epilogue.bias.is_some())? };
        let finish = Activate::new(sums, matrix, &epilogue, results);
        // For more rows, cuBLASLt is faster even with an epilogue after it.
        let fused =
            (rows <= self.tuning.get().matvec_rows).then(|| self.fusion_of([matrix].into_iter(), rows)).flatten();
        // SAFETY: each operand starts its allocation, and was made for `rows` rows and this matrix.
        let writer = unsafe {
            if matrix.fp8_scales.is_some() && !matrix.has_lora() {
                self.multiply_fp8(matrix, factors, rows, finish)?
            } else if let Some(tiling) = fused {
                self.multiply_fused(tiling, &matrix.segments[0], factors, rows, finish)?
            } else {
                self.multiply_adapted(matrix, factors, rows, sums)?;
                if in_place && epilogue.bias.is_none() && epilogue.activation == Activation::Identity {
                    return Ok(());
                }
                self.launch(self.activate(rows, finish))
            }
        };
        if !in_place {
            output.leave_open(writer);
        }
        Ok(())
    }
}
