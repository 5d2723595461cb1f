//! A request that has passed validation.

use penstock_protocol::Token;
use penstock_scheduler::Request;
use penstock_tokenizer::CleanUp;

use crate::chat::ReplyParser;
use crate::grammar::Constraint;

pub(crate) struct Validated {
    pub(crate) request: Request,
    pub(crate) text: TextOptions,
    pub(crate) context: Context,
    /// The request's own constraint, or what a chat makes of that and its tools.
    pub(crate) constraint: Option<Constraint>,
    /// Only a chat has a parser.
    pub(crate) parser: Option<ReplyParser>,
    /// Whether `max_tokens` is 0. The engine samples one token after a prompt all the same, which is then dropped.
    pub(crate) is_prefill_only: bool,
}

/// How the output's tokens become its text.
#[derive(Default)]
pub(crate) struct TextOptions {
    pub(crate) stops: Vec<String>,
    /// Whether the text ends with its stop string or stop token, or before it.
    pub(crate) keep_stop: bool,
    /// No stop string counts within the first so many tokens.
    pub(crate) min_tokens: usize,
    /// The end tokens that are left out of the text.
    pub(crate) unwritten: Vec<Token>,
    pub(crate) skip_special_tokens: bool,
    pub(crate) clean_up: CleanUp,
}

/// What the output's text goes on from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Context {
    Nothing,
    Text,
    /// They may end in the middle of a character.
    Tokens,
}
