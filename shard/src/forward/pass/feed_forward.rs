//! A layer's MLP or mixture of experts.

use penstock_kernels::{Backend, Epilogue, Experts, Result};
use penstock_model::spec::{Dense, FeedForward, LayerLayout, Moe};
use smallvec::SmallVec;

use super::{Layer, Pass, project};
use crate::forward::buffers::Buffers;

impl<B: Backend> Pass<'_, B> {
    /// With `only`, the stream goes on with those rows alone.
    pub(super) fn feed_forward(&mut self, layer: &Layer<B>, only: Option<&[u32]>) -> Result<()> {
        if matches!(layer.feed_forward.body, FeedForward::Absent) && only.is_none() {
            return Ok(());
        }
        match self.stack.layout {
            LayerLayout::ParallelResidual => self.begin_parallel_sublayer(layer.feed_forward.norm.as_ref())?,
            LayerLayout::PreNorm | LayerLayout::PostNorm => self.begin_sublayer(layer.feed_forward.norm.as_ref())?,
        }
        let (body, Buffers { hidden, normed, delta, wide, ids, .. }) = (&layer.feed_forward.body, &mut *self.buffers);
        if let Some(rows) = only {
            // They are copied back, because a pass that is replayed must find each buffer where it was.
            ids.clear();
            ids.extend(0..rows.len() as u32);
            for buffer in [hidden, &mut *normed] {
                self.backend.select_rows(buffer, rows, delta)?;
                self.backend.select_rows(delta, ids, buffer)?;
            }
        }
        let activation = self.stack.activation;
        match body {
            FeedForward::Absent => return Ok(()),
            FeedForward::Dense(Dense { up, down }) => {
                self.backend.matmul(normed, &up.weights, Epilogue { bias: up.bias.as_ref(), activation }, wide)?;
                project(self.backend, wide, down, delta)?;
            }
            FeedForward::Moe(Moe { router, routing, experts }) => {
                project(self.backend, normed, router, wide)?;
                let weights: SmallVec<[_; 128]> = experts.iter().map(|[up, down]| [&**up, &**down]).collect();
                self.backend.experts(
                    normed,
                    wide,
                    Experts { weights: &weights, activation, routing: *routing },
                    delta,
                )?;
            }
        }
        self.end_sublayer(&layer.feed_forward)
    }
}
