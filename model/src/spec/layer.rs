//! A layer, and how its sublayers join the residual stream.

use penstock_ops::Norm;

use super::attention::{CrossAttention, SelfAttention};
use super::feed_forward::FeedForward;
use super::recurrent::Recurrent;
use super::slots::Scalar;

/// Where a sublayer's norm sits, relative to the residual connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LayerLayout {
    /// `x + body(norm(x))`
    PreNorm,
    /// `norm(x + body(x))`
    PostNorm,
    /// `norm(x) + body(norm(x))`, which is an option of BLOOM's.
    NormedResidual,
    /// `x + attention(norm(x)) + feed_forward(norm(x))`
    ParallelResidual,
}

pub struct Layer<M, V> {
    pub mixer: Sublayer<Mixer<M, V>, V>,
    pub cross_attention: Option<Sublayer<CrossAttention<M, V>, V>>,
    pub feed_forward: Sublayer<FeedForward<M, V>, V>,
}

impl<M, V> Layer<M, V> {
    pub fn attention(&self) -> Option<&SelfAttention<M, V>> {
        match &self.mixer.body {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    pub fn attention_mut(&mut self) -> Option<&mut SelfAttention<M, V>> {
        match &mut self.mixer.body {
            Mixer::Attention(attention) => Some(attention),
            _ => None,
        }
    }

    pub fn recurrent(&self) -> Option<&Recurrent<M, V>> {
        if let Mixer::Recurrent(recurrent) = &self.mixer.body { Some(recurrent) } else { None }
    }
}

/// The sublayer through which a token sees the other tokens of its sequence.
pub enum Mixer<M, V> {
    Attention(SelfAttention<M, V>),
    Recurrent(Recurrent<M, V>),
    /// The layer is only a feed-forward.
    Absent,
}

pub struct Sublayer<Body, V> {
    pub norm: Option<Norm<V>>,
    pub body: Body,
    /// It normalizes the body's output before that is added to the residual stream, as in Gemma 2.
    pub output_norm: Option<Norm<V>>,
    /// It multiplies the residual stream once the output has been added, as in Gemma 4.
    pub stream_scale: Option<Scalar>,
}

impl<Body, V> Sublayer<Body, V> {
    pub fn new(norm: Norm<V>, body: Body) -> Self {
        Self { norm: Some(norm), body, output_norm: None, stream_scale: None }
    }
}
