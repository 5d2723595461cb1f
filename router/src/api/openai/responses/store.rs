//! The responses that clients may read again or go on from. They are kept in memory, within a limit, for each key apart.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use parking_lot::Mutex;

use crate::http::Caller;

/// A request can name a history of this many bytes in a few, and each request reads all of its history. Images
/// are not tokenized, so only the store's size bounds them.
pub(super) const LONGEST_HISTORY: usize = 16 << 20;
/// An upper estimate of what the maps take for a response and its owner, and what the allocator takes for an item.
const RESPONSE_OVERHEAD: usize = 2048;
const ITEM_OVERHEAD: usize = 64;

/// A response as JSON text, which takes a fraction of the memory that it would parsed.
pub(super) struct Stored {
    pub(super) reply: String,
    /// The whole conversation, so that it outlives the responses before it. It shares their items' memory, and is
    /// counted as if it did not.
    pub(super) items: Vec<Arc<str>>,
    /// Where its own output begins among the `items`.
    pub(super) first_output: usize,
    /// How many of their bytes are images.
    pub(super) image_bytes: usize,
}

pub(super) fn bytes_of(item: &str) -> usize {
    item.len() + ITEM_OVERHEAD
}

pub(crate) struct Store {
    capacity: usize,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// Each response with its number, which gives its age.
    responses: HashMap<(Caller, String), (u64, Arc<Stored>)>,
    owners: HashMap<Caller, Holding>,
    by_bytes: BTreeSet<(usize, Caller)>,
    bytes: usize,
    added: u64,
}

#[derive(Default)]
struct Holding {
    bytes: usize,
    /// The id and the bytes of each response, by its number.
    ids: BTreeMap<u64, (String, usize)>,
}

impl Store {
    pub(crate) fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, contents: Mutex::default() })
    }
}

impl Contents {
    fn change(&mut self, owner: Caller, change: impl FnOnce(&mut Holding)) {
        let mut holding = self.owners.remove(&owner).unwrap_or_default();
        self.by_bytes.remove(&(holding.bytes, owner));
        self.bytes -= holding.bytes;
        change(&mut holding);
        self.bytes += holding.bytes;
        if !holding.ids.is_empty() {
            self.by_bytes.insert((holding.bytes, owner));
            self.owners.insert(owner, holding);
        }
    }

    fn remove(&mut self, owner: Caller, id: String) -> bool {
        let Some((number, _)) = self.responses.remove(&(owner, id)) else { return false };
        self.change(owner, |holding| holding.bytes -= holding.ids.remove(&number).map_or(0, |(_, bytes)| bytes));
        true
    }

    /// The oldest response of the key that holds the most, so that a busy client cannot push out a quiet one.
    fn next_to_evict(&self) -> Option<(Caller, String)> {
        let &(_, owner) = self.by_bytes.last()?;
        self.owners[&owner].ids.first_key_value().map(|(_, (id, _))| (owner, id.clone()))
    }
}

/// One key's view of the store. It is empty, and takes nothing, where there is no store, as in a batch.
#[derive(Clone, Default)]
pub(crate) struct OwnStore(Option<(Arc<Store>, Caller)>);

impl<S: Sync> FromRequestParts<S> for OwnStore {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        let store = parts.extensions.get::<Arc<Store>>().filter(|store| store.capacity > 0);
        Ok(Self(store.cloned().zip(parts.extensions.get().copied())))
    }
}

impl OwnStore {
    pub(super) fn is_on(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn get(&self, id: &str) -> Option<Arc<Stored>> {
        let (store, owner) = self.0.as_ref()?;
        store.contents.lock().responses.get(&(*owner, id.to_owned())).map(|(_, stored)| stored.clone())
    }

    pub(super) fn remove(&self, id: &str) -> bool {
        self.0.as_ref().is_some_and(|(store, owner)| store.contents.lock().remove(*owner, id.to_owned()))
    }

    /// Returns whether the response was small enough to be kept. Its `id` must be new.
    pub(super) fn insert(&self, id: &str, stored: Stored) -> bool {
        let Some((store, owner)) = &self.0 else { return false };
        let history: usize = stored.items.iter().map(|item| bytes_of(item)).sum();
        let bytes = RESPONSE_OVERHEAD + stored.reply.capacity() + history;
        if bytes > store.capacity || history.saturating_sub(stored.image_bytes) > LONGEST_HISTORY {
            return false;
        }
        let mut contents = store.contents.lock();
        while contents.bytes + bytes > store.capacity
            && let Some((owner, id)) = contents.next_to_evict()
        {
            contents.remove(owner, id);
        }
        contents.added += 1;
        let number = contents.added;
        contents.responses.insert((*owner, id.to_owned()), (number, Arc::new(stored)));
        contents.change(*owner, |holding| {
            holding.bytes += bytes;
            holding.ids.insert(number, (id.to_owned(), bytes));
        });
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_that_holds_the_most_loses_its_oldest_response_and_no_key_sees_anothers() {
        let store = Store::new(4 * RESPONSE_OVERHEAD);
        let [quiet, busy] = ["quiet", "busy"].map(|key| OwnStore(Some((store.clone(), Caller::of(key.as_bytes())))));
        let sized =
            |bytes: usize| Stored { reply: "x".repeat(bytes), items: Vec::new(), first_output: 0, image_bytes: 0 };
        assert!(quiet.insert("first", sized(0)));
        assert!(["a", "b", "c", "d", "e"].iter().all(|id| busy.insert(id, sized(0))));
        let held = |own: &OwnStore| {
            ["first", "a", "b", "c", "d", "e"].into_iter().filter(|id| own.get(id).is_some()).collect::<Vec<_>>()
        };
        assert_eq!([held(&quiet), held(&busy)], [vec!["first"], vec!["c", "d", "e"]]);

        assert!(!busy.insert("huge", sized(4 * RESPONSE_OVERHEAD)) && !busy.remove("first"));
        assert!(quiet.remove("first") && ["c", "d", "e"].iter().all(|id| busy.remove(id)));
        let contents = store.contents.lock();
        assert_eq!([contents.bytes, contents.owners.len(), contents.by_bytes.len()], [0; 3]);
    }
}
