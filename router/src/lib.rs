//! The front of the server. It runs no model, and never sees a tensor.
//!
//! A request goes down and comes back once: `api` parses it into a typed request, `service` validates and tokenizes it,
//! `engine` batches it onto the shards, and `service` detokenizes the tokens into the deltas that `api` sends.

pub mod adapters;
pub mod api;
pub mod budget;
mod chat;
pub mod engine;
mod error;
mod finish_reason;
mod grammar;
pub mod http;
mod id;
pub mod images;
pub mod keys;
#[doc(hidden)]
pub mod probes;
pub mod registry;
pub mod service;
pub mod telemetry;
