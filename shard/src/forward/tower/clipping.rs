//! Projections whose inputs and outputs are clamped, as in the towers of Gemma 4's small models.

use std::ops::Range;

use penstock_kernels::{Activation, Backend, Gate, Residual, Result};
use penstock_model::spec::{self, Bounds};

use super::buffers::Buffers;
use crate::forward::linear::project;
use crate::load::Matrix;

type Linear<B> = spec::Linear<Matrix<B>, <B as Backend>::Vector>;

impl<B: Backend> Buffers<B> {
    /// Projects `normed`, which has this `width`, to `projected`. Each of the `parts` of the output has its own `bounds`.
    pub(super) fn clipped_qkv(
        &mut self,
        backend: &B,
        linear: &Linear<B>,
        bounds: &[Bounds],
        parts: &[Range<usize>],
        width: usize,
        projected: &mut B::Buffer,
    ) -> Result<()> {
        let Self { normed, delta, spare, .. } = self;
        let [other, unread] = spare.as_mut().expect("a tower that clips has their buffers");
        // The three read one input, so they usually clamp it alike. Otherwise the matmul runs once for each way, and
        // keeps only the parts that clamp in that way.
        for (index, input) in bounds.iter().map(Bounds::input).enumerate() {
            if bounds[..index].iter().any(|earlier| earlier.input() == input) {
                continue;
            }
            let output = if index == 0 { &mut *projected } else { &mut *other };
            copy_clamped(backend, normed, width, input, delta)?;
            project(backend, delta, linear, output)?;
            for (own, columns) in bounds.iter().zip(parts) {
                backend.clamp(output, columns.clone(), if own.input() == input { own.output() } else { [0.0; 2] })?;
            }
            if index > 0 {
                backend.add_norm(projected, Some(other), None, Residual::Sum, unread)?;
            }
        }
        Ok(())
    }

    /// Leaves the input of the MLP's down projection in `wide`.
    pub(super) fn clipped_gating(
        &mut self,
        backend: &B,
        spec::Clipping { gate, inner, bounds: [.., of_gate, of_up, of_down] }: &spec::Clipping<Matrix<B>, B::Vector>,
        up: &Linear<B>,
        activation: Activation,
        width: usize,
    ) -> Result<()> {
        let Self { normed, delta, wide, spare, .. } = self;
        let [gates, _] = spare.as_mut().expect("a tower that clips has their buffers");
        for (linear, bounds, output) in [(gate, of_gate, &mut *gates), (up, of_up, &mut *wide)] {
            copy_clamped(backend, normed, width, bounds.input(), delta)?;
            project(backend, delta, linear, output)?;
            backend.clamp(output, 0..*inner, bounds.output())?;
        }
        backend.gate(wide, Gate { by: gates, columns: 0..*inner, span: 1, activation })?;
        backend.clamp(wide, 0..*inner, of_down.input())
    }
}

fn copy_clamped<B: Backend>(
    backend: &B,
    input: &mut B::Buffer,
    width: usize,
    bounds: [f32; 2],
    output: &mut B::Buffer,
) -> Result<()> {
    backend.add_norm(input, None, None, Residual::Sum, output)?;
    backend.clamp(output, 0..width, bounds)
}
