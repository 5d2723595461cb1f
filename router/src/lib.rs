//! The front of the server: HTTP dialects, validation, text, and the loop that drives a shard. It never sees a tensor.
//!
//! A request goes down and comes back once: dialect → `GenerationRequest` → scheduler → shard → detokenizer → a stream
//! of `Piece`s → dialect.

mod anthropic;
mod chat;
mod defaults;
mod encoding;
mod engine;
mod error;
mod generation;
mod grammar;
mod http;
mod knobs;
mod kserve;
mod openai;
mod output;
mod platforms;
#[doc(hidden)]
pub mod probes;
mod request;
mod sagemaker;
mod service;
mod telemetry;
mod text;
mod tgi;
mod unsupported;
mod validation;

pub use defaults::{Defaults, GenerationConfig};
pub use encoding::{Classifier, Embedder, Prompts, Squash, Task};
pub use engine::{Disconnect, Engine, EngineOptions};
pub use http::listener;
pub use http::{Access, AllowedHost, AllowedOrigin, BodyLimits, Browsers, routes};
pub use kserve::Repository;
pub use penstock_scheduler::{Limits as BatchLimits, Speculation};
pub use platforms::Platforms;
pub use sagemaker::{BatchJob, Parameters, Pipeline, SageMaker, Strategy};
pub use service::{Identity, Service};
pub use telemetry::{observed, recorder};
pub use text::{ChatTemplate, Tokenizer, TokenizerConfig};
pub use validation::{ModelFacts, RequestLimits, Validator};
