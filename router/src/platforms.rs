//! What the platforms' dialects know of the deployment, beside the model.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;

use crate::{Repository, SageMaker};

/// The routes take it as an `Extension`, and without one use the defaults.
#[derive(Clone, Default)]
pub struct Platforms {
    pub sagemaker: Arc<SageMaker>,
    pub repository: Arc<Repository>,
}

impl<S: Sync> FromRequestParts<S> for Platforms {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(head.extensions.get().cloned().unwrap_or_default())
    }
}
