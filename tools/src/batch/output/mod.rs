//! The output: rows that are only ever appended, to a stream, or to a file that a later run can resume.

mod destination;
mod file;
mod journal;
mod resume;
mod shape;
mod witness;
mod writer;

pub use self::destination::Destination;
pub use self::file::{display_name, is_file};
pub use self::shape::{Answer, Row, Shape};
pub use self::writer::{Output, Tally};
