//! Penstock's back ends: matmul (GEMM), paged attention over a KV cache, norms, MoE and sampling, behind one trait.
//!
//! [`cpu::Cpu`] and [`cuda::Cuda`] are the fast ones. [`reference::Reference`] states each operation in a few plain
//! loops and is the oracle that the others are tested against.

mod adapted;
mod backend;
mod batch;
pub mod checks;
#[allow(unsafe_code)]
pub mod cpu;
#[allow(unsafe_code)]
pub mod cuda;
mod error;
mod quantize;
pub mod reference;
mod revision;
mod sampling;
mod state_batch;

pub use adapted::{Adapted, Adapter, RowAdapters};
pub use backend::{
    Backend, Epilogue, Experts, Gate, Groups, Input, Keys, NO_ROW, PendingSamples, Residual, Rope, SharedExpert,
};
pub use backend::{SparseQueries, Spread};
pub use batch::{Batch, Span};
pub use error::{Error, Result};
pub use penstock_ops::*;
pub use sampling::{Filter, LogSoftmax, LogitEdit, SampleError, SampleOutput, SampleRequest, Sampler, TokenLogprob};
pub use state_batch::{StateBatch, StateCacheShape, StateSpan, States};
