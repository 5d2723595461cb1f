//! A model as data. The same tree describes it, with slots for leaves, and runs it, with a back end's weights.

mod absent;
mod attention;
mod cache;
mod features;
mod feed_forward;
mod fill;
mod heads;
mod hyper;
mod indexer;
mod layer;
mod network;
mod ngrams;
mod per_layer;
mod pooler;
mod recurrent;
mod rotary;
mod slots;
mod split;
mod stem;
mod tower;

pub use penstock_ops::Heads;

pub use self::absent::Absent;
pub use self::attention::{CrossAttention, Latent, QueryRank, SelfAttention, SideKeys, SideOrigin};
pub use self::cache::CacheGroups;
pub use self::features::{BORROWED, Features};
pub use self::feed_forward::{BranchNorms, Dense, FeedForward, Moe};
pub(crate) use self::fill::Editor;
pub use self::fill::{Fill, Slots};
pub use self::heads::{NormSpan, OutputGate, QueryScale};
pub use self::hyper::{Connection, HyperConnections};
pub use self::indexer::Indexer;
pub use self::layer::{Layer, LayerLayout, Mixer, Sublayer};
pub use self::network::{Embedding, Head, ModelSpec, Network, Positions, Stack};
pub use self::ngrams::{MAX_NGRAM, NgramEmbedding, NgramHash};
pub use self::per_layer::{PerLayerInputs, PerLayerPiece};
pub use self::pooler::{DecoderStart, Pooler, PoolerStage, Pooling, TANH};
pub use self::recurrent::{Recurrent, Scanner};
pub use self::rotary::{LengthScaling, LengthScalingKind, Rotary, inv_freq};
pub use self::slots::{Alias, Linear, MatrixSlot, Part, Role, Scalar, VectorSlot, View};
pub(crate) use self::split::shard_heads;
pub use self::stem::{STEM_KERNEL, Stem};
pub use self::tower::{
    Axis, Bounds, Clipping, ImageAttention, ImageTokens, PatchPositions, PixelOrder, Stage, Tower, TowerLayer,
};
