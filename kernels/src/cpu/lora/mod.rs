//! LoRAs beside their base. One job shrinks every row, and each task of the base's matmul then expands its own rows into
//! its sums, while those are still in its cache.
//!
//! Rows are taken in *runs* that each have one LoRA: all the rows of a matmul, an expert's, a head's or an adapter's.

mod factors;
mod kernels;
mod shrunk;

pub use self::factors::Lora;
pub(super) use self::shrunk::{Addend, Runs, Shrunk};
use super::matrix::Matrix;

pub type Adapted = crate::Adapted<Matrix, Lora>;
