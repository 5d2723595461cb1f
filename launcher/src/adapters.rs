//! The adapters on the disk: those that the flags name, which are checked at the start, and those of `--lora-dir`, which
//! are not read until a request names one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use penstock_files::read_json_if_there;
use penstock_hub::{Options, Unpacked, find_adapter};
use penstock_model::{ADAPTER_CONFIG, AdapterFiles, CONFIG, Machine, Model, Overlay};
use penstock_protocol::LoadError;
use penstock_router::adapters::{AdapterStore, is_reserved};
use penstock_router::engine::AdapterVersion;

use serde_json::Value;
use tracing::{info, warn};

use crate::cli::flags::{AdapterFlags, AdapterPlace};

/// Beyond the named adapters, the default budget has this much for a folder.
const FOLDER_BYTES: usize = 2 << 30;
/// Without a folder it has this much, so that a small adapter can be replaced by a larger one.
const MARGIN_BYTES: usize = 128 << 20;
/// A folder that changes each time that it is read is given up after so many.
const READS: usize = 3;
/// A refused folder is read again after so long even if its files look the same, since the cause may have passed.
const REFUSAL_LASTS: Duration = Duration::from_secs(2);

type Opened = Result<AdapterVersion, LoadError>;

pub struct Store {
    base: Model,
    labels: Vec<String>,
    machine: Machine,
    named: BTreeMap<String, PathBuf>,
    folder: Option<PathBuf>,
    budget: usize,
    /// What each folder held when it was last read, and when that was.
    known: Mutex<HashMap<PathBuf, (AdapterFiles, Opened, Instant)>>,
    /// Folders are read one at a time, so that many first requests leave the cores to the streams.
    reading: Mutex<()>,
    _unpacked: Vec<Unpacked>,
}

impl Store {
    /// `base` is the whole model, with its `labels` if it classifies, and `spare` is the memory that it leaves.
    pub fn read(
        flags: &AdapterFlags,
        options: Options,
        (base, labels): (Model, &[String]),
        (machine, spare): (Machine, usize),
    ) -> Result<Self, LoadError> {
        let (places, folder) = (flags.named()?, flags.folder().map(PathBuf::from));
        folder.iter().try_for_each(|folder| check_folder(folder))?;
        let (named, known, reading) = (BTreeMap::new(), Mutex::default(), Mutex::default());
        let mut store = Self {
            base,
            labels: labels.into(),
            machine,
            named,
            folder,
            budget: 0,
            known,
            reading,
            _unpacked: Vec::new(),
        };
        let (mut options, mut sizes, mut errors) = (options, Vec::new(), Vec::new());
        for (name, AdapterPlace { id, revision }) in places {
            if is_reserved(&name) {
                let cause = format!("an adapter is called `{name}`, which clients send when they mean the base");
                return Err(LoadError::new(cause, "Give the adapter another name."));
            }
            options.revision = revision;
            let found = find_adapter(&id, &options).and_then(|(folder, unpacked)| {
                store._unpacked.extend(unpacked);
                sizes.push(store.bytes(&store.check(&folder)?));
                Ok(store.named.insert(name.clone(), folder))
            });
            errors
                .extend(found.err().map(|it| LoadError { cause: format!("the adapter `{name}`: {}", it.cause), ..it }));
        }
        LoadError::all(errors)?;

        let (all, largest) = (sizes.iter().sum::<usize>(), sizes.iter().copied().max().unwrap_or(0));
        // The activations and the KV cache come from the same memory, so what may never be needed gets little of it.
        let wanted = 2 * all + store.folder.as_ref().map_or(MARGIN_BYTES, |_| FOLDER_BYTES).min(spare / 8);
        store.budget = flags.lora_memory_bytes.unwrap_or(wanted.min(spare / 2).max(largest));
        store.check_fits(largest)?;
        if store.budget > spare {
            let [budget, spare] = [store.budget, spare].map(|bytes| HumanBytes(bytes as u64));
            let cause = format!("the adapters may take {budget}, and the weights leave {spare}");
            return Err(LoadError::new(cause, "Lower --lora-memory-bytes, or give the server more memory."));
        }
        Ok(store)
    }

    pub fn describe(&self) -> String {
        let named =
            (!self.named.is_empty()).then(|| format!("{:.500}", Vec::from_iter(self.named.keys().cloned()).join(", ")));
        let all = named.into_iter().chain(self.folder.iter().map(|folder| format!("those in {}", folder.display())));
        let (all, budget) = (Vec::from_iter(all).join(", and "), HumanBytes(self.budget as u64));
        format!("adapters: {all}; up to {budget} of them are loaded as requests need them")
    }

    /// Matches the adapter to the base, whose labels its replies will have.
    fn check(&self, folder: &Path) -> Result<Overlay<'_>, LoadError> {
        let config: Option<Value> =
            if self.labels.is_empty() { None } else { read_json_if_there(&folder.join(CONFIG))? };
        let own = config.as_ref().and_then(|config| config["id2label"].as_object());
        let is_kept = |(id, label): (usize, &String)| {
            own.is_none_or(|own| own.get(&id.to_string()).is_some_and(|it| it == label))
        };
        if !self.labels.iter().enumerate().all(is_kept) {
            let remedy =
                "Adapters that share a base share its labels. Serve this one as a model of its own, with `--model-id`.";
            return Err(LoadError::new(format!("its {CONFIG} has another `id2label` than the base's"), remedy));
        }
        self.base.overlay(folder)
    }

    fn bytes(&self, adapter: &Overlay) -> usize {
        let each = adapter.bytes(self.machine.shards).into_iter();
        if self.machine.on_gpu { each.max().unwrap_or(0) } else { each.sum() }
    }

    fn check_fits(&self, bytes: usize) -> Result<(), LoadError> {
        let cause = || {
            let [bytes, budget] = [bytes, self.budget].map(|bytes| HumanBytes(bytes as u64));
            format!("an adapter takes {bytes}, and the memory for all of them is {budget}")
        };
        if bytes > self.budget { Err(LoadError::new(cause(), "Raise --lora-memory-bytes.")) } else { Ok(()) }
    }

    /// A name is one folder right below `--lora-dir`, and never a path. Hidden folders are those still being written.
    fn folder_of(&self, name: &str) -> Option<PathBuf> {
        let is_plain = !is_reserved(name) && !name.starts_with('.') && !name.contains(['/', '\\', ',']);
        let in_folder = || Some(self.folder.as_ref().filter(|_| is_plain)?.join(name));
        self.named.get(name).cloned().or_else(|| in_folder().filter(|folder| folder.join(ADAPTER_CONFIG).exists()))
    }

    fn current(&self, name: &str, folder: &Path) -> Opened {
        let known = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let if_known = |files: &AdapterFiles| {
            let known = known();
            let (read, opened, when) = known.get(folder)?;
            (read == files && (opened.is_ok() || when.elapsed() < REFUSAL_LASTS)).then(|| opened.clone())
        };
        for _ in 0..READS {
            let files = AdapterFiles::find(folder)?;
            if let Some(opened) = if_known(&files) {
                return opened;
            }
            let _turn = self.reading.lock();
            if let Some(opened) = if_known(&files) {
                return opened;
            }
            let opened = self.check(folder).and_then(|adapter| {
                let (bytes, adapts_tower) = (self.bytes(&adapter), adapter.adapts_tower);
                self.check_fits(bytes)?;
                Ok(AdapterVersion { id: files.identify()?, folder: folder.into(), bytes, adapts_tower })
            });
            if files.are_unchanged() {
                match &opened {
                    Ok(version) => info!("the adapter {name:?} takes {}", HumanBytes(version.bytes as u64)),
                    Err(error) => warn!("the adapter {name:?} is refused: {}", error.cause),
                }
                known().insert(folder.into(), (files, opened.clone(), Instant::now()));
                return opened;
            }
        }
        Err(LoadError::new("its files keep changing", "Ask again once it is saved."))
    }
}

impl AdapterStore for Store {
    fn budget(&self) -> usize {
        self.budget
    }

    fn named(&self) -> (Vec<String>, bool) {
        (self.named.keys().cloned().collect(), self.folder.is_some())
    }

    fn names(&self) -> Vec<String> {
        let entries = self.folder.iter().flat_map(|folder| folder.read_dir()).flatten().flatten();
        let found = entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| self.has(name));
        BTreeSet::from_iter(found.chain(self.named.keys().cloned())).into_iter().collect()
    }

    fn has(&self, name: &str) -> bool {
        self.folder_of(name).is_some()
    }

    fn open(&self, name: &str) -> Option<Opened> {
        let folder = self.folder_of(name)?;
        let hide_path =
            |error: LoadError| LoadError { cause: error.cause.replace(&*folder.to_string_lossy(), name), ..error };
        Some(self.current(name, &folder).map_err(hide_path))
    }
}

fn check_folder(folder: &Path) -> Result<(), LoadError> {
    let (shown, remedy) = (folder.display(), "Give it a folder that has a subfolder for each adapter.");
    folder.read_dir().map_err(|error| LoadError::new(format!("cannot list --lora-dir {shown}: {error}"), remedy))?;
    match folder.join(ADAPTER_CONFIG).exists() {
        true => Err(LoadError::new(format!("--lora-dir {shown} is itself an adapter"), remedy)),
        false => Ok(()),
    }
}
