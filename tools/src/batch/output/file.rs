//! Helpers for the output's path and file.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use penstock_protocol::LoadError;

/// Whether `path` is or will be a file, and not standard output, a pipe or a device.
pub fn is_file(path: &Path) -> bool {
    let is_descriptor = ["-", "/dev/stdout", "/dev/stderr"].iter().any(|it| path == Path::new(it));
    !is_descriptor && !path.starts_with("/dev/fd") && path.metadata().ok().is_none_or(|it| it.is_file())
}

/// Waits for the disk, if there is one.
pub fn sync(file: &File) -> io::Result<()> {
    match file.sync_data() {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

pub fn unwritable(name: &str, error: &io::Error) -> LoadError {
    let remedy = match error.kind() {
        ErrorKind::NotFound => {
            return LoadError::new(format!("the folder of {name} does not exist"), "Create it first.");
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "Make room. The same command then resumes a file."
        }
        ErrorKind::BrokenPipe => "Its reader has ended. Give --output a file to keep all the records.",
        _ => "Give --output a file in a folder that can be written to.",
    };
    LoadError::new(format!("cannot write {name}: {error}"), remedy)
}
