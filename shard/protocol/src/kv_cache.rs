//! How a model uses the paged KV cache, and the state slots beside it.

use serde::{Deserialize, Serialize};

/// The number of a KV cache block. One pool of blocks serves all of a model's cache groups.
pub type Block = u32;

/// The number of a slot, which holds one sequence's state for all of a model's recurrent layers.
pub type StateSlot = u32;

/// How much a shard's cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheSize {
    pub blocks: usize,
    /// It is zero for a model without recurrent layers.
    pub slots: usize,
}

impl CacheSize {
    pub const SMALLEST: Self = Self { blocks: 1, slots: 0 };

    pub fn bytes(self, block_bytes: usize, slot_bytes: usize) -> usize {
        self.blocks.saturating_mul(block_bytes).saturating_add(self.slots.saturating_mul(slot_bytes))
    }
}

/// Every block has the same size, whichever group takes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    pub block_tokens: usize,
    /// The decoder's groups of self-attention layers.
    pub groups: Vec<AttentionType>,
    /// The groups that the keys and values for cross-attention fill. A source's table has one group's blocks after
    /// another's.
    pub source_groups: usize,
    pub rope_length: Option<RopeLength>,
}

impl CacheLayout {
    /// The blocks that a source of so many `tokens` takes.
    pub fn source_blocks(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.block_tokens) * self.source_groups
    }

    /// The most blocks that a sequence of `tokens` holds at once, if it is prefilled in chunks of up to `chunk` tokens.
    pub fn peak_blocks(&self, tokens: usize, chunk: usize) -> usize {
        self.group_limits(chunk).map(|limit| limit.min(tokens.div_ceil(self.block_tokens))).sum()
    }

    /// The most tokens whose [`CacheLayout::peak_blocks`] are within `blocks`.
    pub fn longest_sequence(&self, mut blocks: usize, chunk: usize) -> usize {
        let mut limits = Vec::from_iter(self.group_limits(chunk));
        limits.sort_unstable();
        for (index, &limit) in limits.iter().enumerate() {
            let share = blocks / (limits.len() - index);
            if share < limit {
                return share * self.block_tokens;
            }
            blocks -= limit;
        }
        // Every group is a window that fits, so only the 32 bits of a position are a limit.
        u32::MAX as usize
    }

    /// A sliding window holds the blocks of its window and of one chunk, which may begin anywhere in a block.
    fn group_limits(&self, chunk: usize) -> impl Iterator<Item = usize> {
        self.groups.iter().map(move |group| match group {
            AttentionType::Full => usize::MAX,
            AttentionType::SlidingWindow(size) => (size + chunk - 2).div_ceil(self.block_tokens) + 1,
        })
    }
}

/// How far back a cache group's layers attend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionType {
    Full,
    /// This many positions, including the newest.
    SlidingWindow(usize),
}

/// Dynamic RoPE scaling and LongRoPE rotate a position by other angles in a longer sequence, so a cached key depends on
/// more than the tokens before it. This rule gives a sequence's *RoPE length*: the least length that its angles assume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeLength {
    /// The angles depend on the prompt's length, once that is more than `past`.
    Prompt { past: usize },
    /// The angles depend only on whether the prompt is longer than `past`.
    LongPrompt { past: usize },
    /// The angles depend on whether the whole sequence is longer than `past`. One that grows past it is recomputed.
    LongSequence { past: usize },
}

impl RopeLength {
    /// The RoPE length of a sequence of `length` tokens, of which `prompt` are its prompt. It is zero where the length
    /// makes no difference.
    pub fn of(self, prompt: usize, length: usize) -> usize {
        match self {
            RopeLength::Prompt { past } if prompt > past => prompt,
            RopeLength::LongPrompt { past } if prompt > past => past + 1,
            RopeLength::LongSequence { past } if length > past => past + 1,
            _ => 0,
        }
    }
}
