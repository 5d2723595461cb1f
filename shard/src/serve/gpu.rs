//! Starts a worker on a GPU, and measures the memory that its largest step leaves for the KV cache.

use indicatif::HumanBytes;
use penstock_kernels::cuda::{Cuda, Memory, Options};
use penstock_model::Model;
use penstock_protocol::{CacheSize, FreeMemory, GpuSetup, LoadError, Setup};

use super::setup::{load_error, open_models, shared_file};
use crate::Worker;

/// CUDA graphs, and the kernels and buffers that NVIDIA's libraries load at their first use, are allocated after the KV
/// cache. They are left this much, or a sixteenth of a small GPU, whatever the memory fraction.
const RESERVE_BYTES: usize = 2 << 30;
/// An integrated GPU also leaves the host this fraction (one in so many) of its memory, for the router and page cache.
const HOST_PART: usize = 8;

/// A worker that has yet to get its KV cache.
pub(super) struct Warm {
    worker: Worker<Cuda>,
    cuda: Cuda,
    sequences: usize,
}

impl Warm {
    /// A CUDA graph names the cache's address, so the graphs are captured only now.
    pub(super) fn with_cache(mut self, size: CacheSize) -> Result<Worker<Cuda>, LoadError> {
        self.worker.replace_cache(size).map_err(load_error)?;
        self.cuda.capturing(|| self.worker.run_buckets(self.sequences)).map_err(load_error)?;
        Ok(self.worker)
    }
}

pub(super) fn warm_up(setup: &Setup, gpu: &GpuSetup) -> Result<(Warm, FreeMemory), LoadError> {
    let rank = setup.peers.as_ref().map(|peers| peers.rank);
    let card = rank.unwrap_or(0);
    let options = Options { card, batch_invariant: gpu.batch_invariant, graphs: gpu.graphs, sanitized: false };
    let mut cuda = Cuda::new(options).map_err(load_error)?;
    let workspace = cuda.memory().map_err(load_error)?.held;
    if let Some(peers) = &setup.peers {
        cuda = cuda.with_nccl(&shared_file(peers)?, peers.rank, peers.ranks).map_err(load_error)?;
        // Leaving NCCL waits for the other ranks, and they may be waiting for this one. It must be able to fail alone.
        std::mem::forget(cuda.clone());
    }
    let spare = || cuda.memory().map(|now| spare(&Memory { held: now.held - workspace, ..now }, gpu.memory_fraction));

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
    if let Some(vision) = setup.vision {
        worker.load_tower(&model, vision).and_then(|()| worker.warm_up_tower()).map_err(load_error)?;
    }
    worker.warm_up(gpu.largest_step).map_err(load_error)?;
    let (block_bytes, slot_bytes) = (worker.block_bytes(Cuda::block_bytes), worker.slot_bytes());
    let free = FreeMemory { card: cuda.describe(), bytes: spare().map_err(load_error)?, block_bytes, slot_bytes };
    Ok((Warm { worker, cuda, sequences: gpu.largest_step.sequences }, free))
}

/// The memory that a shard may still take. Only what it holds itself counts against its fraction, since another server
/// may be loading on the same GPU.
fn spare(&Memory { free, total, held, is_integrated }: &Memory, fraction: f64) -> usize {
    let reserve = RESERVE_BYTES.min(total / 16) + if is_integrated { total / HOST_PART } else { 0 };
    free.saturating_sub(reserve).min(((total as f64 * fraction) as usize).saturating_sub(held))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gibibytes(free: usize, total: usize, held: usize, fraction: f64) -> usize {
        spare(&Memory { free: free << 30, total: total << 30, held: held << 30, is_integrated: false }, fraction) >> 30
    }

    #[test]
    fn a_shard_keeps_to_its_fraction_and_always_leaves_a_reserve() {
        assert_eq!([gibibytes(80, 80, 0, 0.5), gibibytes(80, 80, 0, 1.0), gibibytes(16, 16, 0, 1.0)], [40, 78, 15]);
        assert_eq!([gibibytes(50, 80, 0, 0.5), gibibytes(30, 80, 0, 0.5), gibibytes(1, 80, 0, 0.5)], [40, 28, 0]);
        assert_eq!(spare(&Memory { free: 120 << 30, total: 128 << 30, held: 0, is_integrated: true }, 0.9) >> 30, 102);
    }

    #[test]
    fn what_another_process_allocates_meanwhile_is_not_taken_from_the_fraction() {
        assert_eq!([gibibytes(64, 80, 16, 0.5), gibibytes(34, 80, 16, 0.5), gibibytes(20, 80, 16, 0.5)], [24, 24, 18]);
        assert_eq!(gibibytes(30, 80, 50, 0.5), 0);
    }
}
