//! API keys: who a request comes from, what it may use, and how much. One table serves all of a server's models.

mod call;
mod file;
mod key;
mod limits;
mod reload;
mod settings;
mod slots;
mod table;

use std::path::PathBuf;
use std::sync::Arc;

use penstock_protocol::LoadError;

pub(crate) use self::call::{Call, TokenCounter};
pub use self::file::add_key;
pub(crate) use self::key::{Key, Rights};
pub use self::settings::{KeySettings, MOST_WEIGHT};
pub(crate) use self::slots::{SlotPool, Slots};
use self::table::KeyTable;

/// Its clones share the keys. The default is a server without any, which admits every request.
#[derive(Clone, Default)]
pub struct Keys(Option<Arc<KeyTable>>);

impl Keys {
    /// `given` are the keys of `--api-key`, which are named `api-key-1` and so on. A `file` must be good at the start, and
    /// is then watched for as long as the keys are in use.
    pub fn new(given: &[String], file: Option<PathBuf>) -> Result<Self, LoadError> {
        if given.is_empty() && file.is_none() {
            return Ok(Self::default());
        }
        let table = Arc::new(KeyTable::new(given));
        match file {
            Some(path) => reload::load_and_watch(&table, path)?,
            None => table.replace(Vec::new())?,
        }
        Ok(Self(Some(table)))
    }

    /// Whether a request needs a key. That never changes, even if the file loses its last one.
    pub fn are_required(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn are_several(&self) -> bool {
        self.0.as_ref().is_some_and(|table| table.count() > 1)
    }

    pub(crate) fn find(&self, secret: &[u8]) -> Option<Arc<Key>> {
        self.0.as_ref()?.find(secret)
    }

    /// What the routes that need no key show to a request that has none: the models that every key may use.
    pub(crate) fn common_rights(&self) -> Rights {
        self.0.as_ref().map(|table| table.common_rights()).unwrap_or_default()
    }
}
