//! Text to tokens and back.

mod detokenizer;
mod stops;
mod template;
mod tokenizer;

pub(crate) use detokenizer::Detokenizer;
pub(crate) use stops::Stops;
pub use template::ChatTemplate;
pub(crate) use template::{Conversation, Message};
pub use tokenizer::Tokenizer;
