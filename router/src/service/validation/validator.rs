//! What requests are checked against.

use std::sync::Arc;

use penstock_protocol::Token;
use penstock_scheduler::Limits as BatchLimits;
use penstock_tokenizer::{ChatTemplate, Tokenizer};

use crate::chat::TemplateTraits;
use crate::error::Error;
use crate::images::ImageReader;
use crate::service::defaults::Defaults;

#[derive(Clone, Debug)]
pub struct RequestLimits {
    pub concurrent_requests: usize,
    pub input_tokens: usize,
    /// The prompt and the output together. An encoder-decoder's source is not counted.
    pub total_tokens: usize,
    pub choices: u32,
    pub beams: usize,
    pub stop_sequences: usize,
    pub top_tokens: usize,
    pub prompts: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct ModelFacts {
    /// The rows of the embedding that reads a request's tokens.
    pub input_vocabulary: usize,
    pub output_vocabulary: usize,
}

pub struct Validator {
    pub tokenizer: Arc<Tokenizer>,
    pub template: ChatTemplate,
    pub traits: TemplateTraits,
    /// What reads images for the model, or why it reads none.
    pub images: Result<ImageReader, String>,
    pub defaults: Defaults,
    pub model: ModelFacts,
    pub limits: RequestLimits,
    pub batch: BatchLimits,
}

/// Refuses a token that has no row in a table of `rows`.
pub(crate) fn within<'a>(field: &str, tokens: impl IntoIterator<Item = &'a Token>, rows: usize) -> Result<(), Error> {
    match tokens.into_iter().find(|&&token| token as usize >= rows) {
        Some(token) => {
            Err(Error::invalid(field, format!("has the token id {token}, and the model's ids are below {rows}")))
        }
        None => Ok(()),
    }
}
