//! The adapters that a shard holds, and which of them each row of the next operations has.

use std::collections::HashMap;
use std::sync::Arc;

use penstock_kernels::{Adapter, Backend, LoraWeights, Result, RowAdapters};
use penstock_protocol::AdapterId;

pub(crate) struct Adapters<B: Backend> {
    rows: RowAdapters<B::Lora>,
    /// The model's matrices, in the order of the walk that fills its spec.
    sites: Vec<Arc<B::Matrix>>,
    loaded: HashMap<AdapterId, Arc<Adapter<B::Lora>>>,
}

impl<B: Backend> Default for Adapters<B> {
    fn default() -> Self {
        Self { rows: RowAdapters::default(), sites: Vec::new(), loaded: HashMap::new() }
    }
}

impl<B: Backend> Adapters<B> {
    /// Makes `base` the next site. Slots that are tied share their weights, and may still have different LoRAs.
    pub(crate) fn add_site(&mut self, backend: &B, base: Arc<B::Matrix>) -> Arc<B::Matrix> {
        let adaptable = backend.adaptable(&base, &self.rows, self.sites.len());
        self.sites.push(base);
        Arc::new(adaptable)
    }

    pub(crate) fn pack(&self, backend: &B, site: usize, lora: &LoraWeights, to: &mut Adapter<B::Lora>) -> Result<()> {
        backend.lora(&self.sites[site], lora).map(|lora| to.insert(site, lora))
    }

    pub(crate) fn insert(&mut self, id: AdapterId, adapter: Adapter<B::Lora>) {
        self.loaded.insert(id, Arc::new(adapter));
    }

    pub(crate) fn remove(&mut self, id: AdapterId) {
        self.loaded.remove(&id);
    }

    /// Gives the rows of the following operations these adapters.
    pub(crate) fn assign<'a>(&self, rows: impl IntoIterator<Item = &'a Option<AdapterId>>) {
        let mut rows = rows.into_iter();
        if self.loaded.is_empty() {
            // A draft head has no sites, and drafts with its own weights whatever a sequence's adapter is.
            return assert!(self.sites.is_empty() || rows.all(Option::is_none), "a row's adapter is not loaded");
        }
        // A prompt's rows all have one adapter, which is looked up once.
        let mut last = (&None, None);
        self.rows.assign(rows.map(|id| {
            if id != last.0 {
                last = (id, id.map(|id| self.loaded.get(&id).expect("a row's adapter is loaded")));
            }
            last.1
        }));
    }

    /// Leaves every row with the base. A draft head borrows two of the matrices, for rows of its own.
    pub(crate) fn clear(&self) {
        self.assign([]);
    }
}
