//! How a reasoning model marks its thinking.

pub(super) const THINK: &str = "<think>";
pub(super) const THINK_END: &str = "</think>";

/// Whether an output starts with thinking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Thinking {
    Never,
    /// The model decides, by starting with `<think>` or not.
    Maybe,
    /// The template has written `<think>`.
    Begun,
    /// The message that it continues ends in the middle of a thought.
    Continued,
}
