//! What a checked model needs of a device that it shares.

use penstock_model::ModelKind;

use super::division::{Needs, highest};
use super::owner::Lendable;
use crate::cli::models::ModelSettings;
use crate::limits::derive;
use crate::load::Plan;

/// What a model's tokenizer and processes take of the host's memory, beside the weights.
const HOST_OVERHEAD: usize = 64 << 20;
/// What a process takes of a GPU for its CUDA context, and again for the activations of its largest step. Neither is
/// counted as more than a thirty-second of a small GPU.
const GPU_OVERHEAD: usize = 1 << 30;

pub fn needs(plan: &mut Plan, settings: &ModelSettings) -> Needs {
    let (flags, stays_loaded) = (&settings.engine.limits, settings.served.stays_loaded());
    let (memory, on_gpu, capacity) = (plan.machine.memory, plan.on_gpu(), &mut plan.capacity);
    let spare = capacity.spare_bytes;
    let too_little = highest(spare, |bytes| {
        capacity.spare_bytes = bytes;
        derive(flags, capacity).is_err()
    });
    capacity.spare_bytes = spare;
    let (weights, least) = (memory - spare, too_little.map_or(0, |bytes| bytes + 1));
    let is_sized = flags.max_batch_total_tokens.is_some() || capacity.kind == ModelKind::Pooling;

    let (overhead, least_share, wanted_share) = if !on_gpu {
        let batch = &plan.validator.batch;
        let cache = batch.blocks.saturating_mul(capacity.block_bytes) + batch.slots * capacity.slot_bytes;
        // The memory plan leaves a quarter of the spare memory to a step's activations.
        let wanted = cache + cache.div_ceil(3);
        // The limit on a prompt may have made the largest tile smaller.
        let tiles =
            batch.images.zip(capacity.images).map(|(own, most)| own.most_rows() as f64 / most.most_rows() as f64);
        let tower = (capacity.tower_bytes as f64 * tiles.unwrap_or(0.0)) as usize;
        (HOST_OVERHEAD + tower, if is_sized { wanted } else { least.min(wanted) }, wanted)
    } else if settings.has_own_fraction {
        (0, spare, spare)
    } else {
        let overhead = GPU_OVERHEAD.min(memory / 32);
        let least = least + overhead;
        (overhead, least, if is_sized && capacity.slot_bytes == 0 { least } else { spare.max(least) })
    };
    Needs { fixed: weights + overhead, least_share, wanted_share, stays_loaded }
}

/// The KV cache of a model that generates on the CPU.
pub fn lendable(plan: &Plan) -> Option<Lendable> {
    let (block_bytes, share) = (plan.capacity.block_bytes, plan.validator.batch.blocks);
    let is_lendable = !plan.on_gpu() && plan.capacity.kind != ModelKind::Pooling;
    is_lendable.then_some(Lendable { block_bytes, share, most: plan.most_blocks(), recalled: None })
}
