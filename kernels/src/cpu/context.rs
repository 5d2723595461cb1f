//! What packing weights and multiplying by them need of the back end.

use std::cell::{Cell, RefCell};

use super::memory::{Arena, Scratch};
use super::simd::Isa;
use super::thread_pool::ThreadPool;
use crate::Result;

pub(crate) struct Context {
    pub(super) isa: Isa,
    pub(super) pool: ThreadPool,
    most_threads: usize,
    /// The pools of other sizes that it has used, whose threads sleep.
    other_pools: Vec<ThreadPool>,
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
            most_threads: threads,
            other_pools: Vec::new(),
            weights: RefCell::default(),
            packed_activations: RefCell::default(),
            shrunk: RefCell::default(),
            most_rank: Cell::default(),
        })
    }

    pub(super) fn use_threads(&mut self, part: f32) -> Result<()> {
        // A part such as a third may lie just below its true value.
        let threads = ((self.most_threads as f32 * part + 0.01) as usize).max(1);
        if threads != self.pool.threads() {
            let kept = self.other_pools.iter().position(|pool| pool.threads() == threads);
            let pool =
                kept.map_or_else(|| ThreadPool::new(threads), |place| Ok(self.other_pools.swap_remove(place)))?;
            self.other_pools.push(std::mem::replace(&mut self.pool, pool));
        }
        Ok(())
    }
}
