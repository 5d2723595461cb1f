//! One key: its name, its settings and what it has used.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::limits::Usage;
use super::settings::KeySettings;

pub(crate) struct Key {
    pub(crate) name: String,
    /// It and `usage` last through reloads for as long as the name does. No key has the number 0.
    pub(super) number: u64,
    pub(super) settings: KeySettings,
    pub(super) usage: Arc<Mutex<Usage>>,
}

impl Key {
    pub(super) fn new(name: String, settings: KeySettings, before: Option<&Key>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let fresh = || (NEXT.fetch_add(1, Ordering::Relaxed), Arc::default());
        let (number, usage) = before.map_or_else(fresh, |key| (key.number, key.usage.clone()));
        usage.lock().set_limits(&settings);
        Self { name, number, settings, usage }
    }

    fn may_use(&self, name: &str) -> bool {
        let matches =
            |pattern: &String| pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start));
        self.settings.models.as_ref().is_none_or(|patterns| patterns.iter().any(matches))
    }
}

/// The models and adapters that a request may use and see. The default is all of them.
#[derive(Clone, Default)]
pub(crate) struct Rights(Vec<Arc<Key>>);

impl Rights {
    /// What each of the `keys` may use.
    pub(crate) fn of_all<'a>(keys: impl IntoIterator<Item = &'a Arc<Key>>) -> Self {
        Self(keys.into_iter().filter(|key| key.settings.models.is_some()).cloned().collect())
    }

    /// Whether it may use the model or the adapter that has these `names`.
    pub(crate) fn allow<'a>(&self, names: impl IntoIterator<Item = &'a str> + Clone) -> bool {
        self.0.iter().all(|key| names.clone().into_iter().any(|name| key.may_use(name)))
    }
}
