//! A model as data. The same tree describes it, with slots for leaves, and runs it, with a back end's weights.

mod absent;
mod cache;
mod fill;
mod network;
mod pooler;
mod rotary;
mod slots;
mod split;

pub use self::absent::Absent;
pub use self::cache::{CacheGroups, CacheSlot};
pub use self::fill::Fill;
pub use self::network::{
    CrossAttention, Dense, Embedding, FeedForward, Head, Heads, Layer, LayerLayout, ModelSpec, Moe, Network, Positions,
    SelfAttention, Stack, Sublayer,
};
pub use self::pooler::{DecoderStart, Pooler, PoolerStage, Pooling, TANH};
pub use self::rotary::{LengthScaling, LengthScalingKind, Rotary, inv_freq};
pub use self::slots::{Alias, Linear, MatrixSlot, Part, Role, VectorSlot, View};
