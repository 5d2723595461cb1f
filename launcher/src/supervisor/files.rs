//! Tells whether the files that shards load are still those that they loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use penstock_protocol::Folders;
use penstock_source::Archive;

#[derive(Clone)]
pub struct Stamps {
    folders: BTreeSet<PathBuf>,
    /// They stand for the folders that they were unpacked to.
    archives: Vec<PathBuf>,
    files: BTreeMap<PathBuf, (u64, Option<SystemTime>)>,
}

impl Stamps {
    pub fn of<'a>(models: impl Iterator<Item = &'a Folders>, archives: &[Archive]) -> Self {
        let folders = models.flat_map(|it| [&it.config, &it.weights].into_iter().chain(&it.adapter));
        let folders = folders.filter(|folder| !archives.iter().any(|archive| archive.held(folder))).cloned().collect();
        let archives = archives.iter().map(|archive| archive.path.clone()).collect();
        let unread = Self { folders, archives, files: BTreeMap::new() };
        Self { files: unread.now(), ..unread }
    }

    pub fn first_change(&self) -> Option<PathBuf> {
        let now = self.now();
        self.files.keys().chain(now.keys()).find(|&file| self.files.get(file) != now.get(file)).cloned()
    }

    fn now(&self) -> BTreeMap<PathBuf, (u64, Option<SystemTime>)> {
        let files = self.folders.iter().filter_map(|it| it.read_dir().ok()).flatten().flatten().map(|it| it.path());
        let stamp = |file: PathBuf| file.metadata().ok().map(|it| (file, (it.len(), it.modified().ok())));
        files.filter(|file| is_loaded(file)).chain(self.archives.iter().cloned()).filter_map(stamp).collect()
    }
}

/// A trainer may still be writing its logs and its optimizer's state beside the model.
pub fn is_loaded(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    ["config.json", "adapter_config.json"].contains(&&*name)
        || [".safetensors", ".index.json"].iter().any(|end| name.ends_with(end))
        || name.contains("model") && name.ends_with(".bin")
}
