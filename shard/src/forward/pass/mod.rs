//! One forward pass of some rows through a stack of layers.

mod attention;
mod embedding;
mod features;
mod feed_forward;
mod heads;
mod hyper;
mod images;
mod latent;
mod per_layer;
mod recurrent;
mod side_keys;
mod sparse;

use std::mem::take;

use penstock_kernels::{Backend, Norm, Residual, Result, Rope};
use penstock_model::spec::{self, LayerLayout, Mixer, Sublayer};

use super::buffers::Buffers;
use super::kv_cache::KvCache;
use super::linear::{project, project_and_activate};
use super::rows::Rows;
use crate::load::Matrix;

type Stack<B> = spec::Stack<Matrix<B>, <B as Backend>::Vector>;
type Layer<B> = spec::Layer<Matrix<B>, <B as Backend>::Vector>;

/// The rows' angles under one of the stack's rotary embeddings.
fn rope<'a, B: Backend>(
    stack: &Stack<B>,
    angles: &'a [B::Buffer],
    rotary: Option<usize>,
) -> Option<Rope<'a, B::Buffer>> {
    rotary.map(|index| Rope { angles: &angles[index], style: stack.rotaries[index].style })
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
    /// What the stream is then to be multiplied by.
    pending_scale: Option<f32>,
    /// The wanted rows by themselves, which go on alone through the layers that store no keys and values.
    tail: Option<&'a Rows>,
    /// Where the next recurrent layer's state starts in a slot.
    state_offset: usize,
    /// How many hyper-connections have run.
    connections: usize,
}

impl<'a, B: Backend> Pass<'a, B> {
    pub(super) fn new(
        backend: &'a B,
        stack: &'a Stack<B>,
        rows: &'a Rows,
        cache: &'a mut KvCache<B>,
        buffers: &'a mut Buffers<B>,
    ) -> Self {
        Self {
            backend,
            stack,
            rows,
            cache,
            buffers,
            source: None,
            pending: false,
            pending_scale: None,
            tail: None,
            state_offset: 0,
            connections: 0,
        }
    }

    /// Gives a decoder that pools the encoder's output, with a row for each of its own. In each layer the source's keys
    /// and values overwrite the decoder's in the scratch cache, since self-attention is done with those by then.
    pub(super) fn with_source(self, source: Option<&'a B::Buffer>) -> Self {
        Self { source, ..self }
    }

    pub(super) fn with_tail(self, tail: Option<&'a Rows>) -> Self {
        Self { tail, ..self }
    }

    /// Stores every row's keys and values in the KV cache, and leaves the output of the rows `wanted` (by default, all) in `normed`.
    /// The adapters stay assigned to the rows that went through the last layer.
    pub(super) fn run(mut self, wanted: Option<&[u32]>) -> Result<()> {
        let (asked_for, wanted) = (wanted, wanted.filter(|_| !self.taps_every_row()));
        self.buffers.adapters.assign(&self.rows.adapters);
        self.embed()?;
        self.join_features()?;
        self.write_group_angles()?;
        let layers = &self.stack.layers;
        let last_to_store = self.stack.last_to_store();
        let last_for_all = if self.tail.is_some() { last_to_store } else { layers.len() - 1 };
        for (index, layer) in layers.iter().enumerate() {
            // A row that is not wanted is needed only up to the last keys and values.
            let fewer = wanted.filter(|wanted| index == last_for_all && wanted.len() < self.rows.tokens.len());
            self.tap_input(index)?;
            self.embed_per_layer(index)?;
            let is_done = fewer.is_some_and(<[u32]>::is_empty);
            match &layer.mixer.body {
                Mixer::Absent if is_done => return Ok(()),
                Mixer::Absent => {}
                Mixer::Recurrent(recurrent) => {
                    self.begin_sublayer(layer.mixer.norm.as_ref())?;
                    self.advance_states(recurrent)?;
                    if is_done {
                        return Ok(());
                    }
                    self.recurrent_output(recurrent)?;
                    self.end_sublayer(&layer.mixer)?;
                }
                Mixer::Attention(attention) => {
                    self.begin_sublayer(layer.mixer.norm.as_ref())?;
                    self.project_and_cache(attention, index)?;
                    if index == last_to_store && wanted.is_some_and(<[u32]>::is_empty) {
                        return Ok(());
                    }
                    self.self_attention(attention, index)?;
                    self.end_sublayer(&layer.mixer)?;
                }
            }
            self.cross_attention(layer, index)?;
            self.feed_forward(layer, fewer)?;
            self.take_per_layer_input(index, fewer)?;
            self.add_image_rows(index + 1, fewer)?;
            if let Some(tail) = fewer.and(self.tail) {
                self.rows = tail;
                self.write_angles()?;
            }
        }
        match &self.stack.hyper {
            Some(hyper) => self.connect(hyper)?,
            None => self.add_and_norm(self.stack.final_norm.as_ref(), Residual::Sum)?,
        }
        self.project_out()?;
        self.tap_output(asked_for)
    }

    /// Adds a pending `delta` to the residual stream, and puts the stream's norm in `normed`.
    fn add_and_norm(&mut self, norm: Option<&Norm<B::Vector>>, residual: Residual) -> Result<()> {
        let Buffers { hidden, normed, delta, .. } = &mut *self.buffers;
        let residual = self.pending_scale.take().map_or(residual, Residual::Scaled);
        self.backend.add_norm(hidden, take(&mut self.pending).then_some(delta), norm, residual, normed)
    }

    /// Leaves a sublayer's input in `normed`.
    fn begin_sublayer(&mut self, norm: Option<&Norm<B::Vector>>) -> Result<()> {
        if let Some(hyper) = &self.stack.hyper {
            return self.connect(hyper);
        }
        match self.stack.layout {
            LayerLayout::PreNorm | LayerLayout::ParallelResidual => self.add_and_norm(norm, Residual::Sum),
            LayerLayout::NormedResidual => self.add_and_norm(norm, Residual::Normed),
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
        (self.pending, self.pending_scale) = (true, sublayer.stream_scale.as_ref().map(|scale| scale.value));
        match self.stack.layout {
            LayerLayout::PreNorm | LayerLayout::NormedResidual | LayerLayout::ParallelResidual => Ok(()),
            LayerLayout::PostNorm => self.add_and_norm(sublayer.norm.as_ref(), Residual::Normed),
        }
    }
}
