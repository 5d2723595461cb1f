//! A whole weight file and a split one in the same folder.
//!
//! When transformers saves in shards it leaves an earlier whole file, and would then load that one. When it saves a
//! whole file it removes the earlier shards and leaves their index, so an index without shards means nothing.

use std::collections::BTreeMap;
use std::path::Path;

use penstock_protocol::LoadError;

use super::{Checkpoint, StoredTensor, WeightFiles};

impl WeightFiles {
    /// The name of the index that these weights would have if they were sharded, unless they are.
    pub fn shard_index(entry: &str) -> Option<&'static str> {
        Self::MODEL.iter().copied().find(|index| index.strip_suffix(".index.json") == Some(entry))
    }

    /// Refuses a model whose whole file differs from shards beside it. It reads both to the end if they agree.
    pub fn check_one_save(folder: &Path) -> Result<(), LoadError> {
        // What else is wrong with the files is told when the model is opened.
        let Ok(whole) = Self::in_folder(folder, Self::MODEL) else { return Ok(()) };
        let Some(Ok(mut split)) = Self::shard_index(whole.entry).map(|index| Self::from_entry(folder, index)) else {
            return Ok(());
        };
        let listed = split.parts.len();
        split.parts.retain(|part| folder.join(part).exists());
        if split.parts.is_subset(&whole.parts) {
            return Ok(());
        }
        let difference = match LoadError::both(Checkpoint::read(folder, &whole), Checkpoint::read(folder, &split)) {
            Ok((ours, theirs)) => {
                let mut only_ours = ours.tensors.iter().filter(|(name, _)| !theirs.tensors.contains_key(*name));
                let has_all = split.parts.len() == listed;
                let unmatched = theirs.tensors.iter().find(|(name, it)| !is_among(name, it, &ours.tensors));
                let unmatched =
                    unmatched.or_else(|| only_ours.find(|(name, it)| has_all && !is_among(name, it, &theirs.tensors)));
                unmatched.map(|(name, _)| format!("they differ in `{name:.200}`"))
            }
            Err(error) => Some(error.cause),
        };
        let (file, index) = (whole.entry, split.entry);
        difference.map_or(Ok(()), |difference| {
            Err(LoadError::new(
                format!("{} has both {file} and the shards of {index}, from two saves: {difference}", folder.display()),
                format!("Remove the earlier save: {file} if the model was last saved in shards, or else {index}."),
            ))
        })
    }
}

/// A tied copy that only one save has kept is there under another name.
fn is_among(name: &str, stored: &StoredTensor, others: &BTreeMap<String, StoredTensor>) -> bool {
    match others.get(name) {
        Some(other) => other.has_values_of(stored),
        None => others.values().any(|other| other.has_values_of(stored)),
    }
}
