//! The tensors that a folder's weight files hold, known from their headers and read one at a time.

mod files;
mod pickle;
mod safetensors;
mod stale;
mod stored;
mod torch;
mod wrappers;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use penstock_files::{dangling_link, lfs_pointer};
use penstock_protocol::LoadError;

pub use self::files::{WeightFiles, is_model_file};
pub(crate) use self::stored::Stored;

const COPY_AGAIN: &str = "Copy or download the file again.";

/// The error for weights that a trainer did not gather before it saved them.
pub(crate) fn saved_empty(cause: String) -> LoadError {
    LoadError::new(
        cause,
        "Save it again from the gathered weights, or serve an earlier checkpoint. Under DeepSpeed ZeRO-3 or FSDP, call \
         `trainer.save_model()` on every rank, with `stage3_gather_16bit_weights_on_model_save` or `FULL_STATE_DICT`.",
    )
}

pub(crate) struct Checkpoint {
    /// The file that errors speak of: the only one, or the index.
    pub(crate) name: &'static str,
    pub(crate) tensors: BTreeMap<String, Stored>,
    /// Those that were stripped from the names.
    pub(crate) wrappers: BTreeSet<String>,
}

impl Checkpoint {
    /// `entries` are [`WeightFiles::MODEL`] or [`WeightFiles::ADAPTER`].
    pub(crate) fn open(folder: &Path, entries: &'static [&'static str]) -> Result<Self, LoadError> {
        Self::read(folder, &WeightFiles::in_folder(folder, entries)?)
    }

    fn read(folder: &Path, files: &WeightFiles) -> Result<Self, LoadError> {
        let (mut tensors, mut faults) = (BTreeMap::new(), Vec::new());
        for part in &files.parts {
            let header = WeightFile::open(&folder.join(part)).and_then(|file| {
                // By its first bytes, since people rename one format to the other.
                if torch::is_torch(&file.start) { torch::read_header(&file) } else { safetensors::read_header(&file) }
            });
            header.map_or_else(|fault| faults.push(fault), |header| tensors.extend(header));
        }
        LoadError::all(faults)?;
        if tensors.is_empty() {
            return Err(saved_empty(format!(
                "{} was saved empty: it has no tensors",
                folder.join(files.entry).display()
            )));
        }
        let (tensors, wrappers) = wrappers::strip(files.entry, tensors)?;
        Ok(Self { name: files.entry, tensors, wrappers })
    }
}

struct WeightFile {
    shown: String,
    file: Arc<File>,
    size: u64,
    /// Its first bytes.
    start: Vec<u8>,
}

impl WeightFile {
    fn open(path: &Path) -> Result<Self, LoadError> {
        let (shown, mut start) = (path.display().to_string(), Vec::new());
        let opened = File::open(path).and_then(|file| {
            (&file).take(32).read_to_end(&mut start)?;
            Ok((file.metadata()?.len(), Arc::new(file)))
        });
        let (size, file) = opened.map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => dangling_link(path).unwrap_or_else(|| {
                LoadError::new(format!("{shown} is missing, though the index lists it"), COPY_AGAIN)
            }),
            _ => LoadError::new(
                format!("cannot read {shown}: {error}"),
                "Check that it is a file that this user may read.",
            ),
        })?;
        lfs_pointer(path, &start).map_or(Ok(Self { shown, file, size, start }), Err)
    }

    /// Refuses a file that ends before `end`.
    fn reaches(&self, end: u64) -> Result<(), LoadError> {
        let cause = || format!("{} is cut short: it has {} bytes, and needs at least {end}", self.shown, self.size);
        if self.size < end { Err(LoadError::new(cause(), COPY_AGAIN)) } else { Ok(()) }
    }

    fn damaged(&self, format: &str, why: impl std::fmt::Display) -> LoadError {
        let (shown, size, why) = (&self.shown, self.size, why.to_string());
        LoadError::new(format!("{shown}, of {size} bytes, is not a whole {format} file: {why:.200}"), COPY_AGAIN)
    }
}
