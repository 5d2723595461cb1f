//! How much a step and the pools may hold.

use penstock_protocol::{CacheLayout, CacheSize, ImageLimits};

use crate::state_pool::beam_slots;

#[derive(Clone, Debug)]
pub struct Limits {
    pub layout: CacheLayout,
    pub blocks: usize,
    /// The slots for recurrent state. A model has none unless it has recurrent layers.
    pub slots: usize,
    pub slot_bytes: usize,
    /// The token budget of a step, for prompts, images, sources and pooling inputs. Decode tokens come on top of it.
    pub prefill_tokens: usize,
    /// Sequences running at once, counting every beam and choice.
    pub sequences: usize,
    /// Requests running at once.
    pub requests: usize,
    /// It is `None` for a model that reads no images.
    pub images: Option<ImageLimits>,
}

impl Limits {
    pub fn cache_size(&self) -> CacheSize {
        CacheSize { blocks: self.blocks, slots: self.slots }
    }

    /// Whether there are enough state slots for a search with this many beams.
    pub fn has_slots_for(&self, beams: usize) -> bool {
        self.slots == 0 || beam_slots(beams) <= self.slots
    }

    /// The longest output that the pool can hold for a request running alone. A longer one could never end.
    pub fn longest_output(&self, source: usize, prompt: usize, beams: usize) -> usize {
        let size = self.layout.block_tokens;
        let blocks = self.blocks.saturating_sub(self.layout.source_blocks(source));
        if !self.has_slots_for(beams) {
            return 0;
        }
        // The last token is never computed, so it needs no place.
        if beams == 1 {
            return (self.layout.longest_sequence(blocks, self.prefill_tokens) + 1).saturating_sub(prompt);
        }
        // Beams that resume after a preemption take all their blocks at once, even in a sliding window's group.
        let per_group = blocks / self.layout.groups.len();
        let shared = prompt.saturating_sub(1) / size;
        let per_beam = per_group.saturating_sub(shared) / beams;
        if per_beam == 0 { 0 } else { (shared + per_beam) * size + 1 - prompt }
    }
}
