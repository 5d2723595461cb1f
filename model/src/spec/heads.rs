//! What some families do to their heads before and after attention.

use penstock_ops::Activation;

use super::slots::Linear;

/// What one QK-norm takes the mean square of.
#[derive(Clone, Copy, PartialEq)]
pub enum NormSpan {
    Head,
    /// All the query heads, or all the key heads, as in OLMo 2.
    Projection,
    /// The same, where shards hold parts of them. Each factor turns this shard's sum of squares, of the queries and of
    /// the keys, into its share of the mean. Shards that hold the same KV head divide its share between them.
    AcrossShards([f32; 2]),
}

/// Llama 4's attention temperature, which scales the queries up as the position grows.
#[derive(Clone, Copy, PartialEq)]
pub struct QueryScale {
    pub beta: f32,
    /// The scale is the same for this many positions in a row.
    pub period: u32,
    /// It is added to the position.
    pub offset: u32,
}

impl QueryScale {
    pub fn at(self, position: u32) -> f32 {
        1.0 + self.beta * (((position + self.offset) / self.period) as f32).ln_1p()
    }
}

/// It multiplies attention's output before the output projection.
pub struct OutputGate<M, V> {
    /// It reads the sublayer's input.
    pub linear: Linear<M, V>,
    /// Whether it has one output for each head, and not one for each value.
    pub by_head: bool,
    pub activation: Activation,
}
