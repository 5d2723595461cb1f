//! The worker: it turns a checkpoint into a running network, and steps into tokens or vectors. It never sees text.
//!
//! [`Model::open`] reads only configs and headers, so the launcher calls it to refuse a checkpoint before any shard
//! starts. [`serve`] or [`serve_on_gpu`] is the whole life of a shard process.

mod checkpoint;
mod config;
mod cost;
mod families;
mod forward;
mod load;
mod model;
mod modules;
mod purpose;
mod random;
mod resolver;
mod sampling;
mod serve;
mod spec;
mod worker;

pub use checkpoint::WeightFiles;
pub use model::{Model, StackShape};
pub use modules::Modules;
pub use purpose::Output;
pub use random::random_matrix;
pub use serve::{serve, serve_on_gpu};
pub use worker::Worker;
