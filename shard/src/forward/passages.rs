//! The step of a model that classifies or embeds: passages in, packed without padding, and a vector for each out.

use penstock_kernels::{Backend, Epilogue, Residual, Result};
use penstock_model::Model;
use penstock_model::spec::{DecoderStart, Network, PoolerStage};
use penstock_protocol::{PoolingInput, Setup, StepFailure, Vectors};

use super::Rows;
use super::pass::{Buffers, Pass};
use super::whole::Scratch;
use crate::load::{Matrix, load};

/// Pooled vectors that go through the pooler's stages at once.
const READOUT_ROWS: usize = 128;

pub(crate) struct Encoder<B: Backend> {
    backend: B,
    network: Network<Matrix<B>, B::Vector>,
    width: usize,
    /// The rows of the table of segments.
    segments: usize,
    scratch: Scratch<B>,
    source: Option<Source<B>>,
    buffers: Buffers<B>,
    /// A stage's input and its output.
    staged: [B::Buffer; 2],
    /// Only the first shard's vectors are read.
    reports: bool,
}

/// The encoder's side of an encoder-decoder.
struct Source<B: Backend> {
    scratch: Scratch<B>,
    /// The encoder's output, which each layer of the decoder reads.
    encoded: B::Buffer,
    decoder_start: DecoderStart,
}

impl<B: Backend> Encoder<B> {
    /// Loads the weights and runs one step, so that the first request finds everything in place.
    pub(crate) fn new(backend: B, model: &Model, setup: &Setup) -> Result<Self> {
        let (spec, width) = (&model.spec.network, model.spec.hidden_size());
        let widest = spec.head.pooler().and_then(|pooler| pooler.widths(width).max()).unwrap_or(width);
        let source = spec.encoder.as_ref().zip(model.spec.decoder_start).map(|(stack, decoder_start)| -> Result<_> {
            let scratch = Scratch::new(&backend, model, stack.heads, setup.source_tokens)?;
            Ok(Source { scratch, encoded: backend.buffer(setup.source_tokens, width)?, decoder_start })
        });
        let mut encoder = Self {
            source: source.transpose()?,
            network: load(&backend, model)?,
            width,
            segments: spec.main.embedding.segments.as_ref().map_or(0, |table| table.outputs()),
            scratch: Scratch::new(&backend, model, spec.main.heads, setup.source_tokens)?,
            buffers: Buffers::new(&backend, spec, setup.source_tokens)?,
            staged: [backend.buffer(READOUT_ROWS, widest)?, backend.buffer(READOUT_ROWS, widest)?],
            reports: setup.peers.as_ref().is_none_or(|peers| peers.rank == 0),
            backend,
        };
        encoder.rehearse(1, 1)?;
        Ok(encoder)
    }

    /// Runs a made-up step of this many `tokens`, so that the back end takes all the memory that one needs.
    pub(crate) fn rehearse(&mut self, tokens: usize, longest: usize) -> Result<()> {
        let passage =
            |start: usize| PoolingInput { tokens: vec![0; longest.min(tokens - start)], ..PoolingInput::default() };
        self.step(&(0..tokens).step_by(longest).map(passage).collect::<Vec<_>>()).map(drop)
    }

    /// The passages have no more tokens in all than the setup said.
    pub(crate) fn step(&mut self, mut passages: &[PoolingInput]) -> Result<Vectors> {
        let mut vectors = Vec::new();
        while !passages.is_empty() {
            let together;
            (together, passages) = passages.split_at(self.scratch.fitting(passages.iter().map(|it| it.tokens.len())));
            let pooled = self.pool(together)?;
            for pooled in pooled.chunks(READOUT_ROWS * (pooled.len() / together.len()).max(1)) {
                vectors.extend(self.read_out(pooled)?);
            }
        }
        let checked = |vector: Vec<f32>| {
            vector.iter().all(|it| it.is_finite()).then_some(vector).ok_or(StepFailure::PooledNotFinite)
        };
        Ok(vectors.into_iter().map(checked).collect())
    }

    /// The passages' pooled vectors, end to end, if this shard reports them.
    fn pool(&mut self, passages: &[PoolingInput]) -> Result<Vec<f32>> {
        let Self { backend, network, scratch, source, buffers, width, .. } = self;
        let poolings = &network.head.pooler().expect("it does not generate").poolings;
        let texts = || passages.iter().map(|passage| &passage.tokens[..]);
        let mut rows = match source {
            None => Rows::of_whole(&network.main, texts()),
            Some(source) => {
                let shifted: Vec<_> = texts().map(|tokens| source.decoder_start.shift_right(tokens)).collect();
                Rows::of_whole(&network.main, shifted.iter().map(Vec::as_slice))
            }
        };
        // Each passage's first pooled row, the tokens that are pooled, and how many come before them.
        let mut spans = Vec::new();
        for PoolingInput { tokens, types, unpooled } in passages {
            let (start, skipped) = (rows.segments.len(), (tokens.len() - 1).min(*unpooled));
            // A model with one segment was trained to read both texts of a pair in it.
            rows.segments
                .extend(types.iter().map(|&segment| usize::from(segment).min(self.segments.max(1) - 1) as u32));
            rows.segments.resize(start + tokens.len(), 0);
            spans.push((start + skipped, &tokens[skipped..], skipped));
        }
        let wanted: Option<Vec<u32>> = match poolings[..] {
            [only] => spans.iter().map(|&(first, tokens, _)| Some((first + only.only_row(tokens)?) as u32)).collect(),
            _ => None,
        };
        backend.step(|| {
            if let (Some(stack), Some(Source { scratch, encoded, .. })) = (&network.encoder, &mut *source) {
                let rows = Rows::of_whole(stack, texts());
                Pass::new(backend, stack, &rows, &mut scratch.cache, buffers).run_whole(None)?;
                backend.select_rows(&buffers.normed, &(0..rows.tokens.len() as u32).collect::<Vec<_>>(), encoded)?;
            }
            let pass = Pass::new(backend, &network.main, &rows, &mut scratch.cache, buffers);
            pass.with_source(source.as_ref().map(|source| &source.encoded)).run_whole(wanted.as_deref())
        })?;
        if !self.reports {
            return backend.wait().map(|()| Vec::new());
        }

        let (values, mut pooled) = (backend.read(&buffers.normed)?, Vec::new());
        if wanted.is_some() {
            return Ok(values);
        }
        for (first, tokens, skipped) in spans {
            let rows = &values[first * *width..][..tokens.len() * *width];
            poolings.iter().for_each(|pooling| pooling.apply(rows, tokens, skipped, &mut pooled));
        }
        Ok(pooled)
    }

    fn read_out(&mut self, pooled: &[f32]) -> Result<Vec<Vec<f32>>> {
        let (backend, [input, output]) = (&self.backend, &mut self.staged);
        let pooler = self.network.head.pooler().expect("it does not generate");
        let (mut values, rows) = (pooled.to_vec(), pooled.len() / (pooler.poolings.len() * self.width));
        for stage in pooler.unnormalized() {
            let width = values.len() / rows;
            match stage {
                PoolerStage::Dense(dense, activation) => {
                    let epilogue = Epilogue { bias: dense.bias.as_ref(), activation: *activation };
                    backend.write(&values, width, input)?;
                    backend.matmul(input, &dense.weights, epilogue, output)?;
                }
                PoolerStage::Norm(norm) => {
                    backend.write(&values, width, input)?;
                    backend.add_norm(input, None, Some(norm), Residual::Sum, output)?;
                }
                PoolerStage::Normalize => {
                    values.chunks_mut(width).for_each(normalize);
                    continue;
                }
            }
            values = backend.read(output)?;
        }
        Ok(values.chunks(values.len() / rows).map(<[f32]>::to_vec).collect())
    }
}

fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value /= length);
}
