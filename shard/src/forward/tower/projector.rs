//! The projector, which takes the tower's residual stream to rows as wide as the decoder's.

use std::mem::swap;

use penstock_kernels::{Activation, Backend, Gate, Residual, Result};
use penstock_model::spec::Stage;

use super::buffers::Buffers;
use crate::forward::linear::project_and_activate;
use crate::load::Matrix;

impl<B: Backend> Buffers<B> {
    /// Projects `normed`, which has so many `patches` of this `width`. Returns a row for each `square` patches.
    pub(super) fn run_projector(
        &mut self,
        backend: &B,
        stages: &[Stage<Matrix<B>, B::Vector>],
        patches: usize,
        square: usize,
        width: usize,
    ) -> Result<Vec<f32>> {
        let (Self { normed, delta, wide: unread, .. }, rows) = (self, patches / square);
        let (mut input, mut output) = (normed, delta);
        for stage in stages {
            match stage {
                Stage::Norm(norm) => backend.add_norm(input, None, Some(norm), Residual::Sum, output)?,
                Stage::Linear(linear, activation) => project_and_activate(backend, input, linear, *activation, output)?,
                // A square's patches follow each other, so only the width of a row changes. That happens once for a
                // slice, and needs no kernel of its own.
                Stage::Concatenate => backend.write(&backend.read(input)?, square * width, output)?,
                Stage::Interleave => {
                    let values = backend.read(input)?;
                    let interleaved = values.chunks(square * width).flat_map(|patches| {
                        (0..square * width).map(move |index| patches[index % square * width + index / square])
                    });
                    backend.write(&Vec::from_iter(interleaved), square * width, output)?;
                }
                &Stage::Pool(factor) => {
                    let runs = Vec::from_iter((0..rows).map(|row| row * square..(row + 1) * square));
                    backend.sum_rows(input, &runs, unread)?;
                    backend.add_norm(unread, None, None, Residual::Scaled(factor), output)?;
                }
                Stage::Standardize([bias, scale]) => {
                    let (ids, activation) = (vec![0; rows], Activation::Identity);
                    backend.embed(bias, &ids, -1.0, unread)?;
                    backend.add_norm(input, Some(unread), None, Residual::Sum, output)?;
                    backend.embed(scale, &ids, 1.0, unread)?;
                    backend.gate(output, Gate { by: unread, columns: 0..width, span: 1, activation })?;
                }
            }
            swap(&mut input, &mut output);
        }
        backend.read(input)
    }
}
