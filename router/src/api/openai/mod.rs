//! OpenAI's API, with the routes that vLLM adds to it, among them the reranking route of Cohere and Jina.

pub(super) mod audio;
pub(super) mod chat;
pub(super) mod completions;
pub(super) mod embeddings;
mod endpoint;
mod error;
mod extras;
mod logprobs;
pub(super) mod models;
mod options;
mod reply;
pub(super) mod rerank;
pub(super) mod responses;
pub(super) mod score;
pub(super) mod tokenize;

pub use self::endpoint::{Endpoint, answer};
pub use self::error::ErrorBody;
