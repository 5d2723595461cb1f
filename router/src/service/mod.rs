//! The typed core: `generate`, `embed`, `classify` and `rerank`, with their requests, validation and outputs. Every API
//! and `penstock batch` call it, and it knows none of them.

mod core;
mod defaults;
mod generation;
mod images;
mod output;
mod params;
mod pooling;
mod request;
mod task;
mod thinking_budget;
mod transcriber;
mod transcription;
pub(crate) mod unsupported;
mod validation;

pub use self::core::{Identity, Service};
pub use self::defaults::{Defaults, GenerationConfig};
pub use self::generation::Generation;
pub use self::output::{Alternative, Delta, Output, OutputToken};
pub use self::params::{OneOrMany, SamplingParams, Seed, Side, TruncationStrategy};
pub use self::pooling::{Pooled, PoolingOptions, PoolingText, Truncation};
pub use self::request::{ApiRules, Input, Settings};
pub use self::task::{Classifier, Embedder, Prompts, ScoreActivation, Task};
pub use self::transcriber::{Language, LongFormRules, SpeechModel, Transcriber};
pub use self::transcription::{Segment, SpeechOptions, Timestamps, Transcript, Transcription, Word};
pub(crate) use self::validation::Tokenized;
pub use self::validation::{ModelFacts, RequestLimits, Validator};
pub use crate::chat::{Chat, Message, Part, TemplateTraits};
pub use crate::error::{Error, Rejection};
pub use crate::finish_reason::FinishReason;
pub use crate::grammar::{Constraint, Format, GrammarLimits, serve_trial};
