//! A model as data. The same tree describes it, with slots for leaves, and runs it, with a back end's weights.

mod cache;
mod fill;
mod slots;

use penstock_kernels::{Activation, Attention, Norm, Pairing};

pub(crate) use self::cache::{CachePlace, CachePlan};
pub(crate) use self::fill::Fill;
pub(crate) use self::slots::{MatrixSlot, Part, VectorSlot, View};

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
}

/// `M` is a matrix and `V` a vector.
pub(crate) struct Network<M, V> {
    pub(crate) encoder: Option<Stack<M, V>>,
    pub(crate) decoder: Stack<M, V>,
    pub(crate) head: Linear<M, V>,
}

pub(crate) struct Stack<M, V> {
    pub(crate) embedding: Embedding<M, V>,
    pub(crate) heads: Heads,
    pub(crate) rotaries: Vec<Rotary>,
    pub(crate) wiring: Wiring,
    pub(crate) layers: Vec<Layer<M, V>>,
    pub(crate) final_norm: Option<Norm<V>>,
}

pub(crate) struct Embedding<M, V> {
    pub(crate) tokens: M,
    pub(crate) scale: f32,
    pub(crate) positions: Option<Positions<M>>,
    pub(crate) norm: Option<Norm<V>>,
}

pub(crate) struct Positions<M> {
    pub(crate) table: M,
    /// The row of position zero.
    pub(crate) offset: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub(crate) queries: usize,
    /// Heads of keys, and of values.
    pub(crate) cached: usize,
    pub(crate) size: usize,
}

#[derive(Clone)]
pub(crate) struct Rotary {
    /// The angle that each pair turns by from one position to the next.
    pub(crate) frequencies: Vec<f32>,
    pub(crate) pairing: Pairing,
}

/// Where a sublayer's norm sits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wiring {
    /// `x + body(norm(x))`
    NormBefore,
    /// `norm(x + body(x))`
    NormAfter,
}

pub(crate) struct Layer<M, V> {
    pub(crate) attention: Sublayer<SelfAttention<M, V>, V>,
    pub(crate) cross_attention: Option<Sublayer<CrossAttention<M, V>, V>>,
    pub(crate) feed_forward: Sublayer<FeedForward<M, V>, V>,
}

pub(crate) struct Sublayer<Body, V> {
    pub(crate) norm: Norm<V>,
    pub(crate) body: Body,
}

pub(crate) struct SelfAttention<M, V> {
    /// Queries, keys and values, side by side.
    pub(crate) input: Linear<M, V>,
    /// An index into the stack's rotaries.
    pub(crate) rotary: Option<usize>,
    pub(crate) scores: Attention<V>,
    pub(crate) output: Linear<M, V>,
}

pub(crate) struct CrossAttention<M, V> {
    pub(crate) queries: Linear<M, V>,
    /// Keys and values side by side, from the encoder's output.
    pub(crate) source: Linear<M, V>,
    pub(crate) scores: Attention<V>,
    pub(crate) output: Linear<M, V>,
}

pub(crate) struct FeedForward<M, V> {
    /// Plain or gated.
    pub(crate) up: Linear<M, V>,
    pub(crate) activation: Activation,
    pub(crate) down: Linear<M, V>,
}

pub(crate) struct Linear<M, V> {
    pub(crate) weights: M,
    pub(crate) bias: Option<V>,
}

impl<M, V> Network<M, V> {
    pub(crate) fn stacks(&self) -> impl Iterator<Item = &Stack<M, V>> {
        self.encoder.iter().chain([&self.decoder])
    }
}
