//! GGUF, the file format of llama.cpp: typed metadata, and a table of tensors that may go on in further files.
//!
//! This crate knows the container and the blocks alone. What the keys and the tensors mean is for the model and
//! tokenizer crates.

mod blocks;
mod header;
mod metadata;
mod source;
mod split;
mod tensor;
mod value;
mod writer;

pub use blocks::BlockRows;
pub use header::{header_bytes, is_gguf};
pub use metadata::{FromValue, Metadata};
pub use split::{Gguf, split_files};
pub use tensor::{TensorInfo, TensorType};
pub use value::{Strings, Value};
pub use writer::Writer;

#[cfg(test)]
mod tests;
