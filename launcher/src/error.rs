//! Failures of the operating system, as errors for the user.

use penstock_protocol::LoadError;

/// Describes a failure of the operating system while trying to do `what`.
pub fn system_error(what: &str) -> impl Fn(std::io::Error) -> LoadError {
    move |error| {
        LoadError::new(format!("cannot {what}: {error}"), "Check the limits on memory, processes and open files.")
    }
}
