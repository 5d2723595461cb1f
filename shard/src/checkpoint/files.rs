//! Which files hold a model's weights. A folder is never globbed: trainers leave other tensors beside the model's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use penstock_protocol::LoadError;
use serde::Deserialize;

use crate::read_json;

pub struct WeightFiles {
    /// One of [`WeightFiles::ENTRIES`].
    pub entry: &'static str,
    /// The entry itself, or the files that it indexes.
    pub parts: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl WeightFiles {
    /// The first of these that a model has is the one that counts.
    pub const ENTRIES: &[&str] = &["model.safetensors", "model.safetensors.index.json"];

    /// Of the files, only an index has to be in `folder` yet.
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

    pub(crate) fn in_folder(folder: &Path) -> Result<Self, LoadError> {
        match Self::ENTRIES.iter().find(|entry| folder.join(entry).exists()) {
            Some(entry) => Self::from_entry(folder, entry),
            None => Err(Self::missing_from(&folder.display().to_string())),
        }
    }

    pub fn missing_from(place: &str) -> LoadError {
        LoadError::new(
            format!("{place} has no weights: none of {}", Self::ENTRIES.join(", ")),
            "Save the model there with `save_pretrained`.",
        )
    }
}
