//! A layer's MLP or mixture of experts.

use penstock_kernels::{Activation, Backend, Experts, Gate, Residual, Result, SharedExpert};
use penstock_model::spec::{self, FeedForward, LayerLayout};

use super::{Layer, Pass, project, project_and_activate};
use crate::forward::buffers::{Buffers, MoeBuffers, Streams};
use crate::load::Matrix;

type Moe<B> = spec::Moe<Matrix<B>, <B as Backend>::Vector>;

impl<B: Backend> Pass<'_, B> {
    /// With `only`, the stream goes on with those rows alone.
    pub(super) fn feed_forward(&mut self, layer: &Layer<B>, only: Option<&[u32]>) -> Result<()> {
        if matches!(layer.feed_forward.body, FeedForward::Absent) && only.is_none() {
            return Ok(());
        }
        match self.stack.layout {
            LayerLayout::ParallelResidual => self.begin_parallel_sublayer(layer.feed_forward.norm.as_ref())?,
            _ => self.begin_sublayer(layer.feed_forward.norm.as_ref())?,
        }
        let (body, Buffers { hidden, normed, delta, wide, attended: spare, ids, streams, adapters, .. }) =
            (&layer.feed_forward.body, &mut *self.buffers);
        if let Some(rows) = only {
            adapters.assign(rows.iter().map(|&row| &self.rows.adapters[row as usize]));
            // They are copied back, because a pass that is replayed must find each buffer where it was.
            ids.clear();
            ids.extend(0..rows.len() as u32);
            for buffer in [hidden, &mut *normed] {
                self.backend.select_rows(buffer, rows, delta)?;
                self.backend.select_rows(delta, ids, buffer)?;
            }
            if let Some(Streams { all, gates, wide: spare, .. }) = streams {
                for buffer in [all, gates] {
                    self.backend.select_rows(buffer, rows, spare)?;
                    self.backend.select_rows(spare, ids, buffer)?;
                }
            }
        }
        match body {
            FeedForward::Absent => Ok(()),
            FeedForward::Dense(dense) => {
                project_and_activate(self.backend, normed, &dense.up, self.stack.activation, wide)?;
                if let Some((factors, width)) = &dense.factors {
                    // Each row looks up the same factors.
                    ids.clear();
                    ids.resize(only.map_or(self.rows.tokens.len(), <[u32]>::len), 0);
                    self.backend.embed(factors, ids, 1.0, spare)?;
                    self.backend.gate(
                        wide,
                        Gate { by: spare, columns: 0..*width, span: 1, activation: Activation::Identity },
                    )?;
                }
                project(self.backend, wide, &dense.down, delta)?;
                self.end_sublayer(&layer.feed_forward)
            }
            FeedForward::Moe(moe) => {
                self.moe(moe)?;
                self.end_summed_sublayer(&layer.feed_forward)
            }
        }
    }

    /// Leaves the output in `delta`, summed over the shards.
    fn moe(&mut self, moe: &Moe<B>) -> Result<()> {
        let (backend, activation) = (self.backend, self.stack.activation);
        let Buffers { hidden, normed, delta, wide, moe: own, .. } = &mut *self.buffers;
        let MoeBuffers { logits, branch: [input, output] } =
            own.as_mut().expect("a model with experts has their buffers");
        let experts = |shared| {
            let biases = moe.biases.each_ref().map(Option::as_ref);
            Experts { weights: &moe.experts, biases, activation, routing: &moe.routing, shared }
        };

        // The router goes first, because a GPU rounds a norm's output to the type of its first reader.
        if let Some(norms) = &moe.norms {
            backend.add_norm(hidden, None, Some(&norms.router), Residual::Sum, input)?;
        }
        project(backend, if moe.norms.is_some() { input } else { normed }, &moe.router, logits)?;
        if let Some(shared) = &moe.shared {
            project_and_activate(backend, normed, &shared.up, activation, wide)?;
            project(backend, wide, &shared.down, delta)?;
        }

        if let Some(norms) = &moe.norms {
            backend.add_norm(hidden, None, Some(&norms.input), Residual::Sum, input)?;
            backend.experts(input, logits, experts(SharedExpert::None), output)?;
            for (branch, norm) in [(&mut *delta, &norms.shared_output), (&mut *output, &norms.output)] {
                backend.all_reduce(branch)?;
                backend.add_norm(branch, None, Some(norm), Residual::Normed, input)?;
            }
            return backend.add_norm(delta, Some(output), None, Residual::Sum, input);
        }
        if let Some([into, out_of]) = &moe.latent {
            project(backend, normed, into, input)?;
            backend.experts(input, logits, experts(SharedExpert::None), output)?;
            project(backend, output, out_of, if moe.shared.is_some() { input } else { delta })?;
            if moe.shared.is_some() {
                backend.add_norm(delta, Some(input), None, Residual::Sum, output)?;
            }
        } else {
            let shared = match moe.shared {
                None => SharedExpert::None,
                Some(_) if moe.gates_shared => SharedExpert::Gated,
                Some(_) => SharedExpert::Added,
            };
            backend.experts(normed, logits, experts(shared), delta)?;
        }
        backend.all_reduce(delta)
    }
}
