//! Names an adapter by the content of its files, so that one which is replaced on disk is another adapter.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use penstock_protocol::{AdapterId, LoadError};

use crate::{ADAPTER_CONFIG, WeightFiles};

/// A file's times advance in ticks that are shorter than this. Two writes within one tick would leave the same stamp.
const TICK: Duration = Duration::from_millis(20);

/// The metadata of an adapter's config and weights. While it stays the same, so does their content.
#[derive(Clone, PartialEq, Eq)]
pub struct AdapterFiles([Stamp; 2]);

#[derive(Clone, PartialEq, Eq)]
struct Stamp {
    path: PathBuf,
    inode: u64,
    size: u64,
    modified: (i64, i64),
    changed: SystemTime,
}

impl AdapterFiles {
    pub fn find(folder: &Path) -> Result<Self, LoadError> {
        let weights = WeightFiles::in_folder(folder, WeightFiles::ADAPTER)?.entry;
        Ok(Self([Stamp::of(folder.join(ADAPTER_CONFIG))?, Stamp::of(folder.join(weights))?]))
    }

    /// Hashes the files. That counts only if they [are unchanged](AdapterFiles::are_unchanged) afterwards.
    pub fn identify(&self) -> Result<AdapterId, LoadError> {
        let mut hasher = blake3::Hasher::new();
        for Stamp { path, size, changed, .. } in &self.0 {
            std::thread::sleep(TICK.saturating_sub(changed.elapsed().unwrap_or_default()));
            hasher.update(&size.to_le_bytes());
            File::open(path).and_then(|file| hasher.update_reader(file).map(drop)).map_err(unreadable(path))?;
        }
        Ok(AdapterId(hasher.finalize().into()))
    }

    pub fn are_unchanged(&self) -> bool {
        self.0[0].path.parent().is_some_and(|folder| Self::find(folder).is_ok_and(|now| now == *self))
    }
}

impl Stamp {
    fn of(path: PathBuf) -> Result<Self, LoadError> {
        // Opening a pipe would wait for its writer.
        let is_plain =
            |it: std::fs::Metadata| if it.is_file() { Ok(it) } else { Err(std::io::Error::other("it is not a file")) };
        let file = path.metadata().and_then(is_plain).map_err(unreadable(&path))?;
        let changed = UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
        Ok(Self { inode: file.ino(), size: file.len(), modified: (file.mtime(), file.mtime_nsec()), changed, path })
    }
}

fn unreadable(path: &Path) -> impl Fn(std::io::Error) -> LoadError {
    move |error| {
        let remedy = "Save the adapter there with PEFT's `save_pretrained`, in files that the server's user may read.";
        LoadError::new(format!("cannot read {}: {error}", path.display()), remedy)
    }
}
