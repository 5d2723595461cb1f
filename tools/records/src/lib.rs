//! The one reader of CSV, JSON and plain-text records, shared by `penstock batch` and SageMaker's `/invocations`.
//!
//! A caller detects the encoding with [`detect_charset`], wraps the decoded input in a [`Text`], and splits that into
//! [`Lines`], JSON [`Values`] or CSV [`Rows`]. A malformed record yields an error in its place, and reading goes on
//! with the next one. Where an input could be read in more than one way, the caller is told so and nothing is guessed.

mod charset;
mod formula;
mod header;
pub mod json;
mod lines;
mod record;
mod rows;
mod table;
mod text;
mod values;

pub use self::charset::{Charset, detect_charset};
pub use self::formula::escape_formula;
pub use self::lines::Lines;
pub use self::record::{Field, Record, field, quoted_list, same_name};
pub use self::rows::{Dialect, Row, Rows};
pub use self::table::Table;
pub use self::text::{Item, Malformed, Options, Text};
pub use self::values::Values;
