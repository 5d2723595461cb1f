//! Temporary folders, and room on the disk.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use penstock_protocol::LoadError;
use tempfile::TempDir;

static SCRATCH: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub(crate) fn scratch() -> Result<TempDir, LoadError> {
    let folder = TempDir::with_prefix("penstock-").map_err(|error| {
        LoadError::new(
            format!("cannot make a temporary folder: {error}"),
            "Set TMPDIR to a folder that can be written to.",
        )
    })?;
    SCRATCH.lock().iter_mut().for_each(|folders| folders.push(folder.path().to_owned()));
    Ok(folder)
}

/// Removes every temporary folder, for a process that is about to end while a thread still unpacks into one.
pub fn discard_scratch() {
    for folder in SCRATCH.lock().iter().flat_map(|folders| folders.iter()) {
        // A file that is made meanwhile keeps a folder from being removed.
        _ = (0..3).any(|_| std::fs::remove_dir_all(folder).is_ok());
    }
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
