//! Structured output (guided decoding): a JSON Schema, a regex, a choice or a context-free grammar is compiled to a
//! matcher, which masks the tokens that may not come next.

mod build;
mod compiler;
mod constraint;
mod embedded;
mod fields;
mod gbnf;
mod literal;
mod matcher;
mod schema;
#[cfg(test)]
mod testing;
mod trial;

pub use self::compiler::GrammarLimits;
pub(crate) use self::compiler::{Asker, Compiler};
pub use self::constraint::Constraint;
pub(crate) use self::constraint::{json_rule, regex_rule};
pub use self::fields::Format;
pub(crate) use self::fields::StructuredOutputs;
pub(crate) use self::literal::literal;
pub(crate) use self::matcher::TokenMatcher;
pub use self::trial::serve_trial;
