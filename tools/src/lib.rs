//! The commands of the `penstock` binary that are not the server.
//!
//! The launcher parses their flags, picks the device, and loads any model that they need. Nothing here imports it.

pub mod batch;
pub mod bench;
mod harness;
pub mod selftest;
pub mod trial;

pub use self::harness::{Device, Host};
