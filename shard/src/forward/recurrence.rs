//! What recurrent layers need on the device: the state cache, and some activations of their own.

use penstock_kernels::{Backend, Result, StateCacheShape};
use penstock_model::spec::{MatrixSlot, Scanner, Stack, VectorSlot};

pub(super) struct Recurrence<B: Backend> {
    pub(super) cache: B::StateCache,
    /// The layers' states follow each other in a slot.
    pub(super) slot_len: usize,
    /// A scan's time steps, and then the squares of a norm whose groups are split over the shards.
    pub(super) narrow: B::Buffer,
    pub(super) scanned: B::Buffer,
}

impl<B: Backend> Recurrence<B> {
    /// Its cache has no slots yet. A stack without state needs none of it.
    pub(super) fn new(backend: &B, stack: &Stack<MatrixSlot, VectorSlot>, rows: usize) -> Result<Option<Self>> {
        if stack.recurrents().next().is_none() && stack.other_convolutions().next().is_none() {
            return Ok(None);
        }
        let buffer = |width: fn(&Scanner<MatrixSlot, VectorSlot>) -> usize| {
            backend.buffer(rows, stack.recurrents().flat_map(|layer| &layer.scanner).map(width).fold(1, usize::max))
        };
        let others = stack.other_convolutions().map(|convolution| convolution.state_len());
        let slot_len = stack.recurrents().map(|layer| layer.state_len()).chain(others).sum();
        Ok(Some(Self {
            cache: backend.state_cache(StateCacheShape { slots: 0, slot_len })?,
            slot_len,
            narrow: buffer(|scanner| scanner.scan.steps().max(scanner.norm.split.map_or(0, |split| split.of)))?,
            scanned: buffer(|scanner| scanner.scan.heads.values())?,
        }))
    }

    pub(super) fn replace_cache(&mut self, backend: &B, slots: usize) -> Result<()> {
        self.cache = backend.state_cache(StateCacheShape { slots, slot_len: self.slot_len })?;
        Ok(())
    }
}
