//! The operations of a recurrent layer.

mod convolution;
mod gated_norm;
mod scan;
mod state_cache;

pub(crate) use self::convolution::convolve;
pub(crate) use self::gated_norm::{gated_norm, group_squares};
pub(crate) use self::scan::scan;
pub use self::state_cache::StateCache;
