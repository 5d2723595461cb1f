//! What `bench`, `selftest` and `trial` share: running a model with no router or shard, child processes, and results.

mod device;
mod host;
mod process;
mod shapes;
mod synthetic;
mod verdict;

use std::io::Write;

pub use self::device::{Device, cpu, describe_cpu};
pub use self::host::Host;
pub use self::process::{Exit, Process};
pub use self::shapes::Shape;
pub use self::synthetic::SyntheticBatch;
pub use self::verdict::{Fallible, StepResult, Totals, Verdict};

/// Prints a line of results. Unlike `println!`, it does not panic once a reader such as `head` has left.
pub fn print_line(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stdout(), "{line}");
}

pub fn clipped(text: &str, most: usize) -> String {
    text.char_indices().nth(most).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
