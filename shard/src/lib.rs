//! The worker: it puts a model's weights on a back end, and turns steps into tokens or vectors. It never sees text.
//!
//! [`serve`] or [`serve_on_gpu`] is the whole life of a shard process.

mod forward;
mod load;
mod sampling;
mod serve;
mod worker;

pub use serve::{serve, serve_on_gpu};
pub use worker::Worker;
