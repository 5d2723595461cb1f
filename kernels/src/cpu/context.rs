//! What packing weights and multiplying by them need of the back end.

use std::cell::{Cell, RefCell};

use super::memory::{Arena, Scratch};
use super::simd::Isa;
use super::thread_pool::ThreadPool;
use crate::Result;

pub(crate) struct Context {
    pub(super) isa: Isa,
    pub(super) pool: ThreadPool,
    pub(super) weights: RefCell<Arena>,
    pub(super) packed_activations: RefCell<Scratch>,
    /// The rows that LoRAs have shrunk, and the largest rank of any LoRA.
    pub(super) shrunk: RefCell<Scratch>,
    pub(super) most_rank: Cell<usize>,
}

impl Context {
    pub(super) fn new(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self {
            isa,
            pool: ThreadPool::new(threads)?,
            weights: RefCell::default(),
            packed_activations: RefCell::default(),
            shrunk: RefCell::default(),
            most_rank: Cell::default(),
        })
    }
}
