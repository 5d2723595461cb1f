//! The one walk over a spec. The resolver checks every slot with it, and the loader fills them.

use std::convert::Infallible;

use penstock_ops::{Alibi, Attention, Convolution, GatedNorm, Norm, RelativeBias, Scan, ScanRule};

use super::{
    Bounds, BranchNorms, Clipping, Connection, CrossAttention, Dense, Embedding, Features, FeedForward, Head,
    HyperConnections, Indexer, Latent, Layer, Linear, MatrixSlot, Mixer, Moe, Network, NgramEmbedding, OutputGate,
    Part, PerLayerInputs, PerLayerPiece, Pooler, PoolerStage, Positions, QueryRank, Recurrent, Scalar, Scanner,
    SelfAttention, SideKeys, SideOrigin, Stack, Stage, Stem, Sublayer, Tower, TowerLayer, VectorSlot,
};

pub trait Fill: Sized {
    type Matrix;
    type Vector;
    type Error;

    fn matrix(&mut self, slot: &MatrixSlot) -> Result<Self::Matrix, Self::Error>;
    fn vector(&mut self, slot: &VectorSlot) -> Result<Self::Vector, Self::Error>;
    fn scalar(&mut self, slot: &VectorSlot) -> Result<f32, Self::Error>;
}

/// Implements `fill` for a node of the tree, given how to rebuild it.
macro_rules! fill {
    ($node:ident, |$this:ident, $with:ident| $body:expr) => {
        impl $node<MatrixSlot, VectorSlot> {
            pub fn fill<F: Fill>(&$this, $with: &mut F) -> Result<$node<F::Matrix, F::Vector>, F::Error> {
                Ok($body)
            }
        }
    };
}

fill!(Network, |self, with| Network {
    encoder: optional(&self.encoder, |encoder| encoder.fill(with))?,
    main: self.main.fill(with)?,
    head: self.head.fill(with)?,
    logit_cap: self.logit_cap,
    logit_widths: self.logit_widths.clone(),
});

fill!(Head, |self, with| match self {
    Head::Tokens(linear) => Head::Tokens(linear.fill(with)?),
    Head::Labels(pooler) => Head::Labels(pooler.fill(with)?),
    Head::Embedding(pooler) => Head::Embedding(pooler.fill(with)?),
});

fill!(Pooler, |self, with| Pooler {
    poolings: self.poolings.clone(),
    stages: self.stages.iter().map(|stage| stage.fill(with)).collect::<Result<_, _>>()?,
});

fill!(PoolerStage, |self, with| match self {
    PoolerStage::Dense(linear, activation) => PoolerStage::Dense(linear.fill(with)?, *activation),
    PoolerStage::Norm(it) => PoolerStage::Norm(norm(it, with)?),
    PoolerStage::Normalize => PoolerStage::Normalize,
});

fill!(Stack, |self, with| Stack {
    embedding: self.embedding.fill(with)?,
    rotaries: self.rotaries.clone(),
    layout: self.layout,
    activation: self.activation,
    layers: self.layers.iter().map(|layer| layer.fill(with)).collect::<Result<_, _>>()?,
    final_norm: optional(&self.final_norm, |it| norm(it, with))?,
    hyper: optional(&self.hyper, |hyper| hyper.fill(with))?,
});

fill!(HyperConnections, |self, with| HyperConnections {
    count: self.count,
    connections: self.connections.iter().map(|connection| connection.fill(with)).collect::<Result<_, _>>()?,
});

fill!(Connection, |self, with| Connection {
    ngrams: optional(&self.ngrams, |ngrams| ngrams.fill(with))?,
    norm: norm(&self.norm, with)?,
    down: self.down.fill(with)?,
    up: self.up.fill(with)?,
    inject: optional(&self.inject, |inject| inject.fill(with))?,
});

fill!(NgramEmbedding, |self, with| NgramEmbedding {
    hash: self.hash.clone(),
    tables: self.tables.iter().map(|table| with.matrix(table)).collect::<Result<_, _>>()?,
    held: self.held.clone(),
    key: self.key.fill(with)?,
    value: self.value.fill(with)?,
    key_norm: norm(&self.key_norm, with)?,
    query_norm: norm(&self.query_norm, with)?,
    convolution_norm: norm(&self.convolution_norm, with)?,
    convolution: convolution(&self.convolution, with)?,
});

fill!(Indexer, |self, with| Indexer {
    queries: self.queries.fill(with)?,
    num_heads: self.num_heads,
    query_norm: norm(&self.query_norm, with)?,
    keys: self.keys.fill(with)?,
    pool: convolution(&self.pool, with)?,
    key_norm: norm(&self.key_norm, with)?,
});

fill!(Embedding, |self, with| Embedding {
    tokens: with.matrix(&self.tokens)?,
    held: self.held.clone(),
    replaced: optional(&self.replaced, |(token, row)| Ok((*token, with.matrix(row)?)))?,
    scale: self.scale,
    positions: optional(&self.positions, |&Positions { ref table, offset, pad }| {
        Ok(Positions { table: with.matrix(table)?, offset, pad })
    })?,
    segments: optional(&self.segments, |table| with.matrix(table))?,
    norm: optional(&self.norm, |it| norm(it, with))?,
    projections: optional(&self.projections, |[inward, outward]| Ok([with.matrix(inward)?, with.matrix(outward)?]))?,
    per_layer: optional(&self.per_layer, |it| it.fill(with))?,
    stem: optional(&self.stem, |it| it.fill(with))?,
    features: optional(&self.features, |it| it.fill(with).map(Box::new))?,
});

fill!(Stem, |self, with| Stem {
    mel_bins: self.mel_bins,
    first: self.first.fill(with)?,
    second: self.second.fill(with)?,
});

fill!(Features, |self, with| Features {
    taps: self.taps.clone(),
    tap_norms: self.tap_norms.iter().map(|it| norm(it, with)).collect::<Result<_, _>>()?,
    norms_jointly: self.norms_jointly,
    reductions: self.reductions.iter().map(|slot| with.matrix(slot)).collect::<Result<_, _>>()?,
    norm: optional(&self.norm, |it| norm(it, with))?,
    projection: optional(&self.projection, |slot| with.matrix(slot))?,
    embedding_norm: norm(&self.embedding_norm, with)?,
    embedding_projection: with.matrix(&self.embedding_projection)?,
    feeds_back_normed: self.feeds_back_normed,
    tokens: self.tokens.clone(),
});

fill!(PerLayerInputs, |self, with| {
    let piece = |PerLayerPiece { table, projection }: &PerLayerPiece<MatrixSlot>| {
        Ok(PerLayerPiece { table: with.matrix(table)?, projection: with.matrix(projection)? })
    };
    PerLayerInputs {
        width: self.width,
        layers_per_piece: self.layers_per_piece,
        pieces: self.pieces.iter().map(piece).collect::<Result<_, _>>()?,
        held: self.held.clone(),
        scale: self.scale,
        norm: norm(&self.norm, with)?,
        sublayers: self.sublayers.iter().map(|it| sublayer(it, with, Dense::fill)).collect::<Result<_, _>>()?,
    }
});

fill!(Layer, |self, with| Layer {
    mixer: sublayer(&self.mixer, with, Mixer::fill)?,
    cross_attention: optional(&self.cross_attention, |it| sublayer(it, with, CrossAttention::fill))?,
    feed_forward: sublayer(&self.feed_forward, with, FeedForward::fill)?,
});

fill!(Mixer, |self, with| match self {
    Mixer::Attention(attention) => Mixer::Attention(attention.fill(with)?),
    Mixer::Recurrent(recurrent) => Mixer::Recurrent(recurrent.fill(with)?),
    Mixer::Absent => Mixer::Absent,
});

fill!(Recurrent, |self, with| Recurrent {
    input: self.input.fill(with)?,
    convolution: convolution(&self.convolution, with)?,
    scanner: optional(&self.scanner, |scanner| scanner.fill(with))?,
    output: self.output.fill(with)?,
});

fill!(Scanner, |self, with| {
    let Scan { heads, ref a_log, ref dt_bias, ref rule } = self.scan;
    let rule = match *rule {
        ScanRule::Delta => ScanRule::Delta,
        ScanRule::Mamba { ref skip, dt_limits } => ScanRule::Mamba { skip: with.vector(skip)?, dt_limits },
    };
    let GatedNorm { ref weight, group_size, eps, first_gate, activation, gates_first, split } = self.norm;
    Scanner {
        steps: self.steps.fill(with)?,
        scan: Scan { heads, a_log: with.vector(a_log)?, dt_bias: with.vector(dt_bias)?, rule },
        norm: GatedNorm { weight: with.vector(weight)?, group_size, eps, first_gate, activation, gates_first, split },
    }
});

fill!(SelfAttention, |self, with| SelfAttention {
    input: self.input.fill(with)?,
    kv_from: self.kv_from,
    latent: optional(&self.latent, |latent| latent.fill(with).map(Box::new))?,
    head_norms: optional(&self.head_norms, |[queries, keys]| Ok([norm(queries, with)?, norm(keys, with)?]))?,
    norm_span: self.norm_span,
    value_norm: optional(&self.value_norm, |it| norm(it, with))?,
    query_scale: self.query_scale,
    indexer: optional(&self.indexer, |indexer| indexer.fill(with))?,
    gate: optional(&self.gate, |&OutputGate { ref linear, by_head, activation }| {
        Ok(OutputGate { linear: linear.fill(with)?, by_head, activation })
    })?,
    rotary: self.rotary,
    scores: scores(&self.scores, with)?,
    side: optional(&self.side, |side| side.fill(with).map(Box::new))?,
    output: self.output.fill(with)?,
});

fill!(SideKeys, |self, with| SideKeys {
    origin: match &self.origin {
        SideOrigin::Source(linear) => SideOrigin::Source(linear.fill(with)?),
        SideOrigin::Globals { block, norm: it } => SideOrigin::Globals { block: *block, norm: norm(it, with)? },
    },
    scores: scores(&self.scores, with)?,
});

fill!(Latent, |self, with| Latent {
    query_rank: optional(&self.query_rank, |it| {
        Ok(QueryRank { rank: it.rank, linear: it.linear.fill(with)?, norm: norm(&it.norm, with)? })
    })?,
    queries: self.queries.fill(with)?,
    norm: norm(&self.norm, with)?,
    keys: self.keys.iter().map(|slot| with.matrix(slot)).collect::<Result<_, _>>()?,
    values: self.values.iter().map(|slot| with.matrix(slot)).collect::<Result<_, _>>()?,
});

fill!(CrossAttention, |self, with| CrossAttention {
    queries: self.queries.fill(with)?,
    source: self.source.fill(with)?,
    scores: scores(&self.scores, with)?,
    output: self.output.fill(with)?,
});

fill!(FeedForward, |self, with| match self {
    FeedForward::Absent => FeedForward::Absent,
    FeedForward::Dense(dense) => FeedForward::Dense(dense.fill(with)?),
    FeedForward::Moe(moe) => moe.fill(with)?.into(),
});

fill!(Dense, |self, with| Dense {
    up: self.up.fill(with)?,
    down: self.down.fill(with)?,
    factors: optional(&self.factors, |(row, width)| Ok((with.matrix(row)?, *width)))?
});

fill!(Moe, |self, with| Moe {
    router: self.router.fill(with)?,
    float32_router: self.float32_router,
    routing: self.routing.try_map(|slot| with.vector(slot))?,
    experts: self
        .experts
        .iter()
        .map(|[up, down]| Ok([with.matrix(up)?, with.matrix(down)?]))
        .collect::<Result<_, _>>()?,
    biases: [optional(&self.biases[0], |it| with.vector(it))?, optional(&self.biases[1], |it| with.vector(it))?],
    shared: optional(&self.shared, |shared| shared.fill(with))?,
    gates_shared: self.gates_shared,
    latent: optional(&self.latent, |[into, out_of]| Ok([into.fill(with)?, out_of.fill(with)?]))?,
    norms: optional(&self.norms, |norms| {
        Ok(BranchNorms {
            router: norm(&norms.router, with)?,
            input: norm(&norms.input, with)?,
            output: norm(&norms.output, with)?,
            shared_output: norm(&norms.shared_output, with)?,
        })
    })?,
});

fill!(Tower, |self, with| {
    let stages = |stages: &[Stage<MatrixSlot, VectorSlot>], with: &mut F| {
        stages.iter().map(|stage| stage.fill(with)).collect::<Result<Vec<_>, _>>()
    };
    Tower {
        grid: self.grid,
        pixels: self.pixels,
        patches: self.patches.fill(with)?,
        positions: optional(&self.positions, |(table, positions)| Ok((with.matrix(table)?, *positions)))?,
        norm: optional(&self.norm, |it| norm(it, with))?,
        inv_freq: self.inv_freq.clone(),
        window: self.window,
        activation: self.activation,
        layers: self.layers.iter().map(|layer| layer.fill(with)).collect::<Result<_, _>>()?,
        is_split: self.is_split,
        projector: stages(&self.projector, with)?,
        deepstack: self
            .deepstack
            .iter()
            .map(|(layer, it)| Ok((*layer, stages(it, with)?)))
            .collect::<Result<_, _>>()?,
        in_decoder: self.in_decoder.clone(),
    }
});

fill!(TowerLayer, |self, with| TowerLayer {
    attention: sublayer(&self.attention, with, SelfAttention::fill)?,
    is_windowed: self.is_windowed,
    mlp: sublayer(&self.mlp, with, Dense::fill)?,
    clipping: optional(&self.clipping, |it| it.fill(with).map(Box::new))?,
});

fill!(Clipping, |self, with| {
    let mut bounds = self.bounds.clone();
    for bound in bounds.iter_mut().flat_map(|Bounds { input, output }| input.iter_mut().chain(output)) {
        bound.value = with.scalar(&bound.slot)?;
    }
    Clipping { gate: self.gate.fill(with)?, inner: self.inner, bounds }
});

fill!(Stage, |self, with| match self {
    Stage::Norm(it) => Stage::Norm(norm(it, with)?),
    Stage::Linear(linear, activation) => Stage::Linear(linear.fill(with)?, *activation),
    Stage::Concatenate => Stage::Concatenate,
    Stage::Interleave => Stage::Interleave,
    Stage::Pool(factor) => Stage::Pool(*factor),
    Stage::Standardize([bias, scale]) => Stage::Standardize([with.matrix(bias)?, with.matrix(scale)?]),
});

fill!(Linear, |self, with| Linear {
    weights: with.matrix(&self.weights)?,
    bias: optional(&self.bias, |bias| with.vector(bias))?,
});

fn optional<A, B, E>(node: &Option<A>, fill: impl FnOnce(&A) -> Result<B, E>) -> Result<Option<B>, E> {
    node.as_ref().map(fill).transpose()
}

fn sublayer<F: Fill, A, B>(
    node: &Sublayer<A, VectorSlot>,
    with: &mut F,
    body: impl FnOnce(&A, &mut F) -> Result<B, F::Error>,
) -> Result<Sublayer<B, F::Vector>, F::Error> {
    let output_norm = optional(&node.output_norm, |it| norm(it, with))?;
    let stream_scale =
        optional(&node.stream_scale, |it| Ok(Scalar { value: with.scalar(&it.slot)?, slot: it.slot.clone() }))?;
    Ok(Sublayer {
        norm: optional(&node.norm, |it| norm(it, with))?,
        body: body(&node.body, with)?,
        output_norm,
        stream_scale,
    })
}

fn norm<F: Fill>(node: &Norm<VectorSlot>, with: &mut F) -> Result<Norm<F::Vector>, F::Error> {
    let weight = with.vector(&node.weight)?;
    Ok(Norm { kind: node.kind, eps: node.eps, weight, bias: optional(&node.bias, |bias| with.vector(bias))? })
}

fn convolution<F: Fill>(node: &Convolution<VectorSlot>, with: &mut F) -> Result<Convolution<F::Vector>, F::Error> {
    let Convolution { channels, taps, dilation, ref weights, ref bias, activation, gated } = *node;
    let (weights, bias) = (with.vector(weights)?, optional(bias, |it| with.vector(it))?);
    Ok(Convolution { channels, taps, dilation, weights, bias, activation, gated })
}

fn scores<F: Fill>(node: &Attention<VectorSlot>, with: &mut F) -> Result<Attention<F::Vector>, F::Error> {
    let bias = optional(&node.bias, |bias| {
        Ok(RelativeBias { table: with.vector(&bias.table)?, max_distance: bias.max_distance, block: bias.block })
    })?;
    let alibi = optional(&node.alibi, |&Alibi { ref slopes, scale, rounds_to_bfloat16 }| {
        Ok(Alibi { slopes: with.vector(slopes)?, scale, rounds_to_bfloat16 })
    })?;
    let sinks = optional(&node.sinks, |sinks| with.vector(sinks))?;
    Ok(Attention { heads: node.heads, scale: node.scale, soft_cap: node.soft_cap, bias, alibi, sinks, mask: node.mask })
}

/// Copies a spec, with an edit to each part of its matrices and vectors.
pub(crate) struct Editor<E>(pub(crate) E);

impl<E: Fn(&mut Part)> Fill for Editor<E> {
    type Matrix = MatrixSlot;
    type Vector = VectorSlot;
    type Error = Infallible;

    fn matrix(&mut self, slot: &MatrixSlot) -> Result<MatrixSlot, Infallible> {
        let mut slot = slot.clone();
        slot.parts.iter_mut().for_each(&self.0);
        Ok(slot)
    }

    fn vector(&mut self, slot: &VectorSlot) -> Result<VectorSlot, Infallible> {
        let mut slot = slot.clone();
        slot.0.iter_mut().for_each(&self.0);
        Ok(slot)
    }

    fn scalar(&mut self, _: &VectorSlot) -> Result<f32, Infallible> {
        Ok(1.0)
    }
}

/// Every slot of a spec, in the order of the walk.
#[derive(Default)]
pub struct Slots {
    pub matrices: Vec<MatrixSlot>,
    pub vectors: Vec<VectorSlot>,
}

impl Fill for Slots {
    type Matrix = ();
    type Vector = ();
    type Error = Infallible;

    fn matrix(&mut self, slot: &MatrixSlot) -> Result<(), Self::Error> {
        self.matrices.push(slot.clone());
        Ok(())
    }

    fn vector(&mut self, slot: &VectorSlot) -> Result<(), Self::Error> {
        self.vectors.push(slot.clone());
        Ok(())
    }

    fn scalar(&mut self, slot: &VectorSlot) -> Result<f32, Self::Error> {
        self.vector(slot).map(|()| 1.0)
    }
}

impl Network<MatrixSlot, VectorSlot> {
    pub fn slots(&self) -> Slots {
        let mut slots = Slots::default();
        let Ok(_) = self.fill(&mut slots);
        slots
    }
}

impl Tower<MatrixSlot, VectorSlot> {
    pub fn slots(&self) -> Slots {
        let mut slots = Slots::default();
        let Ok(_) = self.fill(&mut slots);
        slots
    }
}

impl Slots {
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.matrices.iter().flat_map(|slot| &slot.parts).chain(self.vectors.iter().flat_map(|slot| &slot.0))
    }
}
