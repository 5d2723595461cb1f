//! The messages between the router and a shard. They carry token ids, block numbers and pixels, but no text.
//!
//! Every message is a [`ToShard`] or a [`FromShard`], sent in a [`Frame`].

mod adapter;
mod audio;
mod error;
mod image;
mod kv_cache;
mod message;
mod sampling;
mod setup;
mod step;
mod wire;

pub use adapter::{AdapterFailure, AdapterId, AdapterLoads, AdapterOrders};
pub use audio::{Alignment, Audio, TimestampRules};
pub use error::LoadError;
pub use image::{
    Encode, Image, ImageKey, ImageLimits, Normalization, PatchGrid, PlacedImage, Sides, TowerSize, VisionSetup,
};
pub use kv_cache::{AttentionType, Block, CacheLayout, CacheSize, RopeLength, StateSlot};
pub use message::{FromShard, ToShard};
pub use sampling::{FrequencyPenalty, Mask, RandomSampling, SamplingMetadata, Token};
pub use setup::{
    Compute, Device, Folders, FreeMemory, GpuSetup, KvCacheDtype, LargestStep, Peers, Precision, Quantization, Setup,
    WorkerSize,
};
pub use step::{
    Change, Draft, Entry, LAST_SAMPLED, Masks, ModelDrafts, Outcome, PoolingInput, Sampled, SequenceId, Source,
    SourceView, StateSpan, Step, StepFailure, StepOutput, TableEdit, TokenLogprob, Want,
};
pub use wire::Frame;
