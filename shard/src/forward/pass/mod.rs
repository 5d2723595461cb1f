//! One forward pass of some rows through a stack of layers.

mod attention;
mod embedding;
mod feed_forward;
mod heads;
mod recurrent;

use std::mem::take;

use penstock_kernels::{Activation, Backend, Epilogue, Norm, Residual, Result};
use penstock_model::spec::{self, LayerLayout, Mixer, Sublayer};

use super::buffers::Buffers;
use super::kv_cache::KvCache;
use super::rows::Rows;
use crate::load::Matrix;

type Stack<B> = spec::Stack<Matrix<B>, <B as Backend>::Vector>;
type Layer<B> = spec::Layer<Matrix<B>, <B as Backend>::Vector>;
type Linear<B> = spec::Linear<Matrix<B>, <B as Backend>::Vector>;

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
    cache: &'a mut KvCache<B>,
    buffers: &'a mut Buffers<B>,
    /// The encoder's output, if its keys and values are not cached.
    source: Option<&'a B::Buffer>,
    /// Whether `delta` has yet to be added to the residual stream. The next norm does that in the same kernel.
    pending: bool,
    /// Where the next recurrent layer's state starts in a slot.
    state_offset: usize,
}

impl<'a, B: Backend> Pass<'a, B> {
    pub(super) fn new(
        backend: &'a B,
        stack: &'a Stack<B>,
        rows: &'a Rows,
        cache: &'a mut KvCache<B>,
        buffers: &'a mut Buffers<B>,
    ) -> Self {
        Self { backend, stack, rows, cache, buffers, source: None, pending: false, state_offset: 0 }
    }

    /// Gives a decoder that pools the encoder's output, with a row for each of its own. In each layer the source's keys
    /// and values overwrite the decoder's in the scratch cache, since self-attention is done with those by then.
    pub(super) fn with_source(self, source: Option<&'a B::Buffer>) -> Self {
        Self { source, ..self }
    }

    /// Stores every row's keys and values in the KV cache, and leaves the output of the rows `wanted` (by default, all) in `normed`.
    pub(super) fn run(mut self, wanted: Option<&[u32]>) -> Result<()> {
        self.embed()?;
        let layers = &self.stack.layers;
        let last_to_store = layers.iter().rposition(|layer| layer.attention().is_none_or(|it| it.kv_from.is_none()));
        for (index, layer) in layers.iter().enumerate() {
            // A row that is not wanted is needed only up to the last keys and values.
            let fewer = wanted.filter(|wanted| index + 1 == layers.len() && wanted.len() < self.rows.tokens.len());
            if let Mixer::Absent = layer.mixer.body {
                if fewer.is_some_and(<[u32]>::is_empty) {
                    return Ok(());
                }
                self.feed_forward(layer, fewer)?;
                continue;
            }
            self.begin_sublayer(layer.mixer.norm.as_ref())?;
            match &layer.mixer.body {
                Mixer::Absent => {}
                Mixer::Recurrent(recurrent) => {
                    self.advance_states(recurrent)?;
                    if fewer.is_some_and(<[u32]>::is_empty) {
                        return Ok(());
                    }
                    self.recurrent_output(recurrent)?;
                }
                Mixer::Attention(attention) => {
                    self.project_and_cache(attention, index)?;
                    if Some(index) == last_to_store && wanted.is_some_and(<[u32]>::is_empty) {
                        return Ok(());
                    }
                    self.self_attention(attention, index)?;
                }
            }
            self.end_sublayer(&layer.mixer)?;
            self.cross_attention(layer, index)?;
            self.feed_forward(layer, fewer)?;
        }
        self.add_and_norm(self.stack.final_norm.as_ref(), Residual::Sum)
    }

    /// Adds a pending `delta` to the residual stream, and puts the stream's norm in `normed`.
    fn add_and_norm(&mut self, norm: Option<&Norm<B::Vector>>, residual: Residual) -> Result<()> {
        let Buffers { hidden, normed, delta, .. } = &mut *self.buffers;
        self.backend.add_norm(hidden, take(&mut self.pending).then_some(delta), norm, residual, normed)
    }

    /// Leaves a sublayer's input in `normed`.
    fn begin_sublayer(&mut self, norm: Option<&Norm<B::Vector>>) -> Result<()> {
        match self.stack.layout {
            LayerLayout::PreNorm | LayerLayout::ParallelResidual => self.add_and_norm(norm, Residual::Sum),
            LayerLayout::PostNorm => Ok(()),
        }
    }

    /// As [`Pass::begin_sublayer`], for a sublayer that reads the stream as it was before the last one's output.
    fn begin_parallel_sublayer(&mut self, norm: Option<&Norm<B::Vector>>) -> Result<()> {
        let Buffers { hidden, normed, delta, attended: unread, .. } = &mut *self.buffers;
        self.backend.add_norm(hidden, None, norm, Residual::Sum, normed)?;
        self.backend.add_norm(hidden, take(&mut self.pending).then_some(delta), None, Residual::Sum, unread)
    }

    /// Sums a sublayer's output in `delta` over the shards, and applies the norms that follow it.
    fn end_sublayer<Body>(&mut self, sublayer: &Sublayer<Body, B::Vector>) -> Result<()> {
        self.backend.all_reduce(&mut self.buffers.delta)?;
        self.end_summed_sublayer(sublayer)
    }

    fn end_summed_sublayer<Body>(&mut self, sublayer: &Sublayer<Body, B::Vector>) -> Result<()> {
        if let Some(norm) = &sublayer.output_norm {
            let Buffers { delta, attended: unread, .. } = &mut *self.buffers;
            self.backend.add_norm(delta, None, Some(norm), Residual::Normed, unread)?;
        }
        self.pending = true;
        match self.stack.layout {
            LayerLayout::PreNorm | LayerLayout::ParallelResidual => Ok(()),
            LayerLayout::PostNorm => self.add_and_norm(sublayer.norm.as_ref(), Residual::Normed),
        }
    }
}
