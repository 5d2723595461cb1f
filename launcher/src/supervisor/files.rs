//! Tells whether the files that shards load are still those that they loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use penstock_protocol::Folders;

pub struct Stamps {
    folders: BTreeSet<PathBuf>,
    files: BTreeMap<PathBuf, (u64, Option<SystemTime>)>,
}

impl Stamps {
    pub fn of(models: impl Iterator<Item = Folders>) -> Self {
        let folders = models.flat_map(|it| [Some(it.config), Some(it.weights), it.adapter]).flatten().collect();
        Self { files: stamps(&folders), folders }
    }

    pub fn first_change(&self) -> Option<PathBuf> {
        let now = stamps(&self.folders);
        self.files.keys().chain(now.keys()).find(|&file| self.files.get(file) != now.get(file)).cloned()
    }
}

fn stamps(folders: &BTreeSet<PathBuf>) -> BTreeMap<PathBuf, (u64, Option<SystemTime>)> {
    let files = folders.iter().filter_map(|folder| folder.read_dir().ok()).flatten().flatten().map(|it| it.path());
    let stamp = |file: PathBuf| file.metadata().ok().map(|it| (file, (it.len(), it.modified().ok())));
    files.filter(|file| is_loaded(file)).filter_map(stamp).collect()
}

/// A trainer may still be writing its logs and its optimizer's state beside the model.
pub fn is_loaded(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    ["config.json", "adapter_config.json"].contains(&&*name)
        || [".safetensors", ".index.json"].iter().any(|end| name.ends_with(end))
        || name.contains("model") && name.ends_with(".bin")
}
