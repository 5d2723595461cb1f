//! The keys that are in force.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use penstock_protocol::LoadError;

use super::file::{Entry, GIVEN_PREFIX, KeyHash};
use super::key::{Key, Rights};
use super::settings::KeySettings;

pub(super) struct KeyTable {
    /// The keys of `--api-key`.
    given: Vec<Entry>,
    current: RwLock<Arc<Index>>,
}

#[derive(Default)]
struct Index {
    by_hash: HashMap<KeyHash, Arc<Key>>,
    by_name: HashMap<String, Arc<Key>>,
}

impl KeyTable {
    /// It admits no key until the first [`KeyTable::replace`].
    pub(super) fn new(keys: &[String]) -> Self {
        let mut given: Vec<Entry> = Vec::new();
        for (number, hash) in (1..).zip(keys.iter().map(|key| KeyHash::of(key.as_bytes()))) {
            if given.iter().all(|entry| entry.hashes != [hash]) {
                let name = format!("{GIVEN_PREFIX}{number}");
                given.push(Entry { name, hashes: vec![hash], settings: KeySettings::default() });
            }
        }
        Self { given, current: RwLock::default() }
    }

    pub(super) fn count(&self) -> usize {
        self.current.read().by_name.len()
    }

    /// Only hashes are compared, so the time that it takes tells nothing about a key.
    pub(super) fn find(&self, secret: &[u8]) -> Option<Arc<Key>> {
        let hash = KeyHash::of(secret);
        self.current.read().by_hash.get(&hash).cloned()
    }

    pub(super) fn common_rights(&self) -> Rights {
        Rights::of_all(self.current.read().by_name.values())
    }

    /// Makes the given keys and these of the file the only ones. A name that stays keeps what it has used of its limits.
    pub(super) fn replace(&self, entries: Vec<Entry>) -> Result<(), LoadError> {
        let (old, mut new) = (self.current.read().clone(), Index::default());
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
        *self.current.write() = Arc::new(new);
        Ok(())
    }
}
