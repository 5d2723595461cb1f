//! A model as data. The same tree describes it, with slots for leaves, and runs it, with a back end's weights.

mod absent;
mod cache;
mod fill;
mod readout;
mod rotary;
mod slots;
mod split;

use std::ops::Range;

use penstock_kernels::{Activation, Attention, Mask, Norm, Routing};
use penstock_protocol::Token;

pub(crate) use self::absent::Absent;
pub(crate) use self::cache::{CachePlace, CachePlan};
pub(crate) use self::fill::Fill;
pub(crate) use self::readout::{DecoderStart, Pooling, Readout, Stage, TANH};
pub(crate) use self::rotary::{Rotary, Stretch, StretchKind, frequencies};
pub(crate) use self::slots::{Alias, MatrixSlot, Part, VectorSlot, View};

pub(crate) struct ModelSpec {
    pub(crate) network: Network<MatrixSlot, VectorSlot>,
    /// What the names of the body's tensors start with. A base model saved alone lacks it.
    pub(crate) base_prefix: &'static str,
    /// Names that mean one tensor: any stored member stands in for a missing one.
    pub(crate) tied: Vec<String>,
    /// The longest source, and the longest decoder sequence, if the model has a limit.
    pub(crate) positions: Option<usize>,
    /// Whether its keys and values can be too large for float16.
    pub(crate) overflows_float16: bool,
    /// Of an encoder-decoder that classifies.
    pub(crate) decoder_start: Option<DecoderStart>,
}

impl ModelSpec {
    /// With a plain `lm_head` as wide as the decoder's embedding.
    pub(crate) fn new(
        base_prefix: &'static str,
        encoder: Option<Stack<MatrixSlot, VectorSlot>>,
        decoder: Stack<MatrixSlot, VectorSlot>,
        tied: Vec<String>,
    ) -> Self {
        let head = Linear::new("lm_head", decoder.embedding.tokens.outputs(), decoder.embedding.tokens.inputs(), false);
        let (logit_widths, head) = (vec![head.weights.outputs()], Head::Tokens(head));
        let network = Network { encoder, main: decoder, head, logit_cap: None, logit_widths };
        Self { network, base_prefix, tied, positions: None, overflows_float16: false, decoder_start: None }
    }

    /// An encoder alone, whose embedding of a text is the mean of its rows.
    pub(crate) fn of_encoder(base_prefix: &'static str, main: Stack<MatrixSlot, VectorSlot>) -> Self {
        let head = Head::Embedding(Readout { poolings: vec![Pooling::Mean], stages: Vec::new() });
        let network = Network { encoder: None, main, head, logit_cap: None, logit_widths: Vec::new() };
        Self { network, base_prefix, tied: Vec::new(), positions: None, overflows_float16: false, decoder_start: None }
    }

    /// With a `head` that gives one vector for a text, in place of its own.
    pub(crate) fn with_head(mut self, head: Head<MatrixSlot, VectorSlot>) -> Self {
        self.network = Network { head, logit_cap: None, logit_widths: Vec::new(), ..self.network };
        self
    }

    /// Whether the stack that the head reads is causal.
    pub(crate) fn has_decoder(&self) -> bool {
        self.network.main.layers[0].attention.body.scores.mask != Mask::Full
    }

    pub(crate) fn width(&self) -> usize {
        self.network.main.embedding.tokens.inputs()
    }
}

/// `M` is a matrix and `V` a vector.
pub(crate) struct Network<M, V> {
    /// It reads a decoder's source.
    pub(crate) encoder: Option<Stack<M, V>>,
    /// The stack that the head reads: the decoder, or the encoder of a model that has none.
    pub(crate) main: Stack<M, V>,
    pub(crate) head: Head<M, V>,
    pub(crate) logit_cap: Option<f32>,
    /// How many of the logits each shard's head gives.
    pub(crate) logit_widths: Vec<usize>,
}

pub(crate) enum Head<M, V> {
    /// The logits of each row's next token.
    Tokens(Linear<M, V>),
    Labels(Readout<M, V>),
    Embedding(Readout<M, V>),
}

impl<M, V> Head<M, V> {
    pub(crate) fn tokens(&self) -> Option<&Linear<M, V>> {
        if let Self::Tokens(linear) = self { Some(linear) } else { None }
    }

    pub(crate) fn tokens_mut(&mut self) -> Option<&mut Linear<M, V>> {
        if let Self::Tokens(linear) = self { Some(linear) } else { None }
    }

    pub(crate) fn readout(&self) -> Option<&Readout<M, V>> {
        if let Self::Labels(readout) | Self::Embedding(readout) = self { Some(readout) } else { None }
    }
}

pub(crate) struct Stack<M, V> {
    pub(crate) embedding: Embedding<M, V>,
    pub(crate) heads: Heads,
    pub(crate) rotaries: Vec<Rotary>,
    pub(crate) wiring: Wiring,
    /// Inside each feed-forward.
    pub(crate) activation: Activation,
    pub(crate) layers: Vec<Layer<M, V>>,
    pub(crate) final_norm: Option<Norm<V>>,
}

pub(crate) struct Embedding<M, V> {
    pub(crate) tokens: M,
    /// The tokens that this shard's table has the rows of.
    pub(crate) held: Range<Token>,
    pub(crate) scale: f32,
    pub(crate) positions: Option<Positions<M>>,
    /// A row for each text of a pair.
    pub(crate) segments: Option<M>,
    pub(crate) norm: Option<Norm<V>>,
}

impl<M, V> Embedding<M, V> {
    pub(crate) fn new(tokens: M) -> Self {
        Self { tokens, held: 0..Token::MAX, scale: 1.0, positions: None, segments: None, norm: None }
    }
}

pub(crate) struct Positions<M> {
    pub(crate) table: M,
    /// The row of position zero.
    pub(crate) offset: u32,
    /// A token that takes the row of its own id, and in a source takes up no position.
    pub(crate) pad: Option<Token>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub(crate) queries: usize,
    /// Heads of keys, and of values.
    pub(crate) cached: usize,
    pub(crate) size: usize,
}

/// Where a sublayer's norm sits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wiring {
    /// `x + body(norm(x))`
    NormBefore,
    /// `norm(x + body(x))`
    NormAfter,
    /// `x + attention(norm(x)) + feed_forward(norm(x))`
    Parallel,
}

pub(crate) struct Layer<M, V> {
    pub(crate) attention: Sublayer<SelfAttention<M, V>, V>,
    pub(crate) cross_attention: Option<Sublayer<CrossAttention<M, V>, V>>,
    pub(crate) feed_forward: Sublayer<FeedForward<M, V>, V>,
}

pub(crate) struct Sublayer<Body, V> {
    pub(crate) norm: Norm<V>,
    pub(crate) body: Body,
    /// On the body's output, before it joins the stream.
    pub(crate) output_norm: Option<Norm<V>>,
}

impl<Body, V> Sublayer<Body, V> {
    pub(crate) fn new(norm: Norm<V>, body: Body) -> Self {
        Self { norm, body, output_norm: None }
    }
}

pub(crate) struct SelfAttention<M, V> {
    /// Queries, keys and values, side by side.
    pub(crate) input: Linear<M, V>,
    /// For each query head and each key head, before it is rotated.
    pub(crate) head_norms: Option<[Norm<V>; 2]>,
    /// An index into the stack's rotaries.
    pub(crate) rotary: Option<usize>,
    pub(crate) scores: Attention<V>,
    pub(crate) output: Linear<M, V>,
}

impl<M, V> SelfAttention<M, V> {
    pub(crate) fn new(input: Linear<M, V>, scores: Attention<V>, output: Linear<M, V>) -> Self {
        Self { input, head_norms: None, rotary: None, scores, output }
    }
}

pub(crate) struct CrossAttention<M, V> {
    pub(crate) queries: Linear<M, V>,
    /// Keys and values side by side, from the encoder's output.
    pub(crate) source: Linear<M, V>,
    pub(crate) scores: Attention<V>,
    pub(crate) output: Linear<M, V>,
}

pub(crate) enum FeedForward<M, V> {
    Dense(Dense<M, V>),
    Mixture(Mixture<M, V>),
}

pub(crate) struct Dense<M, V> {
    /// Plain or gated.
    pub(crate) up: Linear<M, V>,
    pub(crate) down: Linear<M, V>,
}

pub(crate) struct Mixture<M, V> {
    /// Gives each expert a score.
    pub(crate) router: Linear<M, V>,
    pub(crate) routing: Routing,
    /// Each expert's `up` and `down`.
    pub(crate) experts: Vec<[M; 2]>,
}

pub(crate) struct Linear<M, V> {
    pub(crate) weights: M,
    pub(crate) bias: Option<V>,
}

impl<M, V> Network<M, V> {
    pub(crate) fn stacks(&self) -> impl Iterator<Item = &Stack<M, V>> {
        self.encoder.iter().chain([&self.main])
    }
}
