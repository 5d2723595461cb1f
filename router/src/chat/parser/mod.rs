//! The streaming reasoning parser and tool-call parser.
//!
//! Everything here takes one character at a time, so the result cannot depend on how the text was cut into tokens.

mod calls;
mod json_call;
mod marker;
mod probe;
mod reply;
#[cfg(test)]
mod tests;
mod xml_call;

pub(super) use self::calls::Until;
pub use self::probe::read_reply;
pub(crate) use self::reply::ReplyParser;
