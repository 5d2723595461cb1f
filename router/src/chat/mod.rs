//! Chat, apart from any API: messages and tools go in, and reasoning, text and tool calls come out.
//!
//! An API builds a `Chat` and generates from `Input::Chat`. Each `Delta` then has `parts`, which are the same for a
//! whole reply and a streamed one.

mod constraint;
mod format;
mod length;
mod message;
mod parser;
mod part;
mod prepare;
mod prompt;
mod request;
mod tool;
mod value_type;
mod whole_pattern;

pub use self::message::Message;
pub(crate) use self::message::{BETWEEN_RESULTS, ContentPart, UNREAD_FILE};
pub(crate) use self::parser::ReplyParser;
pub use self::parser::read_reply;
pub use self::part::Part;
pub(crate) use self::prepare::Prepared;
pub use self::prompt::TemplateTraits;
pub use self::request::Chat;
pub(crate) use self::tool::{Tool, ToolCall, ToolChoice};
