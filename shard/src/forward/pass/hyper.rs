//! The hyper-connections between sublayers, and the n-gram embeddings that are added to their streams.

use penstock_kernels::{Activation, Backend, Groups, NO_ROW, Norm, Residual, Result, Spread, States};
use penstock_model::spec;

use super::{Pass, project, project_and_activate};
use crate::forward::buffers::{Buffers, Streams};
use crate::load::Matrix;

type HyperConnections<B> = spec::HyperConnections<Matrix<B>, <B as Backend>::Vector>;
type NgramEmbedding<B> = spec::NgramEmbedding<Matrix<B>, <B as Backend>::Vector>;

impl<B: Backend> Pass<'_, B> {
    /// Adds the last sublayer's output to the streams, and leaves their mix for the next one in `normed`.
    pub(super) fn connect(&mut self, hyper: &HyperConnections<B>) -> Result<()> {
        let (backend, connection) = (self.backend, &hyper.connections[self.connections]);
        let Buffers { hidden, delta, streams, .. } = &mut *self.buffers;
        let Streams { all, normed, gates, .. } = streams.as_mut().expect("the stack has streams");
        let spread = match self.connections {
            0 => Spread { values: &*hidden, gates: None, scale: 1.0, replaces: true },
            _ => Spread { values: &*delta, gates: Some(&*gates), scale: 2.0, replaces: false },
        };
        self.connections += 1;
        let norm = connection.ngrams.as_ref().map_or(&connection.norm, |ngrams| &ngrams.query_norm);
        backend.add_norm_streams(all, spread, norm, normed)?;
        if let Some(ngrams) = &connection.ngrams {
            self.look_up(ngrams)?;
            self.add_ngrams(ngrams, hyper.count, &connection.norm)?;
        }

        let Buffers { normed: mixed, streams, .. } = &mut *self.buffers;
        let Streams { normed, wide, narrow, gates, .. } = streams.as_mut().expect("the stack has streams");
        project_and_activate(backend, normed, &connection.down, Activation::Silu, narrow)?;
        project_and_activate(backend, narrow, &connection.up, Activation::Sigmoid, wide)?;
        if let Some(inject) = &connection.inject {
            project_and_activate(backend, normed, inject, Activation::Sigmoid, gates)?;
        }
        backend.mix_streams(normed, wide, hyper.count, mixed)
    }

    /// Leaves each row's embeddings in `narrow`.
    fn look_up(&mut self, ngrams: &NgramEmbedding<B>) -> Result<()> {
        let (count, Buffers { ids, streams, .. }) = (self.rows.tokens.len(), &mut *self.buffers);
        ids.resize(ngrams.tables.len() * count, NO_ROW);
        for (row, (token, earlier)) in self.rows.with_earlier_tokens().enumerate() {
            for (head, (id, held)) in ngrams.hash.rows(token, earlier).zip(&ngrams.held).enumerate() {
                ids[head * count + row] = if held.contains(&id) { id - held.start } else { NO_ROW };
            }
        }
        let narrow = &mut streams.as_mut().expect("the stack has streams").narrow;
        self.backend.embed_concat(&ngrams.tables, ids, narrow)?;
        self.backend.all_reduce(narrow)
    }

    /// It finds the queries in the streams' `normed`, and leaves the output of the next `norm` there.
    fn add_ngrams(&mut self, ngrams: &NgramEmbedding<B>, count: usize, norm: &Norm<B::Vector>) -> Result<()> {
        let (backend, batch, offset) = (self.backend, &self.rows.states, self.state_offset);
        self.state_offset += ngrams.convolution.state_len();
        let Buffers { delta: value, streams, recurrence, .. } = &mut *self.buffers;
        let Streams { all, normed, wide, narrow, gates } = streams.as_mut().expect("the stack has streams");
        let (cache, width) =
            (&mut recurrence.as_mut().expect("the stack has state").cache, ngrams.convolution.channels);
        project(backend, narrow, &ngrams.value, value)?;
        project(backend, narrow, &ngrams.key, wide)?;
        backend.norm_groups(wide, Groups::new(0..width, width / count), &ngrams.key_norm)?;
        backend.stream_gates(normed, wide, count, gates)?;
        let gated = |replaces| Spread { values: &*value, gates: Some(&*gates), scale: 1.0, replaces };
        backend.add_norm_streams(wide, gated(true), &ngrams.convolution_norm, normed)?;
        backend.convolve(normed, &ngrams.convolution, States { batch, cache, offset }, wide)?;
        backend.add_norm(all, Some(wide), None, Residual::Sum, normed)?;
        backend.add_norm_streams(all, gated(false), norm, normed)
    }
}
