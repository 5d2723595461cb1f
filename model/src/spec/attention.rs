//! Self-attention and cross-attention.

use penstock_ops::{Attention, Norm};

use super::slots::Linear;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub num_heads: usize,
    /// Fewer than `num_heads` under grouped-query attention (GQA).
    pub num_kv_heads: usize,
    pub head_dim: usize,
}

pub struct SelfAttention<M, V> {
    /// The fused QKV projection.
    pub input: Linear<M, V>,
    /// The QK-norm: one for the query heads and one for the key heads, applied before RoPE.
    pub head_norms: Option<[Norm<V>; 2]>,
    /// An index into the stack's rotaries.
    pub rotary: Option<usize>,
    pub scores: Attention<V>,
    pub output: Linear<M, V>,
}

impl<M, V> SelfAttention<M, V> {
    pub fn new(input: Linear<M, V>, scores: Attention<V>, output: Linear<M, V>) -> Self {
        Self { input, head_norms: None, rotary: None, scores, output }
    }
}

pub struct CrossAttention<M, V> {
    pub queries: Linear<M, V>,
    /// The fused KV projection of the encoder's output.
    pub source: Linear<M, V>,
    pub scores: Attention<V>,
    pub output: Linear<M, V>,
}
