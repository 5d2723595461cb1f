//! Self-attention and cross-attention.

use penstock_ops::{Attention, Heads, Norm};

use super::heads::{NormSpan, OutputGate, QueryScale};
use super::slots::Linear;

pub struct SelfAttention<M, V> {
    /// The fused QKV projection.
    pub input: Linear<M, V>,
    /// The index of an earlier layer whose keys and values this one reads (KV sharing). `input` then gives only queries.
    pub kv_from: Option<usize>,
    /// The QK-norm: one for the query heads and one for the key heads, applied before RoPE.
    pub head_norms: Option<[Norm<V>; 2]>,
    pub norm_span: NormSpan,
    /// It normalizes each value head.
    pub value_norm: Option<Norm<V>>,
    pub query_scale: Option<QueryScale>,
    pub gate: Option<OutputGate<M, V>>,
    /// An index into the stack's rotaries.
    pub rotary: Option<usize>,
    pub scores: Attention<V>,
    pub output: Linear<M, V>,
}

impl<M, V> SelfAttention<M, V> {
    pub fn new(input: Linear<M, V>, scores: Attention<V>, output: Linear<M, V>) -> Self {
        Self {
            input,
            kv_from: None,
            head_norms: None,
            norm_span: NormSpan::Head,
            value_norm: None,
            query_scale: None,
            gate: None,
            rotary: None,
            scores,
            output,
        }
    }

    pub fn projections(&self) -> impl Iterator<Item = &Linear<M, V>> {
        [&self.input, &self.output].into_iter().chain(self.gate.as_ref().map(|gate| &gate.linear))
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
