//! The output: rows that are only ever appended, to a stream, or to a file that a later run can resume.

mod destination;
mod file;
mod journal;
mod resume;
mod rows;
mod tamper;
mod writer;

pub use self::destination::Destination;
pub use self::file::is_file;
pub use self::rows::{Answer, Row, RowFormat};
pub use self::writer::Output;
