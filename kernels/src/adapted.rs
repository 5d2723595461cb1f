//! A back end's matrix, with the LoRA that is computed beside it.

use std::ops::Deref;
use std::sync::Arc;

/// It dereferences to its base, which matrices with other LoRAs may share, as a tied embedding and head do.
pub struct Adapted<M, L> {
    base: Arc<M>,
    pub(crate) lora: Option<Box<L>>,
}

impl<M, L> Adapted<M, L> {
    pub(crate) fn with_lora(&self, lora: L) -> Self {
        Self { base: self.base.clone(), lora: Some(Box::new(lora)) }
    }
}

impl<M, L> From<M> for Adapted<M, L> {
    fn from(base: M) -> Self {
        Self { base: Arc::new(base), lora: None }
    }
}

impl<M, L> Deref for Adapted<M, L> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.base
    }
}
