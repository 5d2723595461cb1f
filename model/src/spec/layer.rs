//! A layer, and how its sublayers join the residual stream.

use penstock_ops::{Attention, Norm};

use super::attention::{CrossAttention, SelfAttention, SideKeys, SideOrigin};
use super::feed_forward::FeedForward;
use super::recurrent::Recurrent;
use super::slots::{Linear, Scalar};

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

    pub fn side_keys(&self) -> Option<&SideKeys<M, V>> {
        self.attention()?.side.as_deref()
    }

    /// How it scores the keys that are not of its own tokens, in cross-attention or as side keys.
    pub fn other_scores(&self) -> Option<&Attention<V>> {
        self.cross_attention.as_ref().map(|cross| &cross.body.scores).or(self.side_keys().map(|side| &side.scores))
    }

    /// The projection of the encoder's output to this layer's keys and values.
    pub fn source_projection(&self) -> Option<&Linear<M, V>> {
        match self.side_keys() {
            Some(SideKeys { origin: SideOrigin::Source(linear), .. }) => Some(linear),
            _ => self.cross_attention.as_ref().map(|cross| &cross.body.source),
        }
    }

    /// How many tokens make one global token, if it has those.
    pub fn global_block(&self) -> Option<usize> {
        if let SideOrigin::Globals { block, .. } = self.side_keys()?.origin { Some(block) } else { None }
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
