//! Self-attention and cross-attention.

use penstock_ops::{Attention, Heads, Norm};

use super::heads::{NormSpan, OutputGate, QueryScale};
use super::indexer::Indexer;
use super::slots::Linear;

pub struct SelfAttention<M, V> {
    /// The fused QKV projection.
    pub input: Linear<M, V>,
    /// The index of an earlier layer whose keys and values this one reads (KV sharing). `input` then gives only queries.
    pub kv_from: Option<usize>,
    /// With latent attention, `input` gives only the latent and the RoPE key.
    pub latent: Option<Box<Latent<M, V>>>,
    /// The QK-norm: one for the query heads and one for the key heads, applied before RoPE.
    pub head_norms: Option<[Norm<V>; 2]>,
    pub norm_span: NormSpan,
    /// It normalizes each value head.
    pub value_norm: Option<Norm<V>>,
    pub query_scale: Option<QueryScale>,
    pub gate: Option<OutputGate<M, V>>,
    /// With one, attention is sparse.
    pub indexer: Option<Indexer<M, V>>,
    /// An index into the stack's rotaries.
    pub rotary: Option<usize>,
    pub scores: Attention<V>,
    pub side: Option<Box<SideKeys<M, V>>>,
    pub output: Linear<M, V>,
}

impl<M, V> SelfAttention<M, V> {
    pub fn new(input: Linear<M, V>, scores: Attention<V>, output: Linear<M, V>) -> Self {
        Self {
            input,
            kv_from: None,
            latent: None,
            head_norms: None,
            norm_span: NormSpan::Head,
            value_norm: None,
            query_scale: None,
            gate: None,
            indexer: None,
            rotary: None,
            scores,
            side: None,
            output,
        }
    }

    /// The matrices that each token goes through.
    pub fn matrices(&self) -> impl Iterator<Item = &M> {
        let linears = [&self.input, &self.output].into_iter().chain(self.gate.as_ref().map(|gate| &gate.linear));
        let linears = linears.chain(self.indexer.iter().flat_map(|indexer| [&indexer.queries, &indexer.keys]));
        linears.map(|linear| &linear.weights).chain(self.latent.iter().flat_map(|latent| latent.matrices()))
    }

    pub fn heads(&self) -> Heads {
        self.scores.heads
    }
}

/// Multi-head latent attention (MLA). Each head's keys and values are projections of one latent, which is all that is
/// cached beside one RoPE key. Those projections are *absorbed*: a head's query is taken to the latent's space, and the
/// weighted sum of the latents is taken back. That makes it multi-query attention over the latents.
pub struct Latent<M, V> {
    pub query_rank: Option<QueryRank<M, V>>,
    /// Each head has the part that RoPE leaves alone, and then the part that it rotates.
    pub queries: Linear<M, V>,
    /// It normalizes the latent.
    pub norm: Norm<V>,
    /// For each head, the transposed projection from the latent to the key.
    pub keys: Vec<M>,
    /// For each head, the projection from the latent to the value.
    pub values: Vec<M>,
}

/// A projection to a lower rank and its norm, which the queries are projected from.
pub struct QueryRank<M, V> {
    pub rank: usize,
    pub linear: Linear<M, V>,
    pub norm: Norm<V>,
}

impl<M, V> Latent<M, V> {
    fn matrices(&self) -> impl Iterator<Item = &M> {
        let linears = self.query_rank.iter().map(|it| &it.linear).chain([&self.queries]);
        linears.map(|linear| &linear.weights).chain(&self.keys).chain(&self.values)
    }
}

/// More keys for a self-attention's queries, which share one softmax with the sequence's own.
pub struct SideKeys<M, V> {
    pub origin: SideOrigin<M, V>,
    pub scores: Attention<V>,
}

pub enum SideOrigin<M, V> {
    /// T5Gemma 2's merged attention: this fused KV projection of the encoder's output. The keys take the layer's QK-norm,
    /// and no RoPE.
    Source(Linear<M, V>),
    /// LongT5's transient global tokens. Each is the `norm` of the sum of a `block` of the sublayer's inputs, and is
    /// projected like them. Tokens after the last whole block join that one.
    Globals { block: usize, norm: Norm<V> },
}

pub struct CrossAttention<M, V> {
    pub queries: Linear<M, V>,
    /// The fused KV projection of the encoder's output.
    pub source: Linear<M, V>,
    pub scores: Attention<V>,
    pub output: Linear<M, V>,
}
