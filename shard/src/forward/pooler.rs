//! The head of a model that classifies or embeds. It pools each input's hidden states, and takes the result through the
//! model's dense layers and norms.

use penstock_kernels::{Backend, Residual, Result};
use penstock_model::Model;
use penstock_model::spec::{self, DecoderStart, PoolerStage, Stack};
use penstock_protocol::PoolingInput;

use super::linear::project_and_activate;
use super::rows::Rows;
use crate::adapters::Adapters;
use crate::load::Matrix;

type Pooler<B> = spec::Pooler<Matrix<B>, <B as Backend>::Vector>;

/// How many pooled vectors go through the pooler's stages at once.
const STAGE_ROWS: usize = 128;

pub(super) struct PoolingHead<B: Backend> {
    hidden_size: usize,
    /// How many token type embeddings the model has.
    token_types: usize,
    /// For an encoder-decoder: how the decoder's tokens follow from the encoder's, and a buffer for the encoder's
    /// output, which each layer of the decoder attends to.
    pub(super) encoder: Option<(DecoderStart, B::Buffer)>,
    /// A stage's input and its output.
    stage_buffers: [B::Buffer; 2],
}

impl<B: Backend> PoolingHead<B> {
    /// For steps of at most this many `tokens`.
    pub(super) fn new(backend: &B, model: &Model, tokens: usize) -> Result<Self> {
        let (spec, hidden_size) = (&model.spec.network, model.spec.hidden_size());
        let widest = spec.head.pooler().and_then(|pooler| pooler.widths(hidden_size).max()).unwrap_or(hidden_size);
        let start = spec.encoder.as_ref().and(model.spec.decoder_start);
        Ok(Self {
            hidden_size,
            token_types: spec.main.embedding.segments.as_ref().map_or(0, |table| table.outputs()),
            encoder: start.map(|start| backend.buffer(tokens, hidden_size).map(|it| (start, it))).transpose()?,
            stage_buffers: [backend.buffer(STAGE_ROWS, widest)?, backend.buffer(STAGE_ROWS, widest)?],
        })
    }

    /// The rows that take `inputs` through the model's main `stack`.
    pub(super) fn rows<M, V>(&self, stack: &Stack<M, V>, inputs: &[PoolingInput]) -> Rows {
        let texts = inputs.iter().map(|input| &input.tokens[..]);
        let mut rows = match &self.encoder {
            None => Rows::of_whole_texts(stack, texts),
            Some((start, _)) => {
                let shifted: Vec<_> = texts.map(|tokens| start.shift_right(tokens)).collect();
                Rows::of_whole_texts(stack, shifted.iter().map(Vec::as_slice))
            }
        };
        // A model with one token type was trained to read both texts of a pair with it.
        let last_type = self.token_types.saturating_sub(1) as u32;
        for PoolingInput { tokens, types, .. } in inputs {
            let end = rows.segments.len() + tokens.len();
            rows.segments.extend(types.iter().map(|&id| u32::from(id).min(last_type)));
            rows.segments.resize(end, 0);
        }
        rows.with_adapters(inputs.iter().map(|input| input.adapter))
    }

    /// Each input's one row, if the pooling reads only one, such as its first or its last. The last layer then skips
    /// the others.
    pub(super) fn only_rows(pooler: &Pooler<B>, inputs: &[PoolingInput]) -> Option<Vec<u32>> {
        let [pooling] = pooler.poolings[..] else { return None };
        let row = |(first, skipped, input): (usize, usize, &PoolingInput)| {
            Some((first + pooling.only_row(&input.tokens[skipped..])?) as u32)
        };
        pooled_spans(inputs).map(row).collect()
    }

    /// The pooled vectors of `inputs`, end to end, from the hidden states of all their rows.
    pub(super) fn pool(&self, pooler: &Pooler<B>, inputs: &[PoolingInput], hidden: &[f32]) -> Vec<f32> {
        let mut pooled = Vec::new();
        for (first, skipped, input) in pooled_spans(inputs) {
            let tokens = &input.tokens[skipped..];
            let rows = &hidden[first * self.hidden_size..][..tokens.len() * self.hidden_size];
            pooler.poolings.iter().for_each(|pooling| pooling.apply(rows, tokens, skipped, &mut pooled));
        }
        pooled
    }

    /// Takes the `pooled` vectors of `inputs` through the pooler's stages, and adds the results to `vectors`.
    pub(super) fn run_stages(
        &mut self,
        backend: &B,
        pooler: &Pooler<B>,
        (pooled, inputs): (&[f32], &[PoolingInput]),
        adapters: &Adapters<B>,
        vectors: &mut Vec<Vec<f32>>,
    ) -> Result<()> {
        let ([input, output], pooled_width) = (&mut self.stage_buffers, pooler.poolings.len() * self.hidden_size);
        for (chunk, inputs) in pooled.chunks(STAGE_ROWS * pooled_width).zip(inputs.chunks(STAGE_ROWS)) {
            adapters.assign(inputs.iter().map(|input| &input.adapter));
            let (mut values, rows) = (chunk.to_vec(), chunk.len() / pooled_width);
            for stage in pooler.unnormalized() {
                let width = values.len() / rows;
                match stage {
                    PoolerStage::Dense(dense, activation) => {
                        backend.write(&values, width, input)?;
                        project_and_activate(backend, input, dense, *activation, output)?;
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
            vectors.extend(values.chunks(values.len() / rows).map(<[f32]>::to_vec));
        }
        Ok(())
    }
}

/// Each input, after the row of its first pooled token and the number of its tokens before that one.
fn pooled_spans(inputs: &[PoolingInput]) -> impl Iterator<Item = (usize, usize, &PoolingInput)> {
    inputs.iter().scan(0, |next, input| {
        let start = std::mem::replace(next, *next + input.tokens.len());
        let skipped = input.unpooled.min(input.tokens.len() - 1);
        Some((start + skipped, skipped, input))
    })
}

fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value /= length);
}
