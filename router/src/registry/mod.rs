//! The models of one server, by name. `api/routing.rs` finds the one that a request is for.

mod served;

use std::sync::Arc;

pub use self::served::{ServedModel, Status};

/// Its clones share the models.
#[derive(Clone)]
pub struct Registry {
    models: Arc<[Arc<ServedModel>]>,
}

impl Registry {
    /// There must be at least one model, and no two may share a name.
    pub fn new(models: impl IntoIterator<Item = Arc<ServedModel>>) -> Self {
        let models: Arc<[_]> = models.into_iter().collect();
        assert!(!models.is_empty(), "a server has a model");
        Self { models }
    }

    /// In the order in which they were given.
    pub fn models(&self) -> &[Arc<ServedModel>] {
        &self.models
    }

    /// The model that has this name, or else the only one that was loaded from this id.
    pub(crate) fn find(&self, name: &str) -> Option<&Arc<ServedModel>> {
        let mut by_id = self.models.iter().filter(|model| model.id == name);
        let by_name = self.models.iter().find(|model| model.names.iter().any(|own| own == name));
        by_name.or_else(|| by_id.next().filter(|_| by_id.next().is_none()))
    }

    /// Makes every model report that it is not ready. They still serve what they are given.
    pub fn drain(&self) {
        self.models.iter().for_each(|model| model.drain());
    }

    /// Fails every request with this `reason`, and all that come later. Returns how many there were.
    pub fn abort_all(&self, reason: &str) -> usize {
        self.drain();
        self.models.iter().filter_map(|model| model.service().ok()).map(|it| it.engine.abort_all(reason)).sum()
    }

    /// Why a new request had better go to another server. One model that serves is enough to be ready.
    pub(crate) fn unready_reason(&self) -> Option<String> {
        self.models.iter().map(|model| model.unready_reason()).reduce(|first, next| next.and(first)).flatten()
    }
}
