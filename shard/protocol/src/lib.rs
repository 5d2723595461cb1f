//! The messages between the router and a shard. They carry token ids and block numbers: no text, and no tensors.
//!
//! A connection opens with a [`Setup`] or a `(Setup, Extras)`, answered by `Result<Ready, LoadError>`. From then on each [`Step`] is answered
//! by one [`StepOutput`]. A step with a grammar in it is followed by its [`Masks`].
//!
//! With a shard on a GPU it opens with a `(Setup, Extras, GpuSetup)`, answered by `Result<Room, LoadError>`, and then a
//! [`PoolSize`], answered by `Result<Ready, LoadError>`. That shard has two steps in flight, so it answers each when it
//! gets the next. An empty step only asks for that answer, and gets none of its own.
//!
//! A model that has only an encoder takes no [`Step`]s. On any device, it answers each `Vec<Passage>` with [`Vectors`].

mod decoding;
mod error;
mod gpu;
mod passage;
mod setup;
mod step;
mod wire;

pub use decoding::{Decoding, FrequencyPenalty, Sampling};
pub use error::LoadError;
pub use gpu::{GpuSetup, LargestStep, PoolSize, Room};
pub use passage::{Passage, Vectors};
pub use setup::{CacheLayout, Compute, Extras, Folders, Horizon, Peers, Precision, Quantization, Reach, Ready, Setup};
pub use step::{
    Change, Draft, Entry, LAST_SAMPLED, Mask, Masks, Outcome, Sampled, Scored, Source, SourceView, Step, StepOutput,
    TableEdit, Want,
};
pub use wire::{Frame, receive, send};

pub type Token = u32;
/// A block of the one pool that holds every cache group.
pub type Block = u32;
pub type SequenceId = u64;
