//! The two ends of a draft head's features: the served model's pass taps its hidden states, and the head's pass joins
//! them with the embeddings.

use std::mem::take;

use penstock_kernels::{Activation, Backend, Epilogue, Residual, Result};

use super::Pass;
use crate::forward::buffers::{Buffers, FeatureBuffers};

impl<B: Backend> Pass<'_, B> {
    /// Whether a tap lies past the last keys and values, so that rows must go on that are not otherwise wanted.
    pub(super) fn taps_every_row(&self) -> bool {
        self.buffers.taps.iter().any(|(layer, _)| *layer > self.stack.last_to_store())
    }

    /// Copies the input of the layer `index` to any tap that reads it.
    pub(super) fn tap_input(&mut self, index: usize) -> Result<()> {
        let Buffers { hidden, delta, taps, .. } = &mut *self.buffers;
        for (_, tap) in taps.iter_mut().filter(|(layer, _)| *layer == index) {
            let residual = self.pending_scale.take().map_or(Residual::Sum, Residual::Scaled);
            self.backend.add_norm(hidden, take(&mut self.pending).then_some(&*delta), None, residual, tap)?;
        }
        Ok(())
    }

    /// Copies the stack's output to any tap that reads it. Then keeps only the rows `wanted`, if more have come so far.
    pub(super) fn tap_output(&mut self, wanted: Option<&[u32]>) -> Result<()> {
        let fewer = wanted.filter(|rows| (1..self.rows.tokens.len()).contains(&rows.len()) && self.taps_every_row());
        let Buffers { normed, delta, taps, .. } = &mut *self.buffers;
        for (_, tap) in taps.iter_mut().filter(|(layer, _)| *layer == self.stack.layers.len()) {
            self.backend.add_norm(normed, None, None, Residual::Sum, tap)?;
        }
        let Some(rows) = fewer else { return Ok(()) };
        self.backend.select_rows(normed, rows, delta)?;
        self.backend.add_norm(delta, None, None, Residual::Sum, normed)
    }

    /// Starts a draft head's residual stream, from the embeddings in `hidden` and the features that it was fed.
    pub(super) fn join_features(&mut self) -> Result<()> {
        let (backend, Buffers { hidden, normed, delta, features: own, .. }) = (self.backend, &mut *self.buffers);
        let (Some(features), Some(FeatureBuffers { fed, embedded, .. })) = (&self.stack.embedding.features, own) else {
            return Ok(());
        };
        let plain = || Epilogue { bias: None, activation: Activation::Identity };
        backend.add_norm(hidden, None, Some(&features.embedding_norm), Residual::Sum, normed)?;
        let Some(projection) = &features.projection else {
            backend.matmul(normed, &features.embedding_projection, plain(), embedded)?;
            return backend.add_norm(fed, None, features.norm.as_ref(), Residual::Sum, hidden);
        };
        backend.matmul(normed, &features.embedding_projection, plain(), hidden)?;
        backend.add_norm(fed, None, features.norm.as_ref(), Residual::Sum, normed)?;
        self.pending = true;
        backend.matmul(normed, projection, plain(), delta)
    }

    /// Completes the QKV projection in `wide`, if the layer `index` also reads the embeddings.
    pub(super) fn add_embedded(&mut self, index: usize) -> Result<()> {
        let Buffers { wide, attended: unread, features: own, .. } = &mut *self.buffers;
        match (&self.stack.embedding.features, own) {
            (Some(features), Some(own)) if index == 0 && features.projection.is_none() => {
                self.backend.add_norm(wide, Some(&own.embedded), None, Residual::Sum, unread)
            }
            _ => Ok(()),
        }
    }
}
