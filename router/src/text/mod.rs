//! Text to tokens and back.

mod bytes;
mod class;
mod clean_up;
mod detokenizer;
mod files;
mod language_codes;
mod languages;
mod load;
mod passage;
mod prompt;
#[cfg(test)]
mod recording;
mod settings;
mod stops;
mod template;
mod tokenizer;
mod windows;

pub(crate) use clean_up::CleanUp;
pub(crate) use detokenizer::Detokenizer;
pub(crate) use languages::{Languages, Target};
pub(crate) use prompt::{Prompt, Spanned};
pub use settings::TokenizerConfig;
pub(crate) use stops::Stops;
pub use template::ChatTemplate;
pub(crate) use template::{Conversation, python_json};
pub use tokenizer::Tokenizer;
pub(crate) use tokenizer::{Frame, Truncation};
