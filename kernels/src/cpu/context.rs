//! What packing weights and multiplying by them need of the back end.

use std::cell::{Cell, RefCell};

use super::memory::{Arena, Scratch};
use super::simd::Isa;
use super::thread_pool::ThreadPool;

pub(crate) struct Context {
    pub(super) isa: Isa,
    pub(super) pool: ThreadPool,
    pub(super) weights: RefCell<Arena>,
    pub(super) packed_activations: RefCell<Scratch>,
    /// The rows that LoRAs have shrunk, and the largest rank of any LoRA.
    pub(super) shrunk: RefCell<Scratch>,
    pub(super) most_rank: Cell<usize>,
}
