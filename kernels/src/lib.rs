//! Penstock's back ends: matmul (GEMM), paged attention over a KV cache, norms, MoE and sampling, behind one trait.
//!
//! [`cpu::Cpu`] and [`cuda::Cuda`] are the fast ones. [`reference::Reference`] states each operation in a few lines of
//! candle and is the oracle that the others are tested against.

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
mod sampling;

pub use backend::{
    Activation, Attention, Backend, Bits, Dtype, Epilogue, Experts, Fusion, Input, KvCacheShape, MAX_HEAD_SIZE, Mask,
    NO_ROW, Norm, NormKind, PendingSamples, RelativeBias, Residual, Rope, RopeStyle, Routing,
};
pub use batch::{BLOCK_TOKENS, Batch, Span};
pub use error::{Error, Result};
pub use sampling::{Filter, LogSoftmax, LogitEdit, SampleError, SampleOutput, SampleRequest, Sampler, TokenLogprob};
