//! An adapter's folder, read as far as its settings and its tensors' headers.

use std::collections::BTreeMap;
use std::path::Path;

use penstock_protocol::LoadError;

use super::saved::{Saved, by_target, check_saved};
use super::settings::Settings;
use crate::WeightFiles;
use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::resolver::ignored::{is_in_tower, name_in_tower};
use crate::spec::ModelSpec;

pub(crate) struct Adapter {
    pub(crate) file: &'static str,
    /// It is keyed by the name of the model's tensor.
    pub(super) saved: BTreeMap<String, Saved>,
    pub(super) settings: Settings,
    /// Its tensors for a vision tower, if it has any. `saved` leaves those out.
    pub(crate) of_tower: Option<Box<Adapter>>,
}

impl Adapter {
    pub(crate) fn open(folder: &Path) -> Result<Self, LoadError> {
        let (settings, checkpoint) =
            LoadError::both(Settings::read(folder), Checkpoint::open(folder, WeightFiles::ADAPTER))?;
        let Checkpoint { name: file, tensors, .. } = checkpoint;
        let in_tower = tensors.iter().filter_map(|(name, stored)| Some((name_in_tower(name)?, stored.clone())));
        let of_tower = by_target(file, in_tower, &settings)?;
        let saved = by_target(file, tensors.into_iter().filter(|(name, _)| !is_in_tower(name)), &settings)?;
        check_saved(file, &saved, &of_tower, &settings)?;
        let of_tower = (!of_tower.is_empty())
            .then(|| Box::new(Self { file, saved: of_tower, settings: settings.clone(), of_tower: None }));
        Ok(Self { file, saved, settings, of_tower })
    }

    /// The rows of the embedding, if the adapter has its own: fine-tuning often adds tokens.
    pub(crate) fn vocabulary(&self, spec: &ModelSpec) -> Option<usize> {
        let embedding = &spec.network.main.embedding.tokens.parts[0].name;
        let endings = spec.tied.iter().chain([embedding]).map(|name| name.trim_start_matches(spec.base_prefix));
        let own = |ending: &str| {
            self.saved.iter().filter(|(name, _)| name.ends_with(ending)).find_map(|it| it.1.whole.as_ref())
        };
        endings.filter_map(own).find_map(|table| table.shape.first().copied())
    }

    /// The tensors that it has whole, by their names in the model.
    pub(crate) fn copies(&self) -> impl Iterator<Item = (&String, &StoredTensor)> {
        self.saved.iter().filter_map(|(name, saved)| Some((name, saved.whole.as_ref()?)))
    }
}
