//! The indexer of sparse attention, which selects the groups of keys that each query reads.

use penstock_ops::{Convolution, Norm};

use super::slots::Linear;

/// Its sizes are its attention's [`SparseIndex`](penstock_ops::SparseIndex), and it takes its attention's RoPE.
pub struct Indexer<M, V> {
    pub queries: Linear<M, V>,
    pub num_heads: usize,
    pub query_norm: Norm<V>,
    /// It gives one head.
    pub keys: Linear<M, V>,
    /// A moving mean of the keys, which at a group's last position is the group's. As a convolution it keeps an
    /// unfinished group's keys in the recurrent state, where forks, snapshots and drafts are already seen to.
    pub pool: Convolution<V>,
    /// It normalizes the mean, which RoPE then rotates as the group's first position.
    pub key_norm: Norm<V>,
}
