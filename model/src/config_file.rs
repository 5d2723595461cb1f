//! A model's `config.json`, which several readers share.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use penstock_files::read_json;
use penstock_protocol::LoadError;
use serde_json::{Map, Value};

use crate::config::CONFIG;
use crate::families::with_model_type;
use crate::gguf;

type Fields = Result<Map<String, Value>, LoadError>;

/// A folder's `config.json`, or what a GGUF file has in its place. It is parsed on first use, so all its readers in a
/// process see the same fields.
pub struct ConfigFile {
    path: PathBuf,
    read: fn(&Path) -> Fields,
    fields: OnceLock<Fields>,
}

impl ConfigFile {
    pub fn in_folder(folder: &Path) -> Self {
        Self { path: folder.join(CONFIG), read: |path| read_json(path).map(with_model_type), fields: OnceLock::new() }
    }

    pub fn in_gguf(file: &Path) -> Self {
        Self { path: file.into(), read: gguf::read_config, fields: OnceLock::new() }
    }

    pub fn fields(&self) -> Result<Map<String, Value>, LoadError> {
        self.fields.get_or_init(|| (self.read)(&self.path)).clone()
    }

    /// An adapter's folder need not have the file, and then it has no fields.
    pub fn fields_if_there(&self) -> Result<Map<String, Value>, LoadError> {
        if self.path.exists() { self.fields() } else { Ok(Map::new()) }
    }
}
