//! Cases for a matmul with a matrix for each head.

use std::sync::Arc;

use super::generator::{DTYPES, Generator};
use super::values::{Operands, Output, buffer};
use super::{Case, Plan};
use crate::{Backend, Bits, Dtype, Fusion, Result};

#[derive(Debug)]
pub(super) struct MatmulHeads {
    rows: usize,
    heads: usize,
    inputs: usize,
    outputs: usize,
    /// The values of each head that are passed on unchanged.
    rest: usize,
    dtype: Dtype,
    bits: Option<Bits>,
    seed: u64,
    plan: Plan,
}

impl MatmulHeads {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        Self {
            rows: generator.size(&[1..2, 17..20, 49..52], &[1..2, 2..20, 49..200]),
            heads: generator.within(1..5),
            inputs: generator.size(&[3..40, 64..65], &[3..140, 512..513]),
            outputs: generator.size(&[3..40, 32..33], &[3..140, 512..513]),
            rest: generator.size(&[0..1, 1..20], &[0..1, 1..70]),
            dtype: generator.one_of(&DTYPES),
            bits: generator.bits,
            seed: generator.seed(),
            plan: generator.plan,
        }
    }

    /// Multiplies `chunk` rows at a time, in a section that a GPU replays.
    fn in_chunks<B: Backend>(&self, backend: &B, chunk: usize) -> Result<Output> {
        let Self { rows, heads, inputs, outputs, rest, dtype, .. } = *self;
        let (random, width) = (&mut Operands::new(backend, self.seed).quantized(self.bits), heads * (inputs + rest));
        let matrix = |_| random.matrix(&[outputs], inputs, 1.7, Fusion::Stacked, dtype).map(Arc::new);
        let weights = (0..heads).map(matrix).collect::<Result<Vec<_>>>()?;
        let all = random.values(rows * width, 1.0);
        let (mut input, mut output) = (buffer(backend, &all, width)?, backend.buffer(rows, heads * (outputs + rest))?);
        let multiply = |some: &[f32]| {
            let work = || {
                backend
                    .write(some, width, &mut input)
                    .and_then(|()| backend.matmul_heads(&input, &weights, &mut output))
            };
            backend.repeatable(some.len() / width, work)?;
            backend.read(&output)
        };
        Ok(all.chunks(chunk * width).map(multiply).collect::<Result<Vec<_>>>()?.concat().into())
    }
}

impl Case for MatmulHeads {
    fn tolerance(&self) -> f32 {
        self.plan.tolerance(self.dtype, self.plan.on_cpu(self.dtype, 2e-5, 1e-3), [1e-4, 2e-2, 3e-3])
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_chunks(backend, self.rows)
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_chunks(backend, self.rows.div_ceil(4)))
    }
}
