//! The messages between the router and a shard. They carry token ids and block numbers: no text, and no tensors.
//!
//! A connection opens with a [`Setup`] or a `(Setup, Extras)`, answered by `Result<Ready, LoadError>`. From then on each [`Step`] is answered
//! by one [`StepOutput`]. A step with a grammar in it is followed by its [`Masks`].
//!
//! With a shard on a GPU it opens with a `(Setup, Extras, GpuSetup)`, answered by `Result<Room, LoadError>`, and then a
//! [`PoolSize`], answered by `Result<Ready, LoadError>`. That shard has two steps in flight, so it answers each when it
//! gets the next. An empty step only asks for that answer, and gets none of its own.
//!
//! A model that has only an encoder takes no [`Step`]s. On any device, it answers each `Vec<PoolingInput>` with [`Vectors`].

mod error;
mod gpu;
mod passage;
mod sampling;
mod setup;
mod step;
mod wire;

pub use error::LoadError;
pub use gpu::{FreeMemory, GpuSetup, LargestStep, PoolSize};
pub use passage::{PoolingInput, Vectors};
pub use sampling::{FrequencyPenalty, RandomSampling, SamplingMetadata};
pub use setup::{
    AttentionType, CacheLayout, Compute, Extras, Folders, Peers, Precision, Quantization, Ready, RopeLength, Setup,
};
pub use step::{
    Change, Draft, Entry, LAST_SAMPLED, Mask, Masks, Outcome, Sampled, Source, SourceView, Step, StepFailure,
    StepOutput, TableEdit, TokenLogprob, Want,
};
pub use wire::{Frame, receive, send};

pub type Token = u32;
/// A block of the one pool that holds every cache group.
pub type Block = u32;
pub type SequenceId = u64;
