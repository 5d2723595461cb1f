//! Which files hold a model's weights. A folder is never globbed: trainers leave other tensors beside the model's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use penstock_files::read_json;
use penstock_protocol::LoadError;
use serde::Deserialize;

pub struct WeightFiles {
    /// One of [`WeightFiles::MODEL`] or [`WeightFiles::ADAPTER`].
    pub entry: &'static str,
    /// The entry itself, or the files that it indexes.
    pub parts: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl WeightFiles {
    /// The first of these files that a model has is loaded.
    pub const MODEL: &[&str] =
        &["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
    pub const ADAPTER: &[&str] = &["adapter_model.safetensors", "adapter_model.bin"];

    /// Only an index has to be in `folder` yet, so this works before the download.
    pub fn from_entry(folder: &Path, entry: &'static str) -> Result<Self, LoadError> {
        if !entry.ends_with(".json") {
            return Ok(Self { entry, parts: [entry.to_owned()].into() });
        }
        let parts: BTreeSet<String> = read_json::<Index>(&folder.join(entry))?.weight_map.into_values().collect();
        let is_inside = |part: &&String| Path::new(part).components().all(|it| matches!(it, Component::Normal(_)));
        match parts.iter().find(|part| !is_inside(part)) {
            None => Ok(Self { entry, parts }),
            Some(outside) => Err(LoadError::new(
                format!("{entry} lists {outside:?}, which is outside the model's folder"),
                "Move the file beside the index, and list it by its name alone.",
            )),
        }
    }

    pub fn in_folder(folder: &Path, entries: &'static [&'static str]) -> Result<Self, LoadError> {
        // A dangling link counts, so that opening it says what is wrong with it.
        if let Some(entry) = entries.iter().find(|entry| folder.join(entry).symlink_metadata().is_ok()) {
            return Self::from_entry(folder, entry);
        }
        let names = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.file_name());
        let formats = [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx"];
        let others: BTreeSet<_> =
            names.filter(|name| formats.iter().any(|it| name.to_string_lossy().ends_with(it))).collect();
        let found = others
            .first()
            .map_or(String::new(), |_| format!(". It has {:.300}", format!("{:?}", Vec::from_iter(&others))));
        Err(LoadError::new(
            format!("{} has no weights: none of {}{found}", folder.display(), entries.join(", ")),
            "Save the model there with `save_pretrained`, which also writes the index that split weights need.",
        ))
    }

    /// Whether the index gives `part` nothing but a head for multi-token prediction, which the model runs without.
    pub(super) fn is_of_mtp_head(&self, folder: &Path, part: &str) -> bool {
        let is_of_head = |name: &str| part.contains("mtp") || name.split('.').any(|module| module == "mtp");
        self.entry.ends_with(".json")
            && self.parts.len() > 1
            && read_json::<Index>(&folder.join(self.entry))
                .is_ok_and(|index| index.weight_map.iter().all(|(name, file)| file != part || is_of_head(name)))
    }

    /// Where the header of a safetensors file that begins with `start` ends, unless that is past the format's limit.
    pub fn header_end(start: &[u8]) -> Option<u64> {
        Some(u64::from_le_bytes(*start.first_chunk()?)).filter(|&len| len <= 100_000_000).map(|len| 8 + len)
    }
}
