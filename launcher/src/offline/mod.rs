//! What `bench`, `selftest` and `trial` share: a model run with no router or shard, child processes, and verdicts.

mod device;
mod lockstep;
mod process;
mod shapes;
mod verdict;

use std::io::Write;

use clap::{Args, Command};

pub use self::device::{Device, DeviceFlags, cpu, describe_cpu};
pub use self::lockstep::Lockstep;
pub use self::process::{Ended, Process, command};
pub use self::shapes::Shape;
pub use self::verdict::{Finding, Totals, Verdict};

/// Flags of serving as they are when none is given.
pub fn unflagged<Flags: Args>() -> Flags {
    let matches = Flags::augment_args(Command::new("penstock")).get_matches_from(["penstock"]);
    Flags::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

/// Prints a line of results.
pub fn say(line: impl std::fmt::Display) {
    // A reader such as `head` may have left.
    _ = writeln!(std::io::stdout(), "{line}");
}
