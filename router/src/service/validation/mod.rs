//! Turns what an API parsed into what the scheduler takes. Nothing that passes here can fail later for its shape or
//! size.

mod bans;
mod grammar;
mod images;
mod input;
mod languages;
mod sampling;
mod speech;
mod truncation;
mod validate;
mod validator;

pub(crate) use self::input::{Tokenized, untokenizable};
pub(crate) use self::validate::Validated;
pub(crate) use self::validator::within;
pub use self::validator::{ModelFacts, RequestLimits, Validator};
