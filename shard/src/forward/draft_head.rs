//! How the forward pass of a draft head gets its features: from the served model's pass, or from its own last one.

use penstock_kernels::{Activation, Backend, Epilogue, Groups, Residual, Result};
use penstock_model::Model;
use penstock_protocol::WorkerSize;

use super::Forward;
use super::buffers::{Buffers, FeatureBuffers};
use crate::load::load;

impl<B: Backend> Forward<B> {
    /// Loads a draft `head` for this pass of the `served` model, which from then on keeps the hidden states that it
    /// reads.
    pub(crate) fn attach_head(
        &mut self,
        backend: &B,
        [served, head]: [&Model; 2],
        size: WorkerSize,
        rank: Option<usize>,
    ) -> Result<Self> {
        let width = served.spec.network.main.embedding.stream_width().max(served.spec.hidden_size());
        for &layer in head.features().into_iter().flat_map(|features| &features.taps) {
            self.buffers.taps.push((layer, backend.buffer(size.step_tokens, width)?));
        }
        self.buffers.tap_width = width;
        Ok(Self::of_loaded(backend, head, load(backend, head, Some(&self.network))?, size, rank)?.for_drafts())
    }

    /// Keeps the features of all rows of the last pass of `served`, in place of those that were kept before.
    pub(crate) fn keep_features(&mut self, backend: &B, served: &mut Self) -> Result<()> {
        let features = self.network.main.embedding.features.as_ref().expect("it is a draft head");
        let Buffers { hidden: mean_square, normed: unread, delta, features: own, .. } = &mut self.buffers;
        let FeatureBuffers { kept, .. } = own.as_mut().expect("a draft head has their buffers");
        let (taps, width) = (&mut served.buffers.taps, served.buffers.tap_width);
        if features.norms_jointly {
            let parts = [(0..width, ((taps.len() * width) as f32).recip())];
            backend.sum_squares(&taps[0].1, &parts, mean_square)?;
            for (_, tap) in &taps[1..] {
                backend.sum_squares(tap, &parts, delta)?;
                backend.add_norm(mean_square, Some(delta), None, Residual::Sum, unread)?;
            }
        }
        for ((_, tap), norm) in taps.iter_mut().zip(&features.tap_norms) {
            let mean_square = features.norms_jointly.then_some((&*mean_square, 0));
            backend.norm_groups(tap, Groups { columns: 0..width, size: width, mean_square }, norm)?;
        }
        let Some((first, others)) = features.reductions.split_first() else {
            return backend.add_norm(&mut taps[0].1, None, None, Residual::Sum, kept);
        };
        let plain = || Epilogue { bias: None, activation: Activation::Identity };
        backend.matmul(&taps[0].1, first, plain(), kept)?;
        for ((_, tap), reduction) in taps[1..].iter().zip(others) {
            backend.matmul(tap, reduction, plain(), delta)?;
            backend.add_norm(kept, Some(delta), None, Residual::Sum, unread)?;
        }
        Ok(())
    }

    /// Gives the rows of the next pass these `rows` of the kept features.
    pub(crate) fn feed_kept(&mut self, backend: &B, rows: &[u32]) -> Result<()> {
        let FeatureBuffers { kept, fed, .. } = self.buffers.features.as_mut().expect("it is a draft head");
        backend.select_rows(kept, rows, fed)
    }

    /// Gives the rows of the next pass its own output for these of the `rows` that the last one wanted.
    pub(crate) fn feed_back(&mut self, backend: &B, rows: &[u32]) -> Result<()> {
        let is_normed = self.network.main.embedding.features.as_ref().is_some_and(|it| it.feeds_back_normed);
        let Buffers { hidden, normed, features, .. } = &mut self.buffers;
        let FeatureBuffers { fed, .. } = features.as_mut().expect("it is a draft head");
        backend.select_rows(if is_normed { normed } else { hidden }, rows, fed)
    }
}
