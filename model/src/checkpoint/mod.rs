//! The tensors that a folder's weight files hold, known from their headers and read one at a time.

mod files;
mod in_file;
mod joined;
mod pickle;
mod quantized;
mod safetensors;
mod selection;
mod stale;
mod stored;
mod torch;
mod weight_file;
mod wrappers;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use penstock_protocol::LoadError;

pub use self::files::WeightFiles;
pub(crate) use self::in_file::InFile;
pub(crate) use self::quantized::{
    Bundle, Fault as BundleFault, QUANTIZATION_FILES, check_quantization, is_for_activations,
};
pub(crate) use self::selection::{Picks, Reader};
pub(crate) use self::stored::StoredTensor;
use self::weight_file::WeightFile;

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
    pub(crate) tensors: BTreeMap<String, StoredTensor>,
    /// The trainers' wrappers that were stripped from the names.
    pub(crate) wrappers: BTreeSet<String>,
    /// What is wrong with a file that holds only a head for multi-token prediction.
    pub(crate) mtp_fault: Option<LoadError>,
    /// The method that it was quantized by, such as `gptq`.
    pub(crate) method: Option<&'static str>,
    /// The quantized weights that are saved as several tensors. In `tensors`, each one's codes stand in for it.
    pub(crate) bundles: BTreeMap<String, Bundle>,
}

impl Checkpoint {
    /// `entries` are [`WeightFiles::MODEL`] or [`WeightFiles::ADAPTER`].
    pub(crate) fn open(folder: &Path, entries: &'static [&'static str]) -> Result<Self, LoadError> {
        Self::read(folder, &WeightFiles::in_folder(folder, entries)?)
    }

    pub(crate) fn of_gguf(tensors: BTreeMap<String, StoredTensor>) -> Self {
        Self {
            name: "the GGUF file",
            tensors,
            wrappers: BTreeSet::new(),
            method: Some("gguf"),
            mtp_fault: None,
            bundles: BTreeMap::new(),
        }
    }

    fn read(folder: &Path, files: &WeightFiles) -> Result<Self, LoadError> {
        let (mut tensors, mut faults, mut mtp_fault) = (BTreeMap::new(), Vec::new(), None);
        for part in &files.parts {
            let header = WeightFile::open(&folder.join(part)).and_then(|file| {
                // The first bytes decide the format, since people rename one format to the other.
                if torch::is_torch(&file.start) { torch::read_header(&file) } else { safetensors::read_header(&file) }
            });
            match header {
                Ok(header) => tensors.extend(header),
                Err(fault) if files.is_of_mtp_head(folder, part) => mtp_fault = Some(fault),
                Err(fault) => faults.push(fault),
            }
        }
        LoadError::all(faults)?;
        if tensors.is_empty() {
            return Err(saved_empty(format!(
                "{} was saved empty: it has no tensors",
                folder.join(files.entry).display()
            )));
        }
        let (tensors, wrappers) = wrappers::strip(files.entry, tensors)?;
        Ok(Self { name: files.entry, tensors, wrappers, mtp_fault, method: None, bundles: BTreeMap::new() })
    }
}
