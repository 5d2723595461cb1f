//! The feed-forward of a layer: one MLP, or a mixture of experts (MoE).

use penstock_ops::Routing;

use super::slots::Linear;

pub enum FeedForward<M, V> {
    Dense(Dense<M, V>),
    Moe(Moe<M, V>),
    /// The layer is only a mixer.
    Absent,
}

pub struct Dense<M, V> {
    /// The up projection, fused with the gate projection if there is one.
    pub up: Linear<M, V>,
    pub down: Linear<M, V>,
}

pub struct Moe<M, V> {
    /// It gives each expert a score for a token.
    pub router: Linear<M, V>,
    pub routing: Routing,
    /// Each expert's `up` and `down`.
    pub experts: Vec<[M; 2]>,
}
