//! Tells whether the files that shards load are still those that they loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use penstock_hub::Archive;
use penstock_model::manifest::loaded_files;
use penstock_protocol::{Folders, Setup};

/// A file's metadata stands in for its contents, so that a start reads no file twice.
#[derive(Clone, PartialEq)]
struct Stamp {
    size: u64,
    modified: (i64, i64),
    /// A program can put the time of modification back, as `cp -p` and rsync do, but not that of the inode's last
    /// change.
    changed: (i64, i64),
    inode: u64,
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        let (modified, changed) = ((file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec()));
        Self { size: file.len(), modified, changed, inode: file.ino() }
    }
}

#[derive(Clone)]
pub struct Stamps {
    models: Vec<Folders>,
    /// They stand for the folders that they were unpacked to.
    pub archives: Vec<Archive>,
    files: BTreeMap<PathBuf, Stamp>,
}

impl Stamps {
    pub fn of(Setup { folders, draft, .. }: &Setup, archives: Vec<Archive>) -> Self {
        let models = [folders].into_iter().chain(draft).cloned().collect();
        let unread = Self { models, archives, files: BTreeMap::new() };
        Self { files: unread.now(), ..unread }
    }

    /// A file that may not have the same bytes any more, or that has come or gone.
    pub fn first_change(&self) -> Option<PathBuf> {
        let now = self.now();
        let file = self.files.keys().chain(now.keys()).find(|&file| self.files.get(file) != now.get(file));
        let is_changed = |archive: &&Archive| {
            archive.metadata.as_ref().map(Stamp::of) != archive.path.metadata().ok().as_ref().map(Stamp::of)
        };
        file.or_else(|| self.archives.iter().find(is_changed).map(|archive| &archive.path)).cloned()
    }

    /// A file that has plainly been written to. A new owner does not count: Kubernetes sets it as each replica starts.
    pub fn first_write(&self) -> Option<PathBuf> {
        let now = self.now();
        let written = |stamp: &Stamp| (stamp.size, stamp.modified);
        let is_written = |(file, then): &(&PathBuf, &Stamp)| now.get(*file).map(written) != Some(written(then));
        self.files.iter().find(is_written).map(|(file, _)| file.clone())
    }

    fn now(&self) -> BTreeMap<PathBuf, Stamp> {
        let files: BTreeSet<PathBuf> = self.models.iter().flat_map(loaded_files).collect();
        let files = files.into_iter().filter(|file| !self.archives.iter().any(|archive| archive.held(file)));
        files.filter_map(|file| file.metadata().ok().map(|found| (file, Stamp::of(&found)))).collect()
    }
}
