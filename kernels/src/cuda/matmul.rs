//! Matmuls (GEMM), by cuBLASLt or by our own kernel, and their epilogue.

use std::ptr::null;

use super::kernels::{Grid, Kernel, Launch};
use super::operands::{stride_for, word};
use super::operation::Operation;
use super::params::{
    Activate, ActivationKind, Matmul, Rows, STAGES, TALL_DEPTH, TALL_OUTPUTS, TALL_ROWS, TALL_THREADS, THIN_DEPTH,
    THIN_OUTPUTS, THIN_ROWS, THIN_THREADS, TILE_PADDING, Type,
};
use super::quantized::MOST_UNEXPANDED_ROWS;
use super::{Buffer, Context, Matrix, Vector};
use crate::{Activation, Epilogue, Fusion, Result};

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

impl Matmul {
    pub(super) fn new(input: Rows, rows: usize, matrix: &Matrix, output: Rows) -> Self {
        let (weights, rows, inputs, outputs) = (matrix.weights, word(rows), word(matrix.inputs), word(matrix.sums()));
        Self {
            input,
            weights,
            output,
            groups: null(),
            matrices: null(),
            order: null(),
            repeats: 1,
            rows,
            inputs,
            outputs,
        }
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
        Self { sums, output, bias, experts: null(), factors: null(), width, gated_at, activation, cap, alpha }
    }
}

impl Context {
    /// The tiling for a matmul of about this many `rows`.
    pub(super) fn tiling(&self, kind: Type, rows: usize) -> Tiling<'_> {
        // Few rows are bound by reading the weights, which takes many thread blocks.
        let (kernels, rows, outputs, depth, threads) = match rows <= 3 * THIN_ROWS as usize {
            true => (&self.kernels.matmul_thin, THIN_ROWS, THIN_OUTPUTS, THIN_DEPTH, THIN_THREADS),
            false => (&self.kernels.matmul_tall, TALL_ROWS, TALL_OUTPUTS, TALL_DEPTH, TALL_THREADS),
        };
        Tiling { kernel: kernels.of(kind), rows: rows as usize, outputs: outputs as usize, depth, threads }
    }

    /// The most rows in a group of our own kernel, if `matrix` multiplies about this many `rows`. Passing the result
    /// back as `rows` gives the same result.
    pub(super) fn group_rows(&self, matrix: &Matrix, rows: usize) -> usize {
        match matrix.bits {
            Some(bits) => self.quantized_tiling(matrix.weights.kind, bits, rows).rows,
            None => self.tiling(matrix.weights.kind, rows).rows,
        }
    }

    /// Launches our own kernel for a `matmul` with `matrix`, or with experts of the same shape.
    ///
    /// # Safety
    /// The operands are as large as `matmul` says, and its rows are in so many `groups` of at most
    /// [`Context::group_rows`] for `rows`.
    pub(super) unsafe fn multiply(&self, matrix: &Matrix, rows: usize, groups: usize, matmul: Matmul) -> Result<()> {
        let kind = matrix.weights.kind;
        // SAFETY: the caller's.
        unsafe {
            match matrix.bits {
                Some(bits) => self.multiply_quantized(self.quantized_tiling(kind, bits, rows), groups, matmul)?,
                None => _ = self.launch(self.tiling(kind, rows).launch(groups, matmul)),
            }
        }
        Ok(())
    }

    /// The rows of `input` in the type of `matrix`. They last until the next call.
    pub(super) fn input_for(&self, matrix: &Matrix, input: &Buffer) -> Result<Rows> {
        assert_eq!(input.width, matrix.inputs, "matmul: the input does not fit the matrix");
        let kind = matrix.weights.kind;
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
    pub(super) fn sums_for(&self, matrix: &Matrix, rows: usize) -> Result<Rows> {
        // These are a step's widest rows. Bfloat16 halves them, and unlike float16 it cannot overflow.
        let kind = if matrix.weights.kind == Type::Bf16 { Type::Bf16 } else { Type::F32 };
        self.sums.rows(&self.device, rows, matrix.sums(), kind)
    }

    pub(super) fn activate(&self, rows: usize, params: Activate) -> Launch {
        self.kernels.activate.on(Grid::across(rows, params.width.div_ceil(4) as usize), params)
    }

    pub(super) fn matmul(
        &self,
        input: &Buffer,
        matrix: &Matrix,
        epilogue: Epilogue<Vector>,
        output: &mut Buffer,
    ) -> Result<()> {
        let (rows, factors) = (input.rows, self.input_for(matrix, input)?);
        let results = output.reshape(rows, matrix.outputs);
        // Projections and logits stay float32, so they are finished in place.
        let in_place = matrix.fusion == Fusion::Stacked
            && matches!(epilogue.activation, Activation::Identity | Activation::SoftCap(_));
        let sums = if in_place { results } else { self.sums_for(matrix, rows)? };
        let matmul = Matmul::new(factors, rows, matrix, sums);
        let by_blas = !self.options.batch_invariant && rows > 0;
        // SAFETY: each operand starts its allocation, and was made for `rows` rows and this matrix.
        unsafe {
            match matrix.bits {
                None if by_blas => _ = self.queue().push(Operation::Matmul(matmul)),
                Some(bits) if by_blas && rows > MOST_UNEXPANDED_ROWS => self.multiply_expanded(bits, matmul)?,
                _ => self.multiply(matrix, rows, rows.div_ceil(self.group_rows(matrix, rows)), matmul)?,
            }
            if !in_place {
                output.leave_open(self.launch(self.activate(rows, Activate::new(sums, matrix, &epilogue, results))));
            } else if epilogue.bias.is_some() || epilogue.activation != Activation::Identity {
                self.launch(self.activate(rows, Activate::new(sums, matrix, &epilogue, results)));
            }
        }
        Ok(())
    }
}
