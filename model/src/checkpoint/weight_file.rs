//! One open weight file, and the errors for one that is missing, cut short or damaged.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use penstock_files::{dangling_link, lfs_pointer};
use penstock_protocol::LoadError;

const COPY_AGAIN: &str = "Copy or download the file again.";

pub(super) struct WeightFile {
    pub(super) shown: String,
    pub(super) file: Arc<File>,
    pub(super) size: u64,
    /// Its first bytes.
    pub(super) start: Vec<u8>,
}

impl WeightFile {
    pub(super) fn open(path: &Path) -> Result<Self, LoadError> {
        let (shown, mut start) = (path.display().to_string(), Vec::new());
        let opened = File::open(path).and_then(|file| {
            (&file).take(32).read_to_end(&mut start)?;
            Ok((file.metadata()?.len(), Arc::new(file)))
        });
        let (size, file) = opened.map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => dangling_link(path).unwrap_or_else(|| {
                LoadError::new(format!("{shown} is missing, though the index lists it"), COPY_AGAIN)
            }),
            _ => LoadError::new(
                format!("cannot read {shown}: {error}"),
                "Check that it is a file that this user may read.",
            ),
        })?;
        lfs_pointer(path, &start).map_or(Ok(Self { shown, file, size, start }), Err)
    }

    /// Refuses a file that ends before `end`.
    pub(super) fn reaches(&self, end: u64) -> Result<(), LoadError> {
        let cause = || format!("{} is cut short: it has {} bytes, and needs at least {end}", self.shown, self.size);
        if self.size < end { Err(LoadError::new(cause(), COPY_AGAIN)) } else { Ok(()) }
    }

    pub(super) fn damaged(&self, format: &str, why: impl std::fmt::Display) -> LoadError {
        let (shown, size, why) = (&self.shown, self.size, why.to_string());
        LoadError::new(format!("{shown}, of {size} bytes, is not a whole {format} file: {why:.200}"), COPY_AGAIN)
    }
}
