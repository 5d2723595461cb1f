//! Finds a vision tower's tensors. They are resolved apart from the text model's, which serves without them.

use std::collections::{HashMap, HashSet};

use penstock_protocol::LoadError;

use super::faults::Kind;
use super::ignored::name_in_tower;
use super::names::Names;
use super::{Adapter, Found, Patches, Resolved, Search};
use crate::checkpoint::Checkpoint;
use crate::spec::{ModelSpec, Part, Slots};

impl Resolved {
    /// Adds the tensors for the `slots` of a tower that feeds the model of this `spec`, or adds none.
    pub(crate) fn add_tower(
        &mut self,
        spec: &ModelSpec,
        slots: &Slots,
        checkpoint: &Checkpoint,
        adapter: Option<&Adapter>,
    ) -> Result<(), LoadError> {
        let saved = checkpoint.tensors.iter().filter_map(|(name, stored)| Some((name_in_tower(name)?, (name, stored))));
        let saved: HashMap<String, _> = saved.collect();
        if saved.is_empty() {
            return Err(LoadError::new(
                format!("{} was saved without the vision tower", checkpoint.name),
                "Save the whole model (AutoModelForImageTextToText, not AutoModelForCausalLM).",
            ));
        }
        let (mut seen, mut found) = (HashSet::new(), Vec::new());
        let parts = Vec::from_iter(slots.parts().filter(|part| !part.name.is_empty() && seen.insert(&part.name)));
        let mut search = Search::new(spec, Names::find(spec, &[], checkpoint.name, &checkpoint.tensors)?, checkpoint);
        let adapter = adapter.and_then(|adapter| adapter.of_tower.as_deref());
        let mut patches = adapter.map(|adapter| Patches::new(adapter, spec, &parts)).transpose()?;
        for part in parts {
            let Some(&(name, stored)) = saved.get(&part.name) else {
                search.faults.add(Kind::Missing, &part.name, "is missing");
                continue;
            };
            let whole = part.alias.as_ref().map_or(part.clone(), |alias| Part::new(&part.name, alias.shape.clone()));
            let replacement = patches.as_mut().and_then(|patches| patches.replacement(&whole));
            let patch = patches.as_mut().map(|patches| patches.patch(part)).unwrap_or_default();
            let stored = replacement.or_else(|| search.take(name, stored, part, &whole.shape));
            match stored.filter(|stored| stored.shape == whole.shape).map(|stored| stored.subtensor(0, &part.shape)) {
                Some(Some(stored)) => found.push((part.name.clone(), Found { stored, patch, resized: None })),
                Some(None) => search.faults.add(Kind::Mistyped, name, "is saved as a transposed view"),
                None => {}
            }
        }
        let faults = search.faults.into_errors().into_iter().chain(patches.into_iter().flat_map(Patches::into_errors));
        LoadError::all(faults).map(|()| self.found.extend(found))
    }
}
