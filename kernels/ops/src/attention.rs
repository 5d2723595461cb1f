//! The settings of attention, and the shape of the KV cache.

use std::ops::Range;

use crate::block::BLOCK_TOKENS;
use crate::kv_codes::KvCodes;
use crate::sparse::SparseIndex;
use crate::tensor::Dtype;

/// The largest attention head size (`head_dim`) that every back end serves.
pub const MAX_HEAD_SIZE: usize = 512;
/// The largest latent together with its RoPE key.
pub const MAX_LATENT_SIZE: usize = 576;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heads {
    /// The number of query heads. It is a multiple of the KV heads, which gives grouped-query attention (GQA), or
    /// multi-query attention (MQA) with one KV head.
    pub num_heads: usize,
    pub num_kv_heads: usize,
    /// The size of a query and of a key.
    pub head_dim: usize,
    pub value_dim: usize,
    /// In multi-head latent attention (MLA), a value is the start of its key and is not stored apart from it. RoPE
    /// rotates the rest of the key.
    pub latent: bool,
    /// It is set for sparse attention, whose index keys lie in the KV cache too.
    pub index: Option<SparseIndex>,
}

impl Heads {
    pub fn new(num_heads: usize, num_kv_heads: usize, head_dim: usize) -> Self {
        Self { num_heads, num_kv_heads, head_dim, value_dim: head_dim, latent: false, index: None }
    }

    /// The size of a value, as far as it is stored apart from its key.
    pub fn stored_value_dim(self) -> usize {
        if self.latent { 0 } else { self.value_dim }
    }

    /// The numbers that the KV cache holds for each position.
    pub fn kv_width(self) -> usize {
        self.num_kv_heads * (self.head_dim + self.stored_value_dim())
    }

    /// Where in a query or a key the part that RoPE rotates begins.
    pub fn rope_start(self) -> usize {
        if self.latent { self.value_dim } else { 0 }
    }

    /// Where in a key the part begins that a quantized cache rotates, and gives the key's scale. A latent's RoPE key may
    /// be far larger than its value, so what comes before has the value's scale, up to a multiple of 16.
    pub fn key_scale_start(self) -> usize {
        self.rope_start().next_multiple_of(16).min(self.head_dim)
    }

    /// Whether these heads can read the keys and values that `other` stored.
    pub fn can_read(self, other: Self) -> bool {
        Self { num_heads: other.num_heads, ..self } == other && self.num_heads.is_multiple_of(self.num_kv_heads)
    }

    /// Whether every back end serves heads of these sizes.
    pub fn are_served(self) -> bool {
        let keys = if self.latent { self.value_dim..=MAX_LATENT_SIZE } else { 1..=MAX_HEAD_SIZE };
        self.num_kv_heads > 0 && keys.contains(&self.head_dim) && (1..=MAX_HEAD_SIZE).contains(&self.value_dim)
    }
}

pub struct Attention<V> {
    pub heads: Heads,
    pub scale: f32,
    /// Scores become `cap · tanh(score / cap)`, before the biases.
    pub soft_cap: Option<f32>,
    pub bias: Option<RelativeBias<V>>,
    pub alibi: Option<Alibi<V>>,
    /// Attention sinks: for each head, one more score in the softmax, whose value is zero.
    pub sinks: Option<V>,
    pub mask: Mask,
}

impl<V> Attention<V> {
    /// Plain scaled dot-product attention.
    pub fn new(heads: Heads, mask: Mask) -> Self {
        let scale = (heads.head_dim as f32).sqrt().recip();
        Self { heads, scale, soft_cap: None, bias: None, alibi: None, sinks: None, mask }
    }
}

/// T5-style position biases: for each head, one for each distance (key minus query) in `-max_distance..=max_distance`.
/// Farther keys take the bias of the nearer end.
pub struct RelativeBias<V> {
    pub table: V,
    pub max_distance: usize,
    /// How many positions a key stands for. It is one, except for LongT5's global keys.
    pub block: usize,
}

impl<V> RelativeBias<V> {
    /// The key, out of `keys`, that is at no distance from a query at `position`.
    pub fn origin(&self, position: usize, keys: usize) -> usize {
        if self.block == 1 { position } else { (position / self.block).min(keys.saturating_sub(1)) }
    }
}

/// ALiBi adds `scale · slope · position` to a key's score, with a positive slope for each head. No model has both
/// it and sinks, so a back end may count the positions from anywhere.
pub struct Alibi<V> {
    pub slopes: V,
    pub scale: f32,
    /// Falcon was trained with the slope, the position and their product each rounded to bfloat16.
    pub rounds_to_bfloat16: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    Full,
    Causal,
    /// A causal sliding window of this many keys, the query's own included.
    Window(usize),
    /// Causal within chunks of this many positions, as in Llama 4.
    Chunked(usize),
    /// A bidirectional sliding window: the query's own key, and this many on each side.
    Band {
        before: usize,
        after: usize,
    },
}

impl Mask {
    /// The keys that a query at `position` sees, out of `keys`. Neither end falls as the position grows.
    pub fn visible(self, position: usize, keys: usize) -> Range<usize> {
        let end = keys.min(position + 1);
        match self {
            Mask::Full => 0..keys,
            Mask::Causal => 0..end,
            Mask::Window(size) => end.saturating_sub(size)..end,
            Mask::Chunked(size) => position / size * size..end,
            Mask::Band { before, after } => position.saturating_sub(before)..keys.min(end.saturating_add(after)),
        }
    }

    pub fn is_causal(self) -> bool {
        !matches!(self, Mask::Full | Mask::Band { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KvCacheShape {
    pub blocks: usize,
    /// For each cache group, the heads of the layers that one of its blocks holds. Any block can serve any group.
    pub groups: Vec<Vec<Heads>>,
    /// With `codes`, this is still the type of index keys, and the one that a GPU multiplies in.
    pub dtype: Dtype,
    pub codes: Option<KvCodes>,
}

/// A layer's place in a [`KvCacheShape`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheSlot {
    pub group: usize,
    /// Among the layers of a block.
    pub layer: usize,
}

impl KvCacheShape {
    pub fn heads(&self, slot: CacheSlot) -> Heads {
        self.groups[slot.group][slot.layer]
    }

    /// The size of a block, given the `size` of a layer's part in it.
    pub fn block_size(&self, size: impl Fn(Heads) -> usize) -> usize {
        self.groups.iter().map(|layers| layers.iter().map(|&heads| size(heads)).sum()).max().unwrap_or(0)
    }

    /// Where in a block a layer's part starts, given the `size` of each.
    pub fn offset(&self, slot: CacheSlot, size: impl Fn(Heads) -> usize) -> usize {
        self.groups[slot.group][..slot.layer].iter().map(|&heads| size(heads)).sum()
    }

    /// The bytes that a block has for one position, without any padding that a back end adds.
    pub fn bytes_per_token(&self) -> usize {
        let indexed = |index: SparseIndex| (index.keys_per_block() * index.dim).div_ceil(BLOCK_TOKENS);
        self.block_size(|heads| self.kv_bytes(heads) + heads.index.map_or(0, indexed) * self.dtype.bytes())
    }

    /// The bytes of one position's keys and values in a layer with these `heads`, with their scales.
    pub fn kv_bytes(&self, heads: Heads) -> usize {
        heads.kv_width() * self.element_bytes()
            + self.codes.map_or(0, |_| 2 * heads.num_kv_heads * KvCodes::SCALE_BYTES)
    }

    /// The size of one number of a key or a value.
    pub fn element_bytes(&self) -> usize {
        self.codes.map_or(self.dtype.bytes(), |_| 1)
    }
}
