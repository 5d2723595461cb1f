//! The server's limits, from the flags and from the model's memory plan.

use std::num::NonZeroUsize;

use penstock_model::{Capacity, ModelKind, RequestedLimits};
use penstock_protocol::LoadError;
use penstock_router::service::RequestLimits;
use penstock_scheduler::Limits as BatchLimits;

use crate::cli::flags::LimitFlags;

/// The default number of prompts in one request.
const PROMPTS: usize = 128;
/// The default number of texts in one request to a pooling model, as in OpenAI's API.
const POOLED_TEXTS: usize = 2048;
/// A step has at most this many sequences, counting beams and choices.
const MAX_SEQUENCES: usize = 1024;

pub fn derive(flags: &LimitFlags, capacity: &Capacity) -> Result<(RequestLimits, BatchLimits), LoadError> {
    let plan = capacity.plan(RequestedLimits {
        input_tokens: flags.max_input_tokens.or(flags.max_input_length).map(NonZeroUsize::get),
        total_tokens: flags.max_total_tokens.map(NonZeroUsize::get),
        cache_tokens: flags.max_batch_total_tokens.map(NonZeroUsize::get),
        prefill_tokens: flags.max_batch_prefill_tokens.map(NonZeroUsize::get),
    })?;
    let pools = capacity.kind == ModelKind::Pooling;
    let requests = RequestLimits {
        concurrent_requests: flags
            .max_concurrent_requests
            .map_or(capacity.defaults.concurrent_requests, NonZeroUsize::get),
        input_tokens: plan.input_tokens,
        total_tokens: plan.total_tokens,
        choices: flags.max_best_of.get().min(MAX_SEQUENCES as u32),
        beams: flags.max_beams.get().min(MAX_SEQUENCES),
        stop_sequences: flags.max_stop_sequences,
        top_tokens: flags.max_top_n_tokens,
        prompts: flags.max_client_batch_size.map_or(if pools { POOLED_TEXTS } else { PROMPTS }, NonZeroUsize::get),
    };
    let batch = BatchLimits {
        layout: capacity.layout.clone(),
        blocks: plan.blocks,
        slots: plan.slots,
        slot_bytes: capacity.slot_bytes,
        prefill_tokens: plan.prefill_tokens,
        // Each choice counts as a request, and each beam does not.
        sequences: if pools {
            1
        } else {
            requests.concurrent_requests.saturating_mul(requests.beams).min(MAX_SEQUENCES)
        },
        requests: flags.max_batch_size.filter(|_| !pools).map_or(usize::MAX, NonZeroUsize::get),
        images: plan.images,
    };
    Ok((requests, batch))
}
