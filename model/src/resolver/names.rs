//! Maps a spec's tensor names to a checkpoint's, where a wrapper may have added a prefix or a base model may lack one.

use std::collections::{BTreeMap, HashSet};

use penstock_protocol::LoadError;

use super::ignored::is_in_tower;
use crate::spec::{ModelSpec, Part};

/// Finds entries of `stored` by their names in the spec.
pub(super) struct Names<'a, T> {
    base: &'static str,
    stored: &'a BTreeMap<String, T>,
    /// What stands before the body's names here, in place of the spec's base prefix.
    pub(super) prefix: &'a str,
}

impl<'a, T> Names<'a, T> {
    /// The prefix is the one under which most of `parts` are found.
    pub(super) fn find(
        spec: &ModelSpec,
        parts: &[&Part],
        file: &str,
        stored: &'a BTreeMap<String, T>,
    ) -> Result<Self, LoadError> {
        let base = spec.base_prefix;
        let wanted: HashSet<&str> = parts.iter().filter_map(|part| part.name.strip_prefix(base)).collect();
        let mut votes: BTreeMap<&str, usize> = BTreeMap::from([(base, 0)]);
        for name in stored.keys().filter(|name| name.len() < LONGEST_NAME && !is_in_tower(name)) {
            let cuts = boundaries(name).filter(|&cut| wanted.contains(&name[cut..]));
            cuts.for_each(|cut| *votes.entry(&name[..cut]).or_default() += 1);
        }
        let most = votes.values().max().copied();
        votes.retain(|_, count| Some(*count) == most);
        let prefix = match votes.into_keys().collect::<Vec<_>>()[..] {
            ref winners if winners.contains(&base) => base,
            [only] => only,
            ref winners => {
                let cause = format!("{file} holds the model more than once, under the prefixes {:?}", &winners[..2]);
                return Err(LoadError::new(cause, "Save the one to be served by itself, with `save_pretrained`."));
            }
        };
        Ok(Self { base, stored, prefix })
    }

    pub(super) fn get(&self, name: &str) -> Option<(&'a str, &'a T)> {
        let stored = |name: String| self.stored.get_key_value(&name).map(|(name, it)| (name.as_str(), it));
        // The head is outside the body, so it has only those wrappers' prefixes that are outside too.
        let outside = || boundaries(self.prefix).rev().find_map(|cut| stored(format!("{}{name}", &self.prefix[..cut])));
        match name.strip_prefix(self.base) {
            // A tensor from another folder has that folder's name, and no prefix.
            _ if name.contains('/') => stored(name.into()),
            Some(rest) => stored(format!("{}{rest}", self.prefix)),
            None => outside(),
        }
    }
}

/// Longer names are skipped, since hashing every suffix of a name takes quadratic time.
const LONGEST_NAME: usize = 1024;

/// Where each dot-separated piece of `name` starts.
fn boundaries(name: &str) -> impl DoubleEndedIterator<Item = usize> {
    [0].into_iter().chain(name.match_indices('.').map(|(dot, _)| dot + 1))
}
