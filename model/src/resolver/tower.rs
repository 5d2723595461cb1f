//! Finds a vision tower's tensors. They are resolved apart from the text model's, which serves without them.

use std::collections::{HashMap, HashSet};

use penstock_protocol::LoadError;

use super::faults::Kind;
use super::ignored::name_in_tower;
use super::names::Names;
use super::{Found, Patch, Resolved, Search};
use crate::checkpoint::Checkpoint;
use crate::spec::{ModelSpec, Slots};

impl Resolved {
    /// Adds the tensors for the `slots` of a tower that feeds the model of this `spec`, or adds none.
    pub(crate) fn add_tower(
        &mut self,
        spec: &ModelSpec,
        slots: &Slots,
        checkpoint: &Checkpoint,
    ) -> Result<(), LoadError> {
        let saved = checkpoint.tensors.iter().filter_map(|(name, stored)| Some((name_in_tower(name)?, (name, stored))));
        let saved: HashMap<String, _> = saved.collect();
        if saved.is_empty() {
            return Err(LoadError::new(
                format!("{} was saved without the vision tower", checkpoint.name),
                "Save the whole model (AutoModelForImageTextToText, not AutoModelForCausalLM).",
            ));
        }
        let mut search = Search::new(spec, Names::find(spec, &[], checkpoint.name, &checkpoint.tensors)?, checkpoint);
        let (mut seen, mut found) = (HashSet::new(), Vec::new());
        for part in slots.parts().filter(|part| !part.name.is_empty() && seen.insert(&part.name)) {
            let Some(&(name, stored)) = saved.get(&part.name) else {
                search.faults.add(Kind::Missing, &part.name, "is missing");
                continue;
            };
            let shape = part.alias.as_ref().map_or(&part.shape, |alias| &alias.shape);
            let Some(stored) = search.take(name, stored, part, shape) else { continue };
            match stored.subtensor(0, &part.shape) {
                Some(stored) => {
                    found.push((part.name.clone(), Found { stored, patch: Patch::default(), resized: None }))
                }
                None => search.faults.add(Kind::Mistyped, name, "is saved as a transposed view"),
            }
        }
        LoadError::all(search.faults.into_errors()).map(|()| self.found.extend(found))
    }
}
