//! A text to tokenize, and where each of its tokens comes from.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use penstock_protocol::Token;

pub struct Prompt {
    pub text: String,
    /// Without it, a special token counts wherever the text has one.
    pub(crate) typed: Option<Typed>,
}

pub(crate) struct Typed {
    /// Where the characters are, in order, that no guarded token may include.
    pub(crate) offsets: Vec<usize>,
    pub(crate) guarded: Arc<HashSet<Token>>,
}

/// A token and its byte offsets in the text. A special token that the tokenizer added has none.
pub struct Spanned {
    pub id: Token,
    pub bytes: Range<usize>,
}

impl<T: Into<String>> From<T> for Prompt {
    fn from(text: T) -> Self {
        Self { text: text.into(), typed: None }
    }
}
