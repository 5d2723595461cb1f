//! Room on the disk.

use std::path::Path;

use penstock_protocol::LoadError;
use tempfile::TempDir;

pub(crate) fn scratch() -> Result<TempDir, LoadError> {
    TempDir::with_prefix("penstock-").map_err(|error| {
        LoadError::new(
            format!("cannot make a temporary folder: {error}"),
            "Set TMPDIR to a folder that can be written to.",
        )
    })
}

/// Refuses to start writing `bytes` for `what` under `folder` if they cannot fit.
pub(crate) fn check_room(folder: &Path, bytes: u64, what: &str, remedy: &str) -> Result<(), LoadError> {
    // Some file systems report no size at all, and have room.
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0);
    match disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
        Some(free) if free < bytes => Err(LoadError::new(
            format!("{what} needs {bytes} bytes of free space, and {} has {free}", folder.display()),
            remedy,
        )),
        _ => Ok(()),
    }
}
