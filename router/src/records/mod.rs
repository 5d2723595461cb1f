//! What `penstock batch` and SageMaker's bodies must both know of a file before they can read its records.

mod charset;
mod header;

pub use self::charset::{Charset, charset_of};
pub use self::header::{Doubt, Glance, HEADER_ROWS, Header, find_header, fits_rows_below, heads_numbers, is_numeric};
