//! What a job counts for when the server is shared.

use super::{Goal, Job, Start};
use crate::Limits;
use crate::block_pool::BlockHash;
use crate::kv_cache::KvCacheManager;
use crate::sequence::Sequence;
use crate::shares::WHOLE;

/// The shortest time slice, in output tokens.
const TIME_SLICE: usize = 16;
/// A job that has resumed generates this many tokens for each that it had to compute again, before its time slice ends.
const TOKENS_PER_RECOMPUTED: usize = 4;

impl Job {
    pub(crate) fn is_running(&self) -> bool {
        self.sequences[0].id.is_some()
    }

    /// The part that it takes of whatever it takes the most of (its dominant share), out of [`WHOLE`].
    pub(crate) fn size(&self, limits: &Limits) -> u64 {
        let part = |count: usize, of: usize| count as u64 * (WHOLE / of.max(1) as u64).max(1);
        let Limits { layout, blocks, slots, sequences, requests, .. } = limits;
        let places = (*sequences).min(*requests).min(if *slots > 0 { *slots } else { usize::MAX });
        // The choices of a request share its input, which counts for the first.
        let input = match &self.goal {
            Goal::Choices(choices) if choices.start > 0 => 0,
            _ => self.request.source_len() + self.request.prompt.len(),
        };
        let cache_tokens = blocks / layout.groups.len().max(1) * layout.block_tokens;
        part(self.width(), places).max(part(input + self.width() * self.output_len(), cache_tokens))
    }

    /// The tokens that a running job still needs from the token budget. A decode token needs none.
    pub(crate) fn prefill_left(&self) -> usize {
        self.sequences.iter().filter(|sequence| !self.images.only_decodes(sequence)).map(Sequence::uncomputed).sum()
    }

    /// The tokens that a waiting job claims. One that was preempted claims none, so that it resumes before others start.
    pub(crate) fn queued_tokens(&self) -> usize {
        if let Start::Queued { tokens } = self.start { tokens } else { 0 }
    }

    /// The hash of the block that a running job fills next, if all its tokens are known.
    pub(crate) fn next_block(&self, kv: &KvCacheManager) -> Option<BlockHash> {
        self.sequences[0].block_hash(self.sequences[0].computed / kv.layout.block_tokens)
    }

    /// Starts a time slice for a job that is admitted with so many tokens to `prefill`. It lasts until the job has
    /// generated at least as many, so that taking turns never spends most of the time on recomputing.
    pub(super) fn begin_time_slice(&mut self, prefill: usize) {
        let owed = if let Start::Queued { .. } = self.start { prefill } else { TOKENS_PER_RECOMPUTED * prefill };
        self.time_slice_end = self.output_len() + owed.max(TIME_SLICE).div_ceil(self.width());
    }

    pub(crate) fn has_had_time_slice(&self) -> bool {
        self.output_len() >= self.time_slice_end
    }
}
