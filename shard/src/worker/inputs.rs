//! What one forward pass is given. Each pass refills it, so that its allocations are reused.

use crate::forward::Rows;
use crate::sampling::SamplingBatch;

#[derive(Default)]
pub(super) struct PassInputs {
    pub(super) rows: Rows,
    /// The rows whose logits are needed.
    pub(super) wanted: Vec<u32>,
    pub(super) batch: SamplingBatch,
}
