//! Text to tokens and back, as transformers does it: tokenizers in every form that they are saved in, incremental
//! detokenization, stop strings and chat templates.

mod bytes;
mod charsmap;
mod class;
mod clean_up;
mod detokenizer;
mod encode;
mod files;
mod frame;
mod language_codes;
mod languages;
mod load;
mod model;
mod pair;
mod prompt;
#[cfg(test)]
mod recording;
mod segmenter;
mod sentencepiece;
mod settings;
mod stops;
mod template;
mod tokenizer;
mod windows;

pub use clean_up::CleanUp;
pub use detokenizer::Detokenizer;
pub use frame::{Frame, Truncation};
pub use languages::{LanguageError, Languages, Target};
pub use load::gguf_generation_config;
pub use prompt::{Prompt, Spanned};
pub use settings::TokenizerConfig;
pub use stops::Stops;
pub use template::{ChatTemplate, Conversation, TemplateError, python_json};
pub use tokenizer::Tokenizer;
