//! A shard on a GPU. It warms up, reports the memory that is left, takes its pool, and keeps two steps in flight.

use std::io;

use indicatif::HumanBytes;
use penstock_kernels::cuda::{Cuda, Memory, Options};
use penstock_model::Model;
use penstock_protocol::{Extras, FreeMemory, GpuSetup, LoadError, PoolSize, Ready, Setup, Step};

use super::{Link, Loaded, answer_passages, begin, finish, load_error, open_models, shared_file};

/// Graphs, and the kernels and buffers that NVIDIA's libraries load at their first use, come after the pool. They are
/// left this much, or a sixteenth of a small card, whatever the fraction.
const RESERVE_BYTES: usize = 2 << 30;
/// Of an integrated GPU's memory, the host is left one part in so many besides, for the router and the page cache.
const HOST_PART: usize = 8;

pub(super) fn converse(link: &mut Link) -> io::Result<()> {
    let (setup, extras, gpu): (Setup, Extras, GpuSetup) = link.receive()?;
    let warm = warm_up(&setup, &extras, gpu);
    link.send(&warm.as_ref().map(|(_, room)| room))?;
    let Ok((loaded, _)) = warm else { return Ok(()) };

    let (PoolSize { blocks }, ready) = (link.receive()?, Ready { kernels: "cuda".into() });
    let mut worker = match loaded {
        Loaded::Generator(worker) => *worker,
        Loaded::Encoder(encoder) => {
            link.send(&Ok::<_, LoadError>(ready))?;
            return answer_passages(*encoder, link);
        }
    };
    let ready = worker.replace_cache(blocks).map(|()| ready).map_err(load_error);
    link.send(&ready)?;
    while ready.is_ok() {
        let step: Step = link.receive()?;
        if step.is_empty() { finish(&mut worker, link) } else { begin(&mut worker, step, link) }?;
    }
    Ok(())
}

fn warm_up(setup: &Setup, extras: &Extras, gpu: GpuSetup) -> Result<(Loaded<Cuda>, FreeMemory), LoadError> {
    let card = setup.peers.as_ref().map_or(0, |peers| peers.rank);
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

    let ((model, draft), free) = (open_models(setup, extras)?, spare().map_err(load_error)?);
    let (model, draft) = (model.on_gpu(), draft.map(Model::on_gpu));
    let weights = model.weight_bytes() + draft.as_ref().map_or(0, Model::weight_bytes);
    if weights > free {
        let [weights, free] = [weights, free].map(|bytes| HumanBytes(bytes as u64));
        return Err(LoadError::new(
            format!("the weights take {weights} of GPU {card} in {}, and {free} is free for them", model.held_as()),
            "Free the GPU of other programs, or raise --num-shard or --cuda-memory-fraction. A 16-bit --dtype halves \
             float32 weights, and --quantize shrinks any.",
        ));
    }
    let (mut loaded, size) = (Loaded::new(cuda.clone(), &model, draft.as_ref(), setup)?, gpu.largest_step);
    let block_bytes = match &mut loaded {
        Loaded::Generator(worker) => worker.rehearse(size).map(|()| worker.block_bytes(Cuda::block_bytes)),
        // It takes no pool, so any size will do.
        Loaded::Encoder(encoder) => encoder.rehearse(size.source_tokens, size.source_length).map(|()| 1),
    };
    let block_bytes = block_bytes.map_err(load_error)?;
    Ok((loaded, FreeMemory { card: cuda.describe(), bytes: spare().map_err(load_error)?, block_bytes }))
}

/// What a shard may take in all, of a card that it finds like this.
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
