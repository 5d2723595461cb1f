//! Per-layer embeddings: each layer's own input for a token, and the sublayer that takes it in.

use penstock_kernels::{Activation, Backend, Epilogue, Gate, Groups, Residual, Result};
use penstock_model::spec::Dense;

use super::{Pass, project, project_and_activate};
use crate::forward::buffers::Buffers;

impl<B: Backend> Pass<'_, B> {
    /// At the first layer of a piece, computes the inputs of all its layers.
    pub(super) fn embed_per_layer(&mut self, index: usize) -> Result<()> {
        let (backend, Buffers { hidden, wide, attended: unread, per_layer, .. }) = (self.backend, &mut *self.buffers);
        let Some((spec, [embedded, inputs])) = self.stack.embedding.per_layer.as_ref().zip(per_layer.as_mut()) else {
            return Ok(());
        };
        let Some((piece, width)) = spec.piece_from(index) else { return Ok(()) };
        if index == 0 {
            backend.add_norm(hidden, None, None, Residual::Sum, embedded)?;
        }
        backend.embed_tokens(&piece.table, &self.rows.tokens, spec.held.clone(), spec.scale, inputs)?;
        backend.all_reduce(inputs)?;
        backend.matmul(embedded, &piece.projection, Epilogue { bias: None, activation: Activation::Identity }, wide)?;
        backend.norm_groups(wide, Groups::new(0..width, spec.width), &spec.norm)?;
        backend.add_norm(inputs, Some(wide), None, Residual::Sum, unread)
    }

    /// With `only`, the stream has just gone on with those rows alone.
    pub(super) fn take_per_layer_input(&mut self, index: usize, only: Option<&[u32]>) -> Result<()> {
        let (backend, Some(spec)) = (self.backend, &self.stack.embedding.per_layer) else { return Ok(()) };
        let (sublayer, activation) = (&spec.sublayers[index], self.stack.activation);
        self.begin_sublayer(sublayer.norm.as_ref())?;
        let Buffers { normed, delta, wide, per_layer, ids, .. } = &mut *self.buffers;
        let both = per_layer.as_mut().expect("a stack with per-layer inputs has their buffers");
        if let Some(rows) = only {
            ids.clear();
            ids.extend(0..rows.len() as u32);
            for buffer in &mut *both {
                backend.select_rows(buffer, rows, wide)?;
                backend.select_rows(wide, ids, buffer)?;
            }
        }
        let ([_, by], Dense { up, down, .. }) = (&*both, &sublayer.body);
        project_and_activate(backend, normed, up, activation, wide)?;
        backend.gate(wide, Gate { by, columns: spec.columns(index), span: 1, activation: Activation::Identity })?;
        project(backend, wide, down, delta)?;
        self.end_summed_sublayer(sublayer)
    }
}
