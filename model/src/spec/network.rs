//! The tree of a model's modules. `M` is a matrix and `V` a vector: slots in a spec, and a back end's weights once loaded.

use std::ops::Range;

use penstock_ops::{Activation, Convolution, Heads, Norm};
use penstock_protocol::Token;

use super::attention::SelfAttention;
use super::features::Features;
use super::feed_forward::FeedForward;
use super::hyper::{Connection, HyperConnections};
use super::indexer::Indexer;
use super::layer::{Layer, LayerLayout, Mixer};
use super::ngrams::NgramEmbedding;
use super::per_layer::PerLayerInputs;
use super::pooler::{DecoderStart, Pooler, PoolerStage, Pooling};
use super::recurrent::Recurrent;
use super::rotary::Rotary;
use super::slots::{Linear, MatrixSlot, Role, VectorSlot};
use super::stem::Stem;

pub struct ModelSpec {
    pub network: Network<MatrixSlot, VectorSlot>,
    /// The prefix of the base model's tensor names, such as `model.`. A base model that was saved alone lacks it.
    pub base_prefix: &'static str,
    /// Names that mean one tensor: any stored member stands in for a missing one.
    pub tied: Vec<String>,
    /// The longest sequence, if the model has a limit.
    pub positions: Option<usize>,
    /// The longest source, if that has another limit.
    pub source_positions: Option<usize>,
    /// Whether its keys and values can be too large for float16.
    pub overflows_float16: bool,
    /// It is set only for an encoder-decoder that classifies.
    pub decoder_start: Option<DecoderStart>,
}

impl ModelSpec {
    /// Makes a generating model, with an `lm_head` of the same shape as the decoder's embedding.
    pub fn new(
        base_prefix: &'static str,
        encoder: Option<Stack<MatrixSlot, VectorSlot>>,
        decoder: Stack<MatrixSlot, VectorSlot>,
        tied: Vec<String>,
    ) -> Self {
        let head = Linear::new("lm_head", decoder.embedding.tokens.outputs(), decoder.embedding.tokens.inputs(), false);
        let (logit_widths, head) = (vec![head.weights.outputs()], Head::Tokens(head));
        let network = Network { encoder, main: decoder, head, logit_cap: None, logit_widths };
        Self {
            network,
            base_prefix,
            tied,
            positions: None,
            source_positions: None,
            overflows_float16: false,
            decoder_start: None,
        }
    }

    /// Makes an encoder-only model, which embeds a text by mean pooling.
    pub fn of_encoder(base_prefix: &'static str, main: Stack<MatrixSlot, VectorSlot>) -> Self {
        let head = Head::Embedding(Pooler { poolings: vec![Pooling::Mean], stages: Vec::new() });
        let network = Network { encoder: None, main, head, logit_cap: None, logit_widths: Vec::new() };
        Self {
            network,
            base_prefix,
            tied: Vec::new(),
            positions: None,
            source_positions: None,
            overflows_float16: false,
            decoder_start: None,
        }
    }

    /// Replaces the `lm_head` by a pooling `head`.
    pub fn with_head(mut self, head: Head<MatrixSlot, VectorSlot>) -> Self {
        self.network = Network { head, logit_cap: None, logit_widths: Vec::new(), ..self.network };
        self
    }

    /// Whether the stack that the head reads is causal.
    pub fn is_causal(&self) -> bool {
        self.network.main.attentions().all(|attention| attention.scores.mask.is_causal())
    }

    /// The width of the embeddings, and of what the head reads.
    pub fn hidden_size(&self) -> usize {
        self.network.main.embedding.tokens.inputs()
    }
}

pub struct Network<M, V> {
    /// The encoder of an encoder-decoder.
    pub encoder: Option<Stack<M, V>>,
    /// The stack that the head reads: the decoder, or the encoder of a model that has none.
    pub main: Stack<M, V>,
    pub head: Head<M, V>,
    pub logit_cap: Option<f32>,
    /// The size of each shard's slice of the vocabulary.
    pub logit_widths: Vec<usize>,
}

pub enum Head<M, V> {
    /// The logits of each row's next token.
    Tokens(Linear<M, V>),
    Labels(Pooler<M, V>),
    Embedding(Pooler<M, V>),
}

impl<M, V> Head<M, V> {
    pub fn tokens(&self) -> Option<&Linear<M, V>> {
        if let Self::Tokens(linear) = self { Some(linear) } else { None }
    }

    pub fn tokens_mut(&mut self) -> Option<&mut Linear<M, V>> {
        if let Self::Tokens(linear) = self { Some(linear) } else { None }
    }

    pub fn pooler(&self) -> Option<&Pooler<M, V>> {
        if let Self::Labels(pooler) | Self::Embedding(pooler) = self { Some(pooler) } else { None }
    }
}

pub struct Stack<M, V> {
    pub embedding: Embedding<M, V>,
    pub rotaries: Vec<Rotary>,
    pub layout: LayerLayout,
    /// The activation of each feed-forward.
    pub activation: Activation,
    pub layers: Vec<Layer<M, V>>,
    pub final_norm: Option<Norm<V>>,
    pub hyper: Option<HyperConnections<M, V>>,
}

impl<M, V> Stack<M, V> {
    pub fn attentions(&self) -> impl Iterator<Item = &SelfAttention<M, V>> {
        self.layers.iter().filter_map(Layer::attention)
    }

    pub fn recurrents(&self) -> impl Iterator<Item = &Recurrent<M, V>> {
        self.layers.iter().filter_map(Layer::recurrent)
    }

    pub fn connections(&self) -> impl Iterator<Item = &Connection<M, V>> {
        self.hyper.iter().flat_map(|hyper| &hyper.connections)
    }

    pub fn ngrams(&self) -> impl Iterator<Item = &NgramEmbedding<M, V>> {
        self.connections().flat_map(|connection| &connection.ngrams)
    }

    pub fn indexers(&self) -> impl Iterator<Item = &Indexer<M, V>> {
        self.attentions().flat_map(|attention| &attention.indexer)
    }

    /// The convolutions outside its recurrent layers. Each shard has all of them, with all their state.
    pub fn other_convolutions(&self) -> impl Iterator<Item = &Convolution<V>> {
        self.ngrams().map(|ngrams| &ngrams.convolution).chain(self.indexers().map(|indexer| &indexer.pool))
    }

    /// The heads of the first self-attention, or none.
    pub fn heads(&self) -> Heads {
        self.attentions().next().map(SelfAttention::heads).unwrap_or_default()
    }

    /// The last layer that every token must go through. Those after it only read the keys and values of others.
    pub fn last_to_store(&self) -> usize {
        self.layers.iter().rposition(|layer| layer.attention().is_none_or(|it| it.kv_from.is_none())).unwrap_or(0)
    }

    /// Each self-attention, with the index of its layer.
    pub fn attentions_mut(&mut self) -> impl Iterator<Item = (usize, &mut SelfAttention<M, V>)> {
        self.layers.iter_mut().enumerate().filter_map(|(index, layer)| Some((index, layer.attention_mut()?)))
    }
}

pub struct Embedding<M, V> {
    pub tokens: M,
    /// This shard's slice of the vocabulary.
    pub held: Range<Token>,
    pub scale: f32,
    /// A token whose embedding is this matrix's one row, unscaled, and not its row of the table.
    pub replaced: Option<(Token, M)>,
    pub positions: Option<Positions<M>>,
    /// The token type embeddings, which tell the two texts of a pair apart.
    pub segments: Option<M>,
    pub norm: Option<Norm<V>>,
    /// If the table is narrower than the residual stream, as in OPT-350m, the projections into the stream and out of it.
    pub projections: Option<[M; 2]>,
    pub per_layer: Option<PerLayerInputs<M, V>>,
    /// Only an encoder that reads audio has one.
    pub stem: Option<Stem<M, V>>,
    /// Only a draft head has them.
    pub features: Option<Box<Features<M, V>>>,
}

impl Embedding<MatrixSlot, VectorSlot> {
    pub fn stream_width(&self) -> usize {
        self.projections.as_ref().map_or(self.tokens.inputs(), |[inward, _]| inward.outputs())
    }
}

impl<M, V> Embedding<M, V> {
    pub fn new(tokens: M) -> Self {
        Self {
            tokens,
            held: 0..Token::MAX,
            scale: 1.0,
            replaced: None,
            positions: None,
            segments: None,
            norm: None,
            projections: None,
            per_layer: None,
            stem: None,
            features: None,
        }
    }
}

pub struct Positions<M> {
    pub table: M,
    /// The row of position zero.
    pub offset: u32,
    /// RoBERTa's and fairseq's pad token, which takes the row of its own id and does not advance the position.
    pub pad: Option<Token>,
}

impl<M, V> Network<M, V> {
    pub fn stacks(&self) -> impl Iterator<Item = &Stack<M, V>> {
        self.encoder.iter().chain([&self.main])
    }
}

impl Network<MatrixSlot, VectorSlot> {
    /// `shares_head` tells whether an embedding is the same matrix as the `lm_head`.
    pub(crate) fn assign_roles(&mut self, shares_head: impl Fn(&MatrixSlot) -> bool) {
        for Stack { embedding, layers, hyper, .. } in self.encoder.iter_mut().chain([&mut self.main]) {
            embedding.tokens.role = if shares_head(&embedding.tokens) { Role::LmHead } else { Role::TokenEmbedding };
            if let Some(Stem { first, second, .. }) = &mut embedding.stem {
                (first.weights.role, second.weights.role) = (Role::Stem, Role::Stem);
                embedding.tokens.role = Role::PositionEmbedding;
            }
            let tables = embedding.positions.iter_mut().map(|it| &mut it.table).chain(&mut embedding.segments);
            let tables = tables.chain(embedding.replaced.iter_mut().map(|(_, row)| row));
            tables.for_each(|table| table.role = Role::PositionEmbedding);
            let pieces = embedding.per_layer.iter_mut().flat_map(|it| &mut it.pieces);
            pieces.for_each(|piece| piece.table.role = Role::TokenEmbedding);
            for Connection { ngrams, inject, .. } in hyper.iter_mut().flat_map(|hyper| &mut hyper.connections) {
                ngrams.iter_mut().flat_map(|it| &mut it.tables).for_each(|table| table.role = Role::TokenEmbedding);
                inject.iter_mut().for_each(|inject| inject.weights.role = Role::Selector);
            }
            for layer in layers {
                if let Some(Indexer { queries, keys, .. }) = layer.attention_mut().and_then(|it| it.indexer.as_mut()) {
                    (queries.weights.role, keys.weights.role) = (Role::Selector, Role::Selector);
                }
                if let Some(latent) = layer.attention_mut().and_then(|it| it.latent.as_mut()) {
                    latent.keys.iter_mut().chain(&mut latent.values).for_each(|matrix| matrix.role = Role::Grouped);
                }
                if let Mixer::Recurrent(Recurrent { scanner: Some(scanner), .. }) = &mut layer.mixer.body {
                    scanner.steps.weights.role = Role::TimeSteps;
                }
                match &mut layer.feed_forward.body {
                    FeedForward::Absent => {}
                    FeedForward::Dense(dense) => dense.down.weights.role = Role::DownProjection,
                    FeedForward::Moe(moe) => {
                        moe.router.weights.role = moe.router_role();
                        moe.experts.iter_mut().flatten().for_each(|matrix| matrix.role = Role::Grouped);
                    }
                }
            }
        }
        match &mut self.head {
            Head::Tokens(head) => head.weights.role = Role::LmHead,
            Head::Labels(pooler) | Head::Embedding(pooler) => {
                for stage in &mut pooler.stages {
                    if let PoolerStage::Dense(dense, _) = stage {
                        dense.weights.role = Role::Pooler;
                    }
                }
            }
        }
    }
}
