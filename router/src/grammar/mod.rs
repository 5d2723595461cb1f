//! Structured output (guided decoding): a JSON Schema, a regex or a choice is compiled to a matcher, which masks the
//! tokens that may not come next.

mod compiler;
mod constraint;
mod fields;
mod matcher;
mod schema;

pub(crate) use self::compiler::Compiler;
pub use self::compiler::GrammarLimits;
pub use self::constraint::Constraint;
pub(crate) use self::constraint::{json_rule, literal};
pub use self::fields::Format;
pub(crate) use self::fields::StructuredOutputs;
pub(crate) use self::matcher::TokenMatcher;
