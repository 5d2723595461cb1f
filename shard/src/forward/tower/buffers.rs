//! The buffers that every slice of every image passes through.

use std::mem::take;

use penstock_kernels::{Backend, Norm, Residual, Result};
use penstock_model::spec::{self, MatrixSlot, VectorSlot};

pub(super) struct Buffers<B: Backend> {
    /// Whether `delta` has yet to be added to the residual stream. The next norm does that in the same kernel.
    pub(super) pending: bool,
    pub(super) normed: B::Buffer,
    pub(super) delta: B::Buffer,
    pub(super) wide: B::Buffer,
    /// A tower that clips its projections has two more as wide as `wide`.
    pub(super) spare: Option<[B::Buffer; 2]>,
}

impl<B: Backend> Buffers<B> {
    pub(super) fn new(backend: &B, spec: &spec::Tower<MatrixSlot, VectorSlot>, rows: usize) -> Result<Self> {
        let ([narrow, wide], buffer) = (spec.widths(), |width: usize| backend.buffer(rows, width));
        Ok(Self {
            pending: false,
            normed: buffer(narrow)?,
            delta: buffer(narrow)?,
            wide: buffer(wide)?,
            spare: if spec.layers[0].clipping.is_some() { Some([buffer(wide)?, buffer(wide)?]) } else { None },
        })
    }

    /// Adds a pending `delta` to the residual stream `hidden`, and puts the stream's norm in `normed`.
    pub(super) fn add_and_norm(
        &mut self,
        backend: &B,
        hidden: &mut B::Buffer,
        norm: Option<&Norm<B::Vector>>,
    ) -> Result<()> {
        let Self { pending, normed, delta, .. } = self;
        backend.add_norm(hidden, take(pending).then_some(delta), norm, Residual::Sum, normed)
    }
}
