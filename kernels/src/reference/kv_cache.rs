//! The paged KV cache, in which reading what was never stored panics.

use std::collections::HashMap;

use crate::{CacheSlot, KvCacheShape};

pub struct KvCache {
    pub(super) shape: KvCacheShape,
    /// What each block holds: for each slot and offset, the key heads and then the value heads.
    pub(super) blocks: HashMap<usize, HashMap<(CacheSlot, usize), Vec<f32>>>,
}
