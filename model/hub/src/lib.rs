//! Turns `--model-id` into folders on this machine: from the hub, a folder, an archive or a GGUF file, with an
//! adapter's base.
//!
//! It works in two stages, so that a model can be refused before its weights are downloaded. [`Source::find`] fetches
//! the small files and the weight files' headers, and [`Source::download`] the rest. Both block.

mod adapter;
pub mod archive;
mod disk;
mod folder;
mod gguf;
mod location;
mod mmproj;
mod options;
mod remote;
mod source;
mod unpacked;

pub use self::adapter::find_adapter;
pub use self::disk::discard_scratch;
pub use self::folder::within_archive;
pub use self::mmproj::Mmproj;
pub use self::options::Options;
pub use self::remote::HubOptions;
pub use self::source::Source;
pub use self::unpacked::{Archive, Unpacked};
