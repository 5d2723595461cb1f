//! The settings of a recurrent layer's operations: a short convolution, a scan and a gated norm.

use crate::layer::Activation;

/// The most key values in a head of a scan. A GPU keeps a column of the state in the registers of a few threads.
pub const MAX_KEY_DIM: usize = 512;

/// The most earlier positions that a convolution reaches.
pub const MAX_HISTORY: usize = 64;

/// A causal depthwise convolution over the first `channels` values of each row. Its state is the inputs of the last
/// [`Convolution::history`] positions.
pub struct Convolution<V> {
    pub channels: usize,
    /// The kernel size.
    pub taps: usize,
    /// The distance between the positions that neighbouring taps read.
    pub dilation: usize,
    /// `[taps, channels]`. The last tap reads the row's own position.
    pub weights: V,
    pub bias: Option<V>,
    pub activation: Activation,
    /// Whether the channels are followed by as many gates for the input and then as many for the output, as in LFM2.
    pub gated: bool,
}

impl<V> Convolution<V> {
    pub fn history(&self) -> usize {
        (self.taps - 1) * self.dilation
    }

    pub fn state_len(&self) -> usize {
        self.history() * self.channels
    }

    /// How many of a row's values it reads.
    pub fn inputs(&self) -> usize {
        if self.gated { 3 * self.channels } else { self.channels }
    }
}

/// The heads of a scan. A row has the queries of the key heads, then their keys, then the values. Mamba-2 calls these
/// C, B and x, its key heads groups, and `key_dim` the state size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanHeads {
    pub key_heads: usize,
    /// A multiple of `key_heads`. Neighbours share a key head.
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl ScanHeads {
    pub fn keys(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn values(self) -> usize {
        self.value_heads * self.value_dim
    }

    pub fn width(self) -> usize {
        2 * self.keys() + self.values()
    }

    pub fn state_len(self) -> usize {
        self.key_dim * self.values()
    }

    pub fn key_head_of(self, value_head: usize) -> usize {
        value_head * self.key_heads / self.value_heads
    }
}

/// A linear recurrence on a state `S` of `[key_dim, value_dim]` for each value head. Each token has a time step
/// `Δ = softplus(dt + dt_bias)`, multiplies `S` by `exp(-Δ · exp(a_log))`, writes to it by the rule, and reads `qᵀS`.
pub struct Scan<V> {
    pub heads: ScanHeads,
    /// These two have a value for each value head.
    pub a_log: V,
    pub dt_bias: V,
    pub rule: ScanRule<V>,
}

pub enum ScanRule<V> {
    /// The gated delta rule, `S += k · sigmoid(b) · (v - kᵀS)`. Queries and keys are L2-normalized, and the queries
    /// are divided by `√key_dim`.
    Delta,
    /// Mamba-2's selective scan, `S += k · Δ · v`. The output gains `skip · v`, and `Δ` is clamped to `dt_limits`.
    Mamba { skip: V, dt_limits: [f32; 2] },
}

impl<V> Scan<V> {
    /// It is added to the sum of squares in the delta rule's L2 norm.
    pub const L2_EPS: f32 = 1e-6;

    /// The width of a row of time steps: each value head's `dt` and then, for the delta rule, each one's `b`.
    pub fn steps(&self) -> usize {
        self.heads.value_heads * if matches!(self.rule, ScanRule::Delta) { 2 } else { 1 }
    }
}

/// An RMSNorm of each group of a row's values, and a product with an activated gate.
pub struct GatedNorm<V> {
    /// It is as wide as the row.
    pub weight: V,
    pub group_size: usize,
    pub eps: f32,
    /// Where the gates start in their rows.
    pub first_gate: usize,
    pub activation: Activation,
    /// Whether the norm comes after the gate, as in Mamba-2, or before it, as in a delta net.
    pub gates_first: bool,
    /// It is set if the row is all or part of one group, and some groups are split over tensor-parallel shards.
    pub split: Option<SplitGroup>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SplitGroup {
    pub index: usize,
    /// The number of groups on all shards together.
    pub of: usize,
}
