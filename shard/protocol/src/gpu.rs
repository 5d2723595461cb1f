//! What more it takes to start a shard on a GPU, where the pool gets the memory that a warm-up leaves.

use serde::{Deserialize, Serialize};

/// It comes with a [`Setup`](crate::Setup), whose blocks are only for the warm-up. A shard's card is that of its rank.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuSetup {
    pub batch_invariant: bool,
    pub graphs: bool,
    /// The share of the card's memory that the shard may take.
    pub memory_fraction: f64,
    pub largest_step: LargestStep,
}

/// The most that one step can hold.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LargestStep {
    pub sequences: usize,
    /// Decoder tokens beyond one for each sequence.
    pub prefill_tokens: usize,
    /// Of all its sources together.
    pub source_tokens: usize,
    /// The longest decoder sequence.
    pub length: usize,
    /// The longest source.
    pub source_length: usize,
    /// The likeliest tokens reported for one position.
    pub top: usize,
}

/// What a warm shard has left for its part of the pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FreeMemory {
    /// The card and the versions of its libraries, for the log.
    pub card: String,
    pub bytes: usize,
    pub block_bytes: usize,
}

/// The same for every shard.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PoolSize {
    pub blocks: usize,
}
