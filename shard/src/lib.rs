//! The worker: it puts a model's weights on a back end, and turns steps into tokens or vectors. It never sees text.
//!
//! [`serve()`] is the whole life of a shard process.

mod adapters;
mod forward;
mod load;
mod sampling;
mod serve;
mod worker;

pub use serve::serve;
pub use worker::Worker;
