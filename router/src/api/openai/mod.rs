//! OpenAI's API, with the reranking route that Cohere, Jina and vLLM share.

pub(super) mod chat;
pub(super) mod completions;
pub(super) mod embeddings;
mod endpoint;
mod error;
mod logprobs;
pub(super) mod models;
mod options;
mod reply;
pub(super) mod rerank;
pub(super) mod responses;

pub use self::endpoint::{Endpoint, answer};
pub use self::error::ErrorBody;
