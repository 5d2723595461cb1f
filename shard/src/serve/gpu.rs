//! Starts a worker on a GPU, and measures the memory that its largest step leaves for the KV cache.

use indicatif::HumanBytes;
use penstock_kernels::cuda::{Cuda, Memory, Options};
use penstock_model::Model;
use penstock_protocol::{FreeMemory, GpuSetup, LoadError, Setup};

use super::setup::{load_error, open_models, shared_file};
use crate::Worker;

/// CUDA graphs, and the kernels and buffers that NVIDIA's libraries load at their first use, are allocated after the KV
/// cache. They are left this much, or a sixteenth of a small GPU, whatever the memory fraction.
const RESERVE_BYTES: usize = 2 << 30;
/// An integrated GPU also leaves the host this fraction (one in so many) of its memory, for the router and page cache.
const HOST_PART: usize = 8;

pub(super) fn warm_up(setup: &Setup, gpu: &GpuSetup) -> Result<(Worker<Cuda>, FreeMemory), LoadError> {
    let rank = setup.peers.as_ref().map(|peers| peers.rank);
    let card = rank.unwrap_or(0);
    let options = Options { card, batch_invariant: gpu.batch_invariant, graphs: gpu.graphs, sanitized: false };
    let mut cuda = Cuda::new(options).map_err(load_error)?;
    let at_first = cuda.memory().map_err(load_error)?;
    if let Some(peers) = &setup.peers {
        cuda = cuda.with_nccl(&shared_file(peers)?, peers.rank, peers.ranks).map_err(load_error)?;
        // Leaving NCCL waits for the other ranks, and they may be waiting for this one. It must be able to fail alone.
        std::mem::forget(cuda.clone());
    }
    let allowance = allowance(&at_first, gpu.memory_fraction);
    let spare = || cuda.memory().map(|now| allowance.saturating_sub(at_first.free.saturating_sub(now.free)));

    let ((model, draft), free) = (open_models(setup)?, spare().map_err(load_error)?);
    let (model, draft) = (model.on_gpu(), draft.map(Model::on_gpu));
    let weights = model.weight_bytes() + draft.as_ref().map_or(0, Model::weight_bytes);
    if weights > free {
        let [weights, free] = [weights, free].map(|bytes| HumanBytes(bytes as u64));
        return Err(LoadError::new(
            format!("the weights take {weights} of GPU {card} in {}, and {free} is free for them", model.dtype_name()),
            format!(
                "Free the GPU of other programs, or raise --num-shard or --cuda-memory-fraction. {}",
                model.how_to_shrink()
            ),
        ));
    }
    let mut worker = Worker::new(cuda.clone(), &model, draft.as_ref(), setup.size, rank).map_err(load_error)?;
    worker.warm_up(gpu.largest_step).map_err(load_error)?;
    let (block_bytes, slot_bytes) = (worker.block_bytes(Cuda::block_bytes), worker.slot_bytes());
    Ok((worker, FreeMemory { card: cuda.describe(), bytes: spare().map_err(load_error)?, block_bytes, slot_bytes }))
}

/// The memory that a shard may take in all, given the GPU's state before the shard allocated anything.
fn allowance(&Memory { free, total, is_integrated }: &Memory, fraction: f64) -> usize {
    let reserve = RESERVE_BYTES.min(total / 16) + if is_integrated { total / HOST_PART } else { 0 };
    free.saturating_sub(reserve).min((total as f64 * fraction) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_keeps_to_its_fraction_and_always_leaves_a_reserve() {
        let gibibytes = |free: usize, total: usize, fraction| {
            allowance(&Memory { free: free << 30, total: total << 30, is_integrated: false }, fraction) >> 30
        };
        assert_eq!([gibibytes(80, 80, 0.5), gibibytes(80, 80, 1.0), gibibytes(16, 16, 1.0)], [40, 78, 15]);
        assert_eq!([gibibytes(50, 80, 0.5), gibibytes(30, 80, 0.5), gibibytes(1, 80, 0.5)], [40, 28, 0]);
        assert_eq!(allowance(&Memory { free: 120 << 30, total: 128 << 30, is_integrated: true }, 0.9) >> 30, 102);
    }
}
