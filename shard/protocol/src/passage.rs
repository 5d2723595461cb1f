//! The step of a model that has only an encoder. It keeps no cache and no sequences, so each message stands alone.

use serde::{Deserialize, Serialize};

use crate::{StepFailure, Token};

/// A text, or a pair of texts, with the tokens that frame it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolingInput {
    pub tokens: Vec<Token>,
    /// Each token's segment. If it is empty, all are in the first.
    pub types: Vec<u8>,
    /// How many of the first tokens are a prompt that the pooling leaves out.
    pub unpooled: usize,
}

/// The answer to a list of passages: each one's logits or embedding. An error fails that passage alone.
pub type Vectors = Vec<Result<Vec<f32>, StepFailure>>;
