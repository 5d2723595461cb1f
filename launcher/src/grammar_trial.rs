//! The short-lived process in which the router tries a new grammar, so that one that takes too long can be killed.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

/// The first argument of its command line.
pub const COMMAND: &str = "grammar-trial";

/// This path is the running program even once an upgrade has replaced its file.
pub fn command() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("penstock").arg(COMMAND);
    command
}

pub fn run() -> ExitCode {
    penstock_router::service::serve_trial().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
