//! The settings of a layer's operations, and the shape of the KV cache.

use std::ops::Range;

use crate::tensor::Dtype;

/// Positions in one block of the paged KV cache.
pub const BLOCK_TOKENS: usize = 16;

/// The largest attention head size (`head_dim`) that every back end serves.
pub const MAX_HEAD_SIZE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Identity,
    Relu,
    Silu,
    /// The exact form, by the error function.
    Gelu,
    GeluTanh,
    /// `cap · tanh(x / cap)`
    SoftCap(f32),
}

/// A row goes to the experts with the highest scores, and their weights are the scores' softmax.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub top_k: usize,
    /// Whether the softmax is over the top-k experts alone (`norm_topk_prob`).
    pub normalize: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// Subtracts the mean first.
    Layer,
}

pub struct Norm<V> {
    pub kind: NormKind,
    pub eps: f32,
    pub weight: V,
    pub bias: Option<V>,
}

/// Which two values of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// Value `i` with value `i + rotary_dim / 2`, as in GPT-NeoX and Llama.
    Neox,
    /// Adjacent values (interleaved), as in GPT-J.
    GptJ,
}

pub struct Attention<V> {
    /// The number of query heads. It is a multiple of the KV heads, which gives grouped-query attention (GQA), or
    /// multi-query attention (MQA) with one KV head.
    pub heads: usize,
    pub scale: f32,
    /// Scores become `cap · tanh(score / cap)`, before the bias.
    pub soft_cap: Option<f32>,
    pub bias: Option<RelativeBias<V>>,
    pub mask: Mask,
}

/// T5-style position biases: for each head, one for each distance (key minus query) in `-max_distance..=max_distance`.
/// Farther keys take the bias of the nearer end.
pub struct RelativeBias<V> {
    pub table: V,
    pub max_distance: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    Full,
    Causal,
    /// A causal sliding window of this many keys, the query's own included.
    Window(usize),
}

impl Mask {
    /// The keys that a query at `position` sees, out of `keys`.
    pub fn visible(self, position: usize, keys: usize) -> Range<usize> {
        let end = keys.min(position + 1);
        match self {
            Mask::Full => 0..keys,
            Mask::Causal => 0..end,
            Mask::Window(size) => end.saturating_sub(size)..end,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvCacheShape {
    pub blocks: usize,
    pub layers: usize,
    pub num_kv_heads: usize,
    pub head_size: usize,
    pub dtype: Dtype,
}

impl KvCacheShape {
    /// The bytes of one position's keys and values, without any padding that a back end adds.
    pub fn bytes_per_token(&self) -> usize {
        2 * self.layers * self.num_kv_heads * self.head_size * self.dtype.bytes()
    }
}
