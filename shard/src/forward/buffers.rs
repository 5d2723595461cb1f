//! The activations of a forward pass. They are allocated once, for the largest step.

use penstock_kernels::{Backend, Input, Result};
use penstock_model::spec::{FeedForward, Heads, MatrixSlot, Mixer, Network, Rotary, Stack, VectorSlot};

use super::alignment_heads::AlignmentHeads;
use super::images::Images;
use super::recurrence::Recurrence;
use crate::adapters::Adapters;

pub(super) struct Buffers<B: Backend> {
    /// The residual stream.
    pub(super) hidden: B::Buffer,
    /// A sublayer's input, and at the end the stack's output.
    pub(super) normed: B::Buffer,
    /// A sublayer's output.
    pub(super) delta: B::Buffer,
    /// The QKV projection, or an MLP's intermediate activations.
    pub(super) wide: B::Buffer,
    /// Attention's output, and a place for outputs that nobody reads.
    pub(super) attended: B::Buffer,
    /// Only a model with experts has these.
    pub(super) moe: Option<MoeBuffers<B>>,
    /// The RoPE angles, for each of a stack's rotary embeddings.
    pub(super) angles: Vec<B::Buffer>,
    /// The tokens' embeddings, and the per-layer inputs of the current piece.
    pub(super) per_layer: Option<[B::Buffer; 2]>,
    pub(super) recurrence: Option<Recurrence<B>>,
    pub(super) streams: Option<Streams<B>>,
    pub(super) indexing: Option<Indexing<B>>,
    /// The hidden states that a draft head reads, each with the layer whose input it is, and how wide they are.
    pub(super) taps: Vec<(usize, B::Buffer)>,
    pub(super) tap_width: usize,
    /// Only a draft head has these.
    pub(super) features: Option<FeatureBuffers<B>>,
    pub(super) alignment_heads: AlignmentHeads,
    pub(super) adapters: Adapters<B>,
    /// Only a decoder whose vision tower is loaded has these.
    pub(super) images: Option<Box<Images<B>>>,
    /// These are on the host, and are kept so that a pass allocates nothing.
    pub(super) ids: Vec<u32>,
    pub(super) values: Vec<f32>,
    pub(super) tokens: Vec<Input>,
}

impl<B: Backend> Buffers<B> {
    pub(super) fn new(backend: &B, spec: &Network<MatrixSlot, VectorSlot>, rows: usize) -> Result<Self> {
        let layers = || spec.stacks().flat_map(|stack| &stack.layers);
        let inner = layers().map(|layer| match &layer.feed_forward.body {
            FeedForward::Dense(dense) => dense.down.weights.inputs(),
            FeedForward::Moe(moe) => moe.shared.as_ref().map_or(0, |shared| shared.down.weights.inputs()),
            FeedForward::Absent => 0,
        });
        let projected = layers().map(|layer| match &layer.mixer.body {
            Mixer::Attention(attention) => {
                let (Heads { num_heads, head_dim, .. }, matrices) = (attention.heads(), attention.matrices());
                matrices.map(|it| it.outputs().max(it.inputs())).fold(num_heads * head_dim, usize::max)
            }
            Mixer::Recurrent(recurrent) => recurrent.input.weights.outputs(),
            Mixer::Absent => 0,
        });
        let embedding = &spec.main.embedding;
        let piece_width = embedding.per_layer.as_ref().map(|it| it.layers_per_piece * it.width);
        let width = embedding.tokens.inputs().max(embedding.stream_width()).max(piece_width.unwrap_or(0));
        let width = spec.encoder.as_ref().map_or(width, |encoder| width.max(encoder.embedding.stream_width()));
        let cross =
            layers().flat_map(|layer| &layer.cross_attention).flat_map(|it| [&it.body.queries, &it.body.source]);
        let widest = projected.chain(inner).chain(cross.map(|it| it.weights.outputs())).fold(width, usize::max);
        let stems = spec.stacks().flat_map(|stack| &stack.embedding.stem).flat_map(|it| [&it.first, &it.second]);
        let widest = stems.map(|convolution| convolution.weights.inputs()).fold(widest, usize::max);
        let (stream, wide) = (|| backend.buffer(rows, width), || backend.buffer(rows, widest));
        let rotary_dim = |index| spec.stacks().filter_map(|it| it.rotaries.get(index)).map(Rotary::rotary_dim).max();
        let angles = (0..).map_while(rotary_dim).map(|width| backend.buffer(rows, width));
        let angles = angles.collect::<Result<_>>()?;
        Ok(Self {
            hidden: stream()?,
            normed: stream()?,
            delta: stream()?,
            wide: wide()?,
            attended: wide()?,
            moe: MoeBuffers::new(backend, spec, rows)?,
            angles,
            per_layer: if piece_width.is_some() { Some([stream()?, stream()?]) } else { None },
            recurrence: Recurrence::new(backend, &spec.main, rows)?,
            streams: Streams::new(backend, &spec.main, rows)?,
            indexing: Indexing::new(backend, &spec.main, rows)?,
            taps: Vec::new(),
            tap_width: 0,
            features: match embedding.features {
                Some(_) => Some(FeatureBuffers { kept: stream()?, fed: stream()?, embedded: wide()? }),
                None => None,
            },
            alignment_heads: AlignmentHeads::default(),
            adapters: Adapters::default(),
            images: None,
            ids: Vec::new(),
            values: Vec::new(),
            tokens: Vec::new(),
        })
    }
}

pub(super) struct FeatureBuffers<B: Backend> {
    /// The features of each row of the served model's last pass.
    pub(super) kept: B::Buffer,
    /// Those of the rows of the head's own pass.
    pub(super) fed: B::Buffer,
    /// The embeddings' part of the first QKV projection.
    pub(super) embedded: B::Buffer,
}

pub(super) struct MoeBuffers<B: Backend> {
    pub(super) logits: B::Buffer,
    /// The routed experts' input and output, where they have norms or projections of their own.
    pub(super) branch: [B::Buffer; 2],
}

impl<B: Backend> MoeBuffers<B> {
    fn new(backend: &B, spec: &Network<MatrixSlot, VectorSlot>, rows: usize) -> Result<Option<Self>> {
        let moes = || {
            let bodies = spec.stacks().flat_map(|stack| &stack.layers).map(|layer| &layer.feed_forward.body);
            bodies.filter_map(|body| if let FeedForward::Moe(moe) = body { Some(moe) } else { None })
        };
        let Some(logits) = moes().map(|moe| moe.router.weights.outputs()).max() else { return Ok(None) };
        let branching = moes().filter(|moe| moe.latent.is_some() || moe.norms.is_some());
        let width =
            branching.map(|moe| moe.router.weights.inputs().max(moe.experts[0][0].inputs())).fold(1, usize::max);
        let branch = [backend.buffer(rows, width)?, backend.buffer(rows, width)?];
        Ok(Some(Self { logits: backend.buffer(rows, logits)?, branch }))
    }
}

/// The activations of hyper-connections.
pub(super) struct Streams<B: Backend> {
    /// The residual streams, side by side. The next two are as wide.
    pub(super) all: B::Buffer,
    pub(super) normed: B::Buffer,
    pub(super) wide: B::Buffer,
    /// The low rank of the mix's weights, or n-gram embeddings.
    pub(super) narrow: B::Buffer,
    /// Each stream's share of `delta`.
    pub(super) gates: B::Buffer,
}

impl<B: Backend> Streams<B> {
    fn new(backend: &B, stack: &Stack<MatrixSlot, VectorSlot>, rows: usize) -> Result<Option<Self>> {
        let Some(hyper) = &stack.hyper else { return Ok(None) };
        let wide = || backend.buffer(rows, hyper.count * stack.embedding.tokens.inputs());
        let readers = stack.connections().map(|it| &it.up).chain(stack.ngrams().map(|it| &it.key));
        let narrow = backend.buffer(rows, readers.map(|linear| linear.weights.inputs()).fold(1, usize::max))?;
        Ok(Some(Self {
            all: wide()?,
            normed: wide()?,
            wide: wide()?,
            narrow,
            gates: backend.buffer(rows, hyper.count)?,
        }))
    }
}

/// The activations of sparse attention's indexers, which all have one shape.
pub(super) struct Indexing<B: Backend> {
    /// The keys, and then the queries.
    pub(super) projected: B::Buffer,
    pub(super) pooled: B::Buffer,
    pub(super) group_angles: B::Buffer,
    pub(super) selected: B::Buffer,
}

impl<B: Backend> Indexing<B> {
    fn new(backend: &B, stack: &Stack<MatrixSlot, VectorSlot>, rows: usize) -> Result<Option<Self>> {
        let Some((indexer, index)) = stack.indexers().next().zip(stack.heads().index) else { return Ok(None) };
        Ok(Some(Self {
            projected: backend.buffer(rows, indexer.num_heads * index.dim)?,
            pooled: backend.buffer(rows, index.dim)?,
            group_angles: backend.buffer(rows, stack.rotaries[0].rotary_dim())?,
            selected: backend.buffer(rows, index.top_k)?,
        }))
    }
}
