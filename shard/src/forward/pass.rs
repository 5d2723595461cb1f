//! One forward pass of some rows through a stack of transformer layers.

use std::mem::take;

use penstock_kernels::{Activation, Backend, Epilogue, Experts, Input, Norm, Residual, Result, Rope};
use penstock_model::spec::{
    self, CacheSlot, Dense, FeedForward, LayerLayout, MatrixSlot, Moe, Network, Sublayer, VectorSlot,
};
use smallvec::SmallVec;

use super::rows::Rows;
use crate::load::Matrix;

type Stack<B> = spec::Stack<Matrix<B>, <B as Backend>::Vector>;
type Layer<B> = spec::Layer<Matrix<B>, <B as Backend>::Vector>;
type Linear<B> = spec::Linear<Matrix<B>, <B as Backend>::Vector>;

pub(super) struct Buffers<B: Backend> {
    /// The residual stream.
    hidden: B::Buffer,
    /// A sublayer's input, and at the end the stack's output.
    pub(super) normed: B::Buffer,
    /// A sublayer's output.
    pub(super) delta: B::Buffer,
    /// The QKV projection, the MLP's intermediate activations, or the MoE router's logits.
    pub(super) wide: B::Buffer,
    /// Attention's output, and a place for outputs that nobody reads.
    attended: B::Buffer,
    /// The RoPE angles, for each of the stack's rotary embeddings.
    angles: Vec<B::Buffer>,
    /// These two are on the host, and are kept so that a pass allocates nothing.
    ids: Vec<u32>,
    values: Vec<f32>,
}

impl<B: Backend> Buffers<B> {
    pub(super) fn new(backend: &B, spec: &Network<MatrixSlot, VectorSlot>, rows: usize) -> Result<Self> {
        let layers = || spec.stacks().flat_map(|stack| &stack.layers);
        let inner = layers().map(|layer| match &layer.feed_forward.body {
            FeedForward::Dense(dense) => dense.down.weights.inputs(),
            FeedForward::Moe(moe) => moe.experts.len(),
        });
        let projected = layers().map(|layer| layer.attention.body.input.weights.outputs());
        let width = spec.main.embedding.tokens.inputs();
        let widest = projected.chain(inner).fold(width, usize::max);
        let (stream, wide) = (|| backend.buffer(rows, width), || backend.buffer(rows, widest));
        let angles = spec.main.rotaries.iter().map(|rotary| backend.buffer(rows, rotary.rotary_dim()));
        let angles = angles.collect::<Result<_>>()?;
        Ok(Self {
            hidden: stream()?,
            normed: stream()?,
            delta: stream()?,
            wide: wide()?,
            attended: wide()?,
            angles,
            ids: Vec::new(),
            values: Vec::new(),
        })
    }
}

pub(super) fn project<B: Backend>(
    backend: &B,
    input: &B::Buffer,
    by: &Linear<B>,
    output: &mut B::Buffer,
) -> Result<()> {
    backend.matmul(input, &by.weights, Epilogue { bias: by.bias.as_ref(), activation: Activation::Identity }, output)
}

pub(super) struct Pass<'a, B: Backend> {
    backend: &'a B,
    stack: &'a Stack<B>,
    rows: &'a Rows,
    cache: &'a mut B::KvCache,
    buffers: &'a mut Buffers<B>,
    /// The encoder's output, if its keys and values are not cached.
    source: Option<&'a B::Buffer>,
    /// Whether `delta` has yet to be added to the residual stream. The next norm does that in the same kernel.
    pending: bool,
}

impl<'a, B: Backend> Pass<'a, B> {
    pub(super) fn new(
        backend: &'a B,
        stack: &'a Stack<B>,
        rows: &'a Rows,
        cache: &'a mut B::KvCache,
        buffers: &'a mut Buffers<B>,
    ) -> Self {
        Self { backend, stack, rows, cache, buffers, source: None, pending: false }
    }

    /// Gives a decoder that pools the encoder's output, with a row for each of its own. In each layer the source's keys
    /// and values overwrite the decoder's in the scratch cache, since self-attention is done with those by then.
    pub(super) fn with_source(self, source: Option<&'a B::Buffer>) -> Self {
        Self { source, ..self }
    }

    /// Stores every row's keys and values in the KV cache, and leaves the output of the rows `wanted` (by default, all) in `normed`.
    pub(super) fn run(mut self, slots: &[CacheSlot], wanted: Option<&[u32]>) -> Result<()> {
        self.embed()?;
        for (index, (layer, &slot)) in self.stack.layers.iter().zip(slots).enumerate() {
            // A row that is not wanted is needed only up to the last layer's keys and values.
            let fewer = wanted.filter(|wanted| index + 1 == slots.len() && wanted.len() < self.rows.tokens.len());
            self.project_and_cache(layer, slot)?;
            if fewer.is_some_and(<[u32]>::is_empty) {
                return Ok(());
            }
            self.self_attention(layer, slot)?;
            self.cross_attention(layer, index)?;
            self.feed_forward(layer, fewer)?;
        }
        self.add_and_norm(self.stack.final_norm.as_ref(), Residual::Sum)
    }

    /// As [`Pass::run`] for texts that are computed whole: all layers use the one slot of a scratch cache.
    pub(super) fn run_whole(self, wanted: Option<&[u32]>) -> Result<()> {
        let slots = vec![CacheSlot { group: 0, layer: 0 }; self.stack.layers.len()];
        self.run(&slots, wanted)
    }

    fn embed(&mut self) -> Result<()> {
        let (backend, embedding, rows) = (self.backend, &self.stack.embedding, self.rows);
        let hidden = &mut self.buffers.hidden;
        backend.embed_tokens(&embedding.tokens, &rows.tokens, embedding.held.clone(), embedding.scale, hidden)?;
        backend.all_reduce(hidden)?;
        if let Some(table) = &embedding.segments {
            backend.embed(table, &rows.segments, 1.0, &mut self.buffers.delta)?;
            self.pending = true;
            self.add_and_norm(None, Residual::Sum)?;
        }
        if let Some(positions) = &embedding.positions {
            let row = |(&token, position)| {
                positions.pad.filter(|&pad| token == Input::Token(pad)).unwrap_or(position + positions.offset)
            };
            let Buffers { ids, delta, .. } = &mut *self.buffers;
            ids.clear();
            ids.extend(rows.tokens.iter().zip(&rows.positions).map(row));
            backend.embed(&positions.table, ids, 1.0, delta)?;
            self.pending = true;
        }
        if embedding.norm.is_some() || self.stack.layout == LayerLayout::PostNorm {
            self.add_and_norm(embedding.norm.as_ref(), Residual::Normed)?;
        }
        let Buffers { angles, values, .. } = &mut *self.buffers;
        for (rotary, buffer) in self.stack.rotaries.iter().zip(angles) {
            values.clear();
            for (&position, &length) in rows.positions.iter().zip(&rows.lengths) {
                rotary.append_angles(position, length, values);
            }
            backend.write(values, rotary.rotary_dim(), buffer)?;
        }
        Ok(())
    }

    /// Adds a pending `delta` to the residual stream, and puts the stream's norm in `normed`.
    fn add_and_norm(&mut self, norm: Option<&Norm<B::Vector>>, residual: Residual) -> Result<()> {
        let Buffers { hidden, normed, delta, .. } = &mut *self.buffers;
        self.backend.add_norm(hidden, take(&mut self.pending).then_some(delta), norm, residual, normed)
    }

    /// Leaves a sublayer's input in `normed`.
    fn begin_sublayer(&mut self, norm: &Norm<B::Vector>) -> Result<()> {
        match self.stack.layout {
            LayerLayout::PreNorm | LayerLayout::ParallelResidual => self.add_and_norm(Some(norm), Residual::Sum),
            LayerLayout::PostNorm => Ok(()),
        }
    }

    /// As [`Pass::begin_sublayer`], for a sublayer that reads the stream as it was before the last one's output.
    fn begin_parallel_sublayer(&mut self, norm: &Norm<B::Vector>) -> Result<()> {
        let Buffers { hidden, normed, delta, attended: unread, .. } = &mut *self.buffers;
        self.backend.add_norm(hidden, None, Some(norm), Residual::Sum, normed)?;
        self.backend.add_norm(hidden, take(&mut self.pending).then_some(delta), None, Residual::Sum, unread)
    }

    /// Sums a sublayer's output in `delta` over the shards, and applies the norms that follow it.
    fn end_sublayer<Body>(&mut self, sublayer: &Sublayer<Body, B::Vector>) -> Result<()> {
        self.backend.all_reduce(&mut self.buffers.delta)?;
        if let Some(norm) = &sublayer.output_norm {
            let Buffers { delta, attended: unread, .. } = &mut *self.buffers;
            self.backend.add_norm(delta, None, Some(norm), Residual::Normed, unread)?;
        }
        self.pending = true;
        match self.stack.layout {
            LayerLayout::PreNorm | LayerLayout::ParallelResidual => Ok(()),
            LayerLayout::PostNorm => self.add_and_norm(Some(&sublayer.norm), Residual::Normed),
        }
    }

    /// The first half of self-attention, which leaves the queries in `wide`.
    fn project_and_cache(&mut self, layer: &Layer<B>, slot: CacheSlot) -> Result<()> {
        self.begin_sublayer(&layer.attention.norm)?;
        let (attention, Buffers { normed, wide, angles, .. }) = (&layer.attention.body, &mut *self.buffers);
        project(self.backend, normed, &attention.input, wide)?;
        if let Some([query_norm, key_norm]) = &attention.head_norms {
            let heads = self.stack.heads;
            self.backend.norm_heads(wide, 0..heads.num_heads, query_norm)?;
            self.backend.norm_heads(wide, heads.num_heads..heads.num_heads + heads.num_kv_heads, key_norm)?;
        }
        let rope =
            attention.rotary.map(|index| Rope { angles: &angles[index], style: self.stack.rotaries[index].style });
        self.backend.rope_store(wide, rope, &self.rows.own[slot.group], self.cache, slot.layer)
    }

    fn self_attention(&mut self, layer: &Layer<B>, slot: CacheSlot) -> Result<()> {
        let (attention, Buffers { delta, wide, attended, .. }) = (&layer.attention.body, &mut *self.buffers);
        self.backend.attention(
            wide,
            &attention.scores,
            &self.rows.own[slot.group],
            self.cache,
            slot.layer,
            attended,
        )?;
        project(self.backend, attended, &attention.output, delta)?;
        self.end_sublayer(&layer.attention)
    }

    fn cross_attention(&mut self, layer: &Layer<B>, index: usize) -> Result<()> {
        let Some(cross) = &layer.cross_attention else { return Ok(()) };
        self.begin_sublayer(&cross.norm)?;
        let Buffers { normed, delta, wide, attended, .. } = &mut *self.buffers;
        let (batch, slot) = match self.source {
            None => (&self.rows.cross, index),
            Some(source) => {
                project(self.backend, source, &cross.body.source, wide)?;
                self.backend.rope_store(wide, None, &self.rows.own[0], self.cache, 0)?;
                (&self.rows.own[0], 0)
            }
        };
        project(self.backend, normed, &cross.body.queries, wide)?;
        self.backend.attention(wide, &cross.body.scores, batch, self.cache, slot, attended)?;
        project(self.backend, attended, &cross.body.output, delta)?;
        self.end_sublayer(cross)
    }

    /// With `only`, the stream goes on with those rows alone.
    fn feed_forward(&mut self, layer: &Layer<B>, only: Option<&[u32]>) -> Result<()> {
        match self.stack.layout {
            LayerLayout::ParallelResidual => self.begin_parallel_sublayer(&layer.feed_forward.norm)?,
            LayerLayout::PreNorm | LayerLayout::PostNorm => self.begin_sublayer(&layer.feed_forward.norm)?,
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
