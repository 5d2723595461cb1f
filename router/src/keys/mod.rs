//! API keys: who a request comes from, what it may use, and how much. One table serves all of a server's models.

mod call;
mod file;
mod key;
mod limits;
mod reload;
mod slots;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use penstock_protocol::LoadError;

pub(crate) use self::call::{Call, TokenCounter};
pub use self::file::add_key;
use self::file::{Entry, KeyHash};
pub(crate) use self::key::{Key, Rights};
pub use self::key::{KeySettings, MOST_WEIGHT};
pub(crate) use self::slots::{SlotPool, Slots};

/// Its clones share the keys. The default is a server without any, which admits every request.
#[derive(Clone, Default)]
pub struct Keys(Option<Arc<Sources>>);

struct Sources {
    /// The keys of `--api-key`.
    given: Vec<Entry>,
    file: Option<PathBuf>,
    table: RwLock<Arc<Table>>,
}

#[derive(Default)]
struct Table {
    by_hash: HashMap<KeyHash, Arc<Key>>,
    by_name: HashMap<String, Arc<Key>>,
}

impl Keys {
    /// `given` are the keys of `--api-key`, which are named `api-key-1` and so on. A `file` must be good at the start, and
    /// is then watched for as long as the keys are in use.
    pub fn new(given: &[String], file: Option<PathBuf>) -> Result<Self, LoadError> {
        if given.is_empty() && file.is_none() {
            return Ok(Self::default());
        }
        let mut entries: Vec<Entry> = Vec::new();
        for (number, hash) in (1..).zip(given.iter().map(|key| KeyHash::of(key.as_bytes()))) {
            if entries.iter().all(|entry| entry.hashes != [hash]) {
                let name = format!("{}{number}", file::GIVEN_PREFIX);
                entries.push(Entry { name, hashes: vec![hash], settings: KeySettings::default() });
            }
        }
        let sources = Arc::new(Sources { given: entries, file, table: RwLock::default() });
        match &sources.file {
            Some(path) => reload::load_and_watch(&sources, path)?,
            None => sources.replace(Vec::new())?,
        }
        Ok(Self(Some(sources)))
    }

    /// Whether a request needs a key. That never changes, even if the file loses its last one.
    pub fn are_required(&self) -> bool {
        self.0.is_some()
    }

    /// Only hashes are compared, so the time that it takes tells nothing about a key.
    pub(crate) fn find(&self, secret: &[u8]) -> Option<Arc<Key>> {
        let hash = KeyHash::of(secret);
        self.0.as_ref()?.table.read().by_hash.get(&hash).cloned()
    }

    /// What the routes that need no key show to a request that has none: the models that every key may use.
    pub(crate) fn common_rights(&self) -> Rights {
        let Some(table) = self.0.as_ref().map(|sources| sources.table.read().clone()) else { return Rights::default() };
        Rights::of_all(table.by_name.values())
    }
}

impl Sources {
    /// Makes the given keys and these of the file the only ones. A name that stays keeps what it has used of its limits.
    fn replace(&self, entries: Vec<Entry>) -> Result<(), LoadError> {
        let (old, mut new) = (self.table.read().clone(), Table::default());
        for Entry { name, hashes, settings } in self.given.iter().cloned().chain(entries) {
            let key = Arc::new(Key::new(name.clone(), settings, old.by_name.get(&name).map(Arc::as_ref)));
            for hash in hashes {
                if let Some(other) = new.by_hash.insert(hash, key.clone()).filter(|other| other.name != name) {
                    let cause = format!("the API keys `{}` and `{name}` have the same hash", other.name);
                    return Err(LoadError::new(cause, "Remove one of them, and make a new key with `penstock key`."));
                }
            }
            new.by_name.insert(name, key);
        }
        *self.table.write() = Arc::new(new);
        Ok(())
    }
}
