//! Products, by cuBLASLt or by our own kernel, and what follows them.

use std::ptr::null;

use super::kernels::{Grid, Kernel, Launch};
use super::operands::{stride_for, word};
use super::params::{
    Activate, Curve, Multiply, Rows, STAGES, TALL_DEPTH, TALL_OUTPUTS, TALL_ROWS, TALL_THREADS, THIN_DEPTH,
    THIN_OUTPUTS, THIN_ROWS, THIN_THREADS, TILE_PADDING, Type,
};
use super::quantized::MOST_UNEXPANDED_ROWS;
use super::queue::Operation;
use super::{Buffer, Matrix, Shared, Vector};
use crate::{Activation, Epilogue, Fusion, Result};

/// How our own kernel cuts up a product. The sums are the same either way.
pub(super) struct Tiling<'a> {
    pub(super) kernel: &'a Kernel<Multiply>,
    rows: usize,
    outputs: usize,
    depth: u32,
    threads: u32,
}

impl Tiling<'_> {
    pub(super) fn block(&self) -> Grid {
        Grid::new([1; 3], self.threads).sharing(STAGES * (word(self.rows + self.outputs) * self.depth + TILE_PADDING))
    }

    fn launch(&self, groups: usize, product: Multiply) -> Launch {
        self.kernel.on(self.block().times([groups, (product.outputs as usize).div_ceil(self.outputs), 1]), product)
    }
}

impl Multiply {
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

impl Shared {
    /// For a matrix that multiplies about so many `rows`.
    pub(super) fn tiling(&self, kind: Type, rows: usize) -> Tiling<'_> {
        // Few rows are bound by reading the weights, which takes many thread blocks.
        let (kernels, rows, outputs, depth, threads) = match rows <= 3 * THIN_ROWS as usize {
            true => (&self.kernels.multiply_thin, THIN_ROWS, THIN_OUTPUTS, THIN_DEPTH, THIN_THREADS),
            false => (&self.kernels.multiply_tall, TALL_ROWS, TALL_OUTPUTS, TALL_DEPTH, TALL_THREADS),
        };
        Tiling { kernel: kernels.of(kind), rows: rows as usize, outputs: outputs as usize, depth, threads }
    }

    /// The most rows in a group of our own kernel, if `matrix` multiplies about so many `rows`. Asked
    /// again with its answer, it gives the same.
    pub(super) fn group_rows(&self, matrix: &Matrix, rows: usize) -> usize {
        match matrix.bits {
            Some(bits) => self.quantized_tiling(matrix.weights.kind, bits, rows).rows,
            None => self.tiling(matrix.weights.kind, rows).rows,
        }
    }

    /// A `product` with `matrix` or its like, by our own kernel.
    ///
    /// # Safety
    /// The operands are as large as `product` says, and its rows are in so many `groups` of at most
    /// [`Shared::group_rows`] for `rows`.
    pub(super) unsafe fn multiply(&self, matrix: &Matrix, rows: usize, groups: usize, product: Multiply) -> Result<()> {
        let kind = matrix.weights.kind;
        // SAFETY: the caller's.
        unsafe {
            match matrix.bits {
                Some(bits) => self.multiply_quantized(self.quantized_tiling(kind, bits, rows), groups, product)?,
                None => _ = self.launch(self.tiling(kind, rows).launch(groups, product)),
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

    /// A place for a product that is to be activated.
    pub(super) fn sums_for(&self, matrix: &Matrix, rows: usize) -> Result<Rows> {
        // These are a step's widest rows. Bfloat16 halves them, and unlike float16 it cannot overflow.
        let kind = if matrix.weights.kind == Type::Bf16 { Type::Bf16 } else { Type::F32 };
        self.sums.rows(&self.device, rows, matrix.sums(), kind)
    }

    pub(super) fn activate(
        &self,
        sums: Rows,
        rows: usize,
        matrix: &Matrix,
        epilogue: Epilogue<Vector>,
        output: Rows,
    ) -> Launch {
        let (curve, cap) = match epilogue.activation {
            Activation::Identity => (Curve::Identity, 0.0),
            Activation::Relu => (Curve::Relu, 0.0),
            Activation::Silu => (Curve::Silu, 0.0),
            Activation::Gelu => (Curve::Gelu, 0.0),
            Activation::GeluTanh => (Curve::GeluTanh, 0.0),
            Activation::SoftCap(cap) => (Curve::SoftCap, cap),
        };
        let (parts, gated_at) = if matrix.fusion == Fusion::Gated { (2, stride_for(matrix.outputs)) } else { (1, 0) };
        let bias = epilogue.bias.map_or(null(), |bias| bias.values(parts * matrix.outputs));
        let params = Activate { sums, output, bias, width: word(matrix.outputs), gated_at: word(gated_at), curve, cap };
        self.kernels.activate.on(Grid::across(rows, matrix.outputs.div_ceil(4)), params)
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
        let product = Multiply::new(factors, rows, matrix, sums);
        let by_blas = !self.options.batch_invariant && rows > 0;
        // SAFETY: each operand starts its allocation, and was made for `rows` rows and this matrix.
        unsafe {
            match matrix.bits {
                None if by_blas => _ = self.queue().push(Operation::Product(product)),
                Some(bits) if by_blas && rows > MOST_UNEXPANDED_ROWS => self.multiply_expanded(bits, product)?,
                _ => self.multiply(matrix, rows, rows.div_ceil(self.group_rows(matrix, rows)), product)?,
            }
            if !in_place {
                output.leave_open(self.launch(self.activate(sums, rows, matrix, epilogue, results)));
            } else if epilogue.bias.is_some() || epilogue.activation != Activation::Identity {
                self.launch(self.activate(sums, rows, matrix, epilogue, results));
            }
        }
        Ok(())
    }
}
