//! The messages between the router and a shard. They carry token ids and block numbers: no text, and no tensors.
//!
//! A connection opens with a [`Setup`], answered by `Result<Ready, LoadError>`. From then on each [`Step`] is answered
//! by one [`StepOutput`].

mod decoding;
mod error;
mod setup;
mod step;
mod wire;

pub use decoding::{Decoding, FrequencyPenalty, Sampling};
pub use error::LoadError;
pub use setup::{CacheLayout, Compute, Folders, Horizon, Peers, Precision, Reach, Ready, Setup};
pub use step::{Change, Entry, Outcome, Sampled, Scored, Source, SourceView, Step, StepOutput, TableEdit, Want};
pub use wire::{receive, send};

pub type Token = u32;
/// A block of the one pool that holds every cache group.
pub type Block = u32;
pub type SequenceId = u64;
