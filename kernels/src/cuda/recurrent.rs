//! The operations of a recurrent layer.

use crate::{Error, Result};

pub struct StateCache;

pub(super) fn missing<T>() -> Result<T> {
    Err(Error::Gpu("the CUDA back end has no kernels for recurrent layers: serve with --device cpu".into()))
}
