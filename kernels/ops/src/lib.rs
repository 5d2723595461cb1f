//! The plain data that a model hands to a back end: tensors on the host, weight formats, and the settings of a layer.
//!
//! It is a crate of its own so that a model can be described and sized without building any kernels.

mod format;
mod layer;
mod recurrent;
mod tensor;

pub use format::{Bits, Fusion, MatmulShape, WeightFormat, Weights};
pub use layer::{
    Activation, Attention, BLOCK_TOKENS, KvCacheShape, MAX_HEAD_SIZE, Mask, Norm, NormKind, RelativeBias, RopeStyle,
    Routing,
};
pub use recurrent::{Convolution, GatedNorm, MAX_HISTORY, MAX_KEY_DIM, Scan, ScanHeads, ScanRule, SplitGroup};
pub use tensor::{Dtype, Tensor, Values};
