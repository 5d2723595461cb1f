//! The LoRA adapters that requests may choose by name, and which of them are in use.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use penstock_protocol::{AdapterId, LoadError};
use tokio::task::spawn_blocking;

use crate::engine::{AdapterVersion, Engine};
use crate::error::{Error, Rejection};
use crate::keys::Rights;

/// An adapter that is replaced while it loads is looked up again, so many times at most.
const ATTEMPTS: usize = 3;
/// What the shards have refused is not loaded again for so long, since each try evicts others. The cause may pass.
const REFUSAL_LASTS: Duration = Duration::from_secs(60);

/// TGI's and Hugging Face's clients send these names where their caller has named no model.
pub(crate) const STAND_INS: [&str; 3] = ["", "tgi", "dummy"];
/// TGI's name for no adapter.
const TGI_BASE: &str = "__base_model__";

/// Whether clients send this `name` when they mean the base, so that no adapter can have it.
pub fn is_reserved(name: &str) -> bool {
    name == TGI_BASE || STAND_INS.contains(&name)
}

/// Finds adapters on the disk. Only the first two methods never block.
pub trait AdapterStore: Send + Sync {
    /// The memory that loaded adapters may take.
    fn budget(&self) -> usize;

    /// The names that the flags give, and whether a folder may have more.
    fn named(&self) -> (Vec<String>, bool);

    fn names(&self) -> Vec<String>;

    fn has(&self, name: &str) -> bool;

    /// What the adapter's files hold now. That fits the budget. An error goes to the client, so it has no path.
    fn open(&self, name: &str) -> Option<Result<AdapterVersion, LoadError>>;
}

#[derive(Clone)]
pub struct Adapters {
    pub store: Arc<dyn AdapterStore>,
    usage: Arc<Mutex<AdapterUsage>>,
    /// The most memory that any adapter so far has taken.
    largest: Arc<AtomicUsize>,
    refused: Arc<Mutex<HashMap<AdapterId, (Instant, Error)>>>,
}

#[derive(Clone, Default)]
pub(crate) struct AdapterUsage {
    /// For each adapter that has any, the requests that hold it and those that wait for it.
    pub(crate) running: BTreeMap<String, usize>,
    pub(crate) waiting: BTreeMap<String, usize>,
}

/// It counts a request in one of the lists of an [`AdapterUsage`], until it is dropped.
struct Counted {
    usage: Arc<Mutex<AdapterUsage>>,
    list: fn(&mut AdapterUsage) -> &mut BTreeMap<String, usize>,
    name: String,
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut usage = self.usage.lock();
        let list = (self.list)(&mut usage);
        list.entry(self.name.clone()).and_modify(|count| *count -= 1);
        list.retain(|_, count| *count > 0);
    }
}

impl Adapters {
    pub fn new(store: Arc<dyn AdapterStore>, engine: &Engine) -> Self {
        engine.limit_adapters(store.budget());
        Self { store, usage: Arc::default(), largest: Arc::default(), refused: Arc::default() }
    }

    pub(crate) async fn has(&self, name: &str) -> Result<bool, Error> {
        let (store, name) = (self.store.clone(), name.to_owned());
        Ok(spawn_blocking(move || store.has(&name)).await?)
    }

    pub(crate) async fn names(&self) -> Result<Vec<String>, Error> {
        let store = self.store.clone();
        Ok(spawn_blocking(move || store.names()).await?)
    }

    /// How many adapters fit at once, as far as those so far show.
    pub(crate) fn capacity(&self) -> usize {
        self.store.budget().checked_div(self.largest.load(Ordering::Relaxed)).unwrap_or(1)
    }

    pub(crate) fn usage(&self) -> AdapterUsage {
        self.usage.lock().clone()
    }

    /// Waits until the shards have the adapter as it is on the disk now, and returns an `engine` that runs with it.
    pub(crate) async fn load(&self, engine: &Engine, choice: Choice<'_>) -> Result<Engine, Error> {
        let Choice { name, field } = choice;
        // What the key may not use is not there for it, and a name is counted only once it is known to be an adapter's.
        if !Rights::of_all(engine.call.key()).allow([name]) || !self.has(name).await? {
            return Err(choice.unknown());
        }
        let (_waiting, mut attempts) = (self.count(name, |usage| &mut usage.waiting), 1..ATTEMPTS);
        loop {
            let (store, own) = (self.store.clone(), name.to_owned());
            let version = spawn_blocking(move || store.open(&own)).await?.ok_or_else(|| choice.unknown())?;
            let version = version.map_err(|error| Error::of_adapter(&error).renaming("model", field))?;
            self.largest.fetch_max(version.bytes, Ordering::Relaxed);
            match self.hold(engine, version, name).await {
                Err(Error::Unavailable(_)) if attempts.next().is_some() => {}
                other => return other.map_err(|error| error.renaming("model", field)),
            }
        }
    }

    async fn hold(&self, engine: &Engine, version: AdapterVersion, name: &str) -> Result<Engine, Error> {
        let id = version.id;
        self.refused.lock().retain(|_, (since, _)| since.elapsed() < REFUSAL_LASTS);
        self.refused.lock().get(&id).map_or(Ok(()), |(_, error)| Err(error.clone()))?;
        let held = engine.with_adapter(version, || self.count(name, |usage| &mut usage.running)).await;
        if let Err(error @ Error::Invalid { .. }) = &held {
            self.refused.lock().insert(id, (Instant::now(), error.clone()));
        }
        held
    }

    fn count(&self, name: &str, list: fn(&mut AdapterUsage) -> &mut BTreeMap<String, usize>) -> Counted {
        *list(&mut self.usage.lock()).entry(name.into()).or_default() += 1;
        Counted { usage: self.usage.clone(), list, name: name.into() }
    }
}

/// An adapter's name, and the field that gives it.
#[derive(Clone, Copy)]
pub(crate) struct Choice<'a> {
    pub(crate) name: &'a str,
    field: &'static str,
}

impl<'a> Choice<'a> {
    /// `by_model` is the adapter that `model` names. As an `adapter_id`, the `base`'s own names mean none.
    pub(crate) fn of(
        by_model: Option<&'a str>,
        adapter_id: Option<&'a str>,
        base: &[String],
    ) -> Result<Option<Self>, Error> {
        match (by_model, adapter_id.filter(|id| !id.is_empty())) {
            (Some(name), Some(id)) if name != id => {
                let reason = format!("is `{id:.200}`, and the model is the adapter `{name:.200}`; give one");
                Err(Error::invalid("adapter_id", reason))
            }
            (_, Some(id)) if id == TGI_BASE || base.iter().any(|name| name == id) => Ok(None),
            (_, Some(name)) => Ok(Some(Self { name, field: "adapter_id" })),
            (name, None) => Ok(name.map(|name| Self { name, field: "model" })),
        }
    }

    pub(crate) fn unknown(self) -> Error {
        let Self { name, field } = self;
        Rejection::UnknownModel
            .because(format!("`{field}` is `{name:.200}`, and this model has no such adapter: see /v1/models"))
    }
}
