//! The unit that the KV cache is paged in.

/// Positions in one block of the paged KV cache.
pub const BLOCK_TOKENS: usize = 16;
