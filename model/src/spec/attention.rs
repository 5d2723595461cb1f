//! Self-attention and cross-attention.

use penstock_ops::{Attention, Heads, Norm};

use super::slots::Linear;

pub struct SelfAttention<M, V> {
    /// The fused QKV projection.
    pub input: Linear<M, V>,
    /// The index of an earlier layer whose keys and values this one reads (KV sharing). `input` then gives only queries.
    pub kv_from: Option<usize>,
    /// The QK-norm: one for the query heads and one for the key heads, applied before RoPE.
    pub head_norms: Option<[Norm<V>; 2]>,
    /// An index into the stack's rotaries.
    pub rotary: Option<usize>,
    pub scores: Attention<V>,
    pub output: Linear<M, V>,
}

impl<M, V> SelfAttention<M, V> {
    pub fn new(input: Linear<M, V>, scores: Attention<V>, output: Linear<M, V>) -> Self {
        Self { input, kv_from: None, head_norms: None, rotary: None, scores, output }
    }

    pub fn heads(&self) -> Heads {
        self.scores.heads
    }
}

pub struct CrossAttention<M, V> {
    pub queries: Linear<M, V>,
    /// The fused KV projection of the encoder's output.
    pub source: Linear<M, V>,
    pub scores: Attention<V>,
    pub output: Linear<M, V>,
}
