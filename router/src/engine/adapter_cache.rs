//! Decides which adapters the shards hold, within a budget of memory. It has no I/O: plan orders, then absorb answers.
//!
//! A request *holds* its adapter from before it is submitted until it ends, and a held adapter is never evicted.
//! Requests for adapters that are not loaded wait in order, but behind those of an API key that holds less for its weight.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use penstock_protocol::{AdapterFailure, AdapterId, AdapterLoads, AdapterOrders, LoadError};
use penstock_scheduler::{Owner, RequestId};

/// An adapter that the shards were loading at so many crashes in a row is taken to cause them.
const MOST_CRASHES: u8 = 3;

/// What an adapter's folder holds at one time.
#[derive(Clone, Debug)]
pub struct AdapterVersion {
    pub id: AdapterId,
    pub folder: PathBuf,
    /// The memory that it takes once it is loaded.
    pub bytes: usize,
    /// Whether it was trained with a vision tower's weights too, which no request can have of its own.
    pub adapts_tower: bool,
}

#[derive(Default)]
pub(super) struct AdapterCache {
    pub(super) budget: usize,
    entries: HashMap<AdapterId, Entry>,
    waiting: Vec<Waiter>,
    /// Those that the shards have yet to be told to drop.
    unload: Vec<AdapterId>,
    /// It counts the holds, as a clock.
    uses: u64,
    pub(super) loads: u64,
}

struct Waiter {
    request: RequestId,
    owner: Owner,
    version: AdapterVersion,
}

struct Entry {
    version: AdapterVersion,
    state: State,
    /// Each has its API key, unless it was submitted under another's hold.
    holders: HashMap<RequestId, Option<u64>>,
    last_use: u64,
    crashes: u8,
}

enum State {
    /// The shards have yet to be told to load it.
    Wanted,
    /// So many shards have answered.
    Loading(usize, Option<AdapterFailure>),
    Loaded,
}

/// The requests whose wait is over, and those whose adapter is lost.
pub(super) type Verdicts = Vec<(RequestId, Result<(), AdapterFailure>)>;

impl AdapterCache {
    /// Returns whether the request holds it at once. Otherwise it waits for a verdict. It must fit the budget.
    pub(super) fn hold(&mut self, request: RequestId, owner: Owner, version: &AdapterVersion) -> bool {
        let waiter = Waiter { request, owner, version: version.clone() };
        let is_held = self.waiting.is_empty() && self.grant(&waiter);
        self.waiting.extend((!is_held).then_some(waiter));
        is_held
    }

    /// Adds a request that is submitted under another's hold. That fails if the adapter has been lost since.
    pub(super) fn join(&mut self, request: RequestId, adapter: AdapterId) -> bool {
        let entry = self.entries.get_mut(&adapter).filter(|entry| !entry.holders.is_empty());
        entry.map(|entry| entry.holders.insert(request, None)).is_some()
    }

    pub(super) fn leave(&mut self, request: RequestId) {
        if !self.entries.values_mut().any(|entry| entry.holders.remove(&request).is_some()) {
            self.waiting.retain(|waiter| waiter.request != request);
        }
    }

    fn grant(&mut self, Waiter { request, owner, version }: &Waiter) -> bool {
        let Some(entry @ Entry { state: State::Loaded, .. }) = self.entries.get_mut(&version.id) else { return false };
        self.uses += 1;
        entry.last_use = self.uses;
        // New shards read it from there, and the folder that first had these files may have been renamed.
        entry.version.folder.clone_from(&version.folder);
        entry.holders.insert(*request, Some(owner.key));
        true
    }

    /// The sort is stable, so a key's requests keep their order, and one that has moved ahead stays there on a tie.
    fn order_waiters(&mut self) {
        let mut held = HashMap::<u64, usize>::new();
        for entry in self.entries.values().filter(|_| self.waiting.len() > 1) {
            for key in HashSet::<&u64>::from_iter(entry.holders.values().flatten()) {
                *held.entry(*key).or_default() += entry.version.bytes;
            }
        }
        let share = |owner: Owner| held.get(&owner.key).map_or(0, |bytes| bytes.div_ceil(owner.weight.get().into()));
        self.waiting.sort_by_key(|waiter| share(waiter.owner));
    }

    /// How many adapters are loaded or on their way, and their bytes.
    pub(super) fn usage(&self) -> (usize, usize) {
        (self.entries.len(), self.entries.values().map(|entry| entry.version.bytes).sum())
    }

    /// Whether new shards still lack an adapter that some request holds. No step may run then.
    pub(super) fn is_restoring(&self) -> bool {
        self.entries.values().any(|entry| !entry.holders.is_empty() && !matches!(entry.state, State::Loaded))
    }

    /// Serves the queue. Returns what to send the shards, if they have anything to do.
    pub(super) fn plan(&mut self, verdicts: &mut Verdicts) -> Option<AdapterOrders> {
        // Once a request finds no room, those behind it may not prolong the holds on what it needs evicted.
        let mut retiring: Option<HashSet<AdapterId>> = None;
        self.order_waiters();
        for waiter in std::mem::take(&mut self.waiting) {
            let version = &waiter.version;
            if retiring.is_none() && !self.entries.contains_key(&version.id) {
                retiring = self.make_room(version).err();
            }
            match retiring.as_ref().is_none_or(|it| !it.contains(&version.id)) && self.grant(&waiter) {
                true => verdicts.push((waiter.request, Ok(()))),
                false => self.waiting.push(waiter),
            }
        }
        let mut orders = AdapterOrders { unload: std::mem::take(&mut self.unload), ..AdapterOrders::default() };
        for entry in self.entries.values_mut().filter(|entry| matches!(entry.state, State::Wanted)) {
            entry.state = State::Loading(0, None);
            orders.load.push((entry.version.id, entry.version.folder.clone()));
        }
        let is_loading = self.entries.values().any(|entry| matches!(entry.state, State::Loading(..)));
        (is_loading || !orders.unload.is_empty()).then_some(orders)
    }

    /// Evicts idle adapters for it, least recently used first. If that cannot be enough, it evicts none and returns the
    /// adapters that have to go.
    fn make_room(&mut self, version: &AdapterVersion) -> Result<(), HashSet<AdapterId>> {
        let is_busy = |entry: &Entry| !entry.holders.is_empty() || !matches!(entry.state, State::Loaded);
        let mut lacking = (self.usage().1 + version.bytes).saturating_sub(self.budget);
        let mut entries = Vec::from_iter(self.entries.values());
        entries.sort_unstable_by_key(|entry| (is_busy(entry), entry.last_use, entry.version.id.0));
        let mut victims = Vec::new();
        for entry in entries {
            victims.extend((lacking > 0).then_some(entry));
            lacking = lacking.saturating_sub(entry.version.bytes);
        }
        let ids = HashSet::from_iter(victims.iter().map(|entry| entry.version.id));
        if victims.into_iter().any(is_busy) {
            return Err(ids);
        }
        self.entries.retain(|id, _| !ids.contains(id));
        self.unload.extend(ids);
        let entry = Entry {
            version: version.clone(),
            state: State::Wanted,
            holders: HashMap::new(),
            last_use: self.uses,
            crashes: 0,
        };
        self.entries.insert(version.id, entry);
        Ok(())
    }

    /// Takes each shard's answer. A load ends when it has on all of them.
    pub(super) fn absorb(&mut self, answers: Vec<AdapterLoads>, verdicts: &mut Verdicts) {
        let shards = answers.len();
        for (id, loaded) in answers.into_iter().flatten() {
            let entry = self.entries.get_mut(&id).expect("an adapter is kept while it loads");
            let State::Loading(answers, failure) = &mut entry.state else { panic!("a shard has loaded it unasked") };
            (*answers, *failure) = (*answers + 1, failure.take().or(loaded.err()));
            match failure.clone() {
                _ if *answers < shards => {}
                None => (entry.state, entry.crashes, self.loads) = (State::Loaded, 0, self.loads + 1),
                Some(failure) => {
                    self.unload.push(id);
                    self.give_up(id, &failure, verdicts);
                }
            }
        }
    }

    fn give_up(&mut self, id: AdapterId, failure: &AdapterFailure, verdicts: &mut Verdicts) {
        let holders = self.entries.remove(&id).into_iter().flat_map(|entry| entry.holders.into_keys());
        let waiters = self.waiting.iter().filter(|waiter| waiter.version.id == id).map(|waiter| waiter.request);
        verdicts.extend(holders.chain(waiters).map(|request| (request, Err(failure.clone()))));
        self.waiting.retain(|waiter| waiter.version.id != id);
    }

    /// The next shards start with no adapter, and are given those that requests hold or were about to.
    pub(super) fn lose_shards(&mut self, verdicts: &mut Verdicts) {
        self.unload.clear();
        let is_awaited = |id: &AdapterId| self.waiting.iter().any(|waiter| waiter.version.id == *id);
        self.entries.retain(|id, entry| !entry.holders.is_empty() || is_awaited(id));
        let mut fatal = Vec::new();
        for (id, entry) in &mut self.entries {
            entry.crashes += u8::from(matches!(std::mem::replace(&mut entry.state, State::Wanted), State::Loading(..)));
            fatal.extend((entry.crashes == MOST_CRASHES).then_some(*id));
        }
        let cause = "the model's processes ended each time that they loaded it";
        let failure = AdapterFailure::Refused(LoadError::new(cause, "See the server's log."));
        fatal.into_iter().for_each(|id| self.give_up(id, &failure, verdicts));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each adapter takes one byte, and has a letter for its name.
    struct Story(AdapterCache, RequestId);

    impl Story {
        fn new(budget: usize) -> Self {
            Self(AdapterCache { budget, ..AdapterCache::default() }, 0)
        }

        fn ask(&mut self, name: char) -> RequestId {
            self.ask_as(0, name, "")
        }

        fn ask_as(&mut self, key: u64, name: char, folder: &str) -> RequestId {
            self.1 += 1;
            let (id, folder) = (AdapterId([name as u8; 32]), folder.into());
            self.0.hold(
                self.1,
                Owner { key, ..Owner::anonymous(self.1) },
                &AdapterVersion { id, folder, bytes: 1, adapts_tower: false },
            );
            self.1
        }

        /// Lets two shards follow all orders. Returns those, and the requests that got their adapters.
        fn settle(&mut self) -> (String, Vec<RequestId>) {
            let (mut done, mut verdicts) = (String::new(), Verdicts::new());
            while let Some(AdapterOrders { unload, load, .. }) = self.0.plan(&mut verdicts) {
                done.extend(unload.iter().flat_map(|id| ['-', id.0[0] as char]));
                done.extend(load.iter().flat_map(|(id, _)| ['+', id.0[0] as char]));
                let answer = Vec::from_iter(load.into_iter().map(|(id, _)| (id, Ok(()))));
                self.0.absorb(vec![answer; 2], &mut verdicts);
            }
            (done, verdicts.into_iter().map(|(request, _)| request).collect())
        }

        fn serve(&mut self, name: char) -> String {
            let (request, (done, _)) = (self.ask(name), self.settle());
            self.0.leave(request);
            done
        }
    }

    #[test]
    fn the_least_recently_used_adapter_is_evicted() {
        let mut story = Story::new(2);
        assert_eq!(['a', 'b', 'a', 'c', 'a', 'b'].map(|name| story.serve(name)), ["+a", "+b", "", "-b+c", "", "-c+b"]);
    }

    #[test]
    fn a_stream_of_requests_for_a_loaded_adapter_cannot_keep_another_out() {
        let mut story = Story::new(2);
        let [first, _] = ['a', 'b'].map(|name| (story.ask(name), story.settle()).0);
        let [outsider, again, other] = ['c', 'a', 'b'].map(|name| story.ask(name));
        assert_eq!(story.settle(), (String::new(), vec![other]));
        story.0.leave(first);
        assert_eq!(story.settle(), ("-a+c".into(), vec![outsider]));
        story.0.leave(outsider);
        assert_eq!(story.settle(), ("-c+a".into(), vec![again]));
    }

    #[test]
    fn a_key_that_holds_nothing_passes_the_queue_of_one_that_fills_the_memory() {
        let mut story = Story::new(1);
        let [first, second, ..] = ['a', 'b', 'c', 'd'].map(|name| story.ask_as(1, name, ""));
        let light = story.ask_as(2, 'z', "");
        assert_eq!(story.settle().1, [first]);
        assert_eq!(story.settle().1.len(), 0);
        story.0.leave(first);
        assert_eq!(story.settle().1, [light]);
        story.0.leave(light);
        assert_eq!(story.settle().1, [second]);
    }

    #[test]
    fn new_shards_read_an_adapter_from_where_it_was_last_found() {
        let (mut story, mut verdicts) = (Story::new(1), Verdicts::new());
        ["candidate", "prod"].into_iter().for_each(|folder| _ = (story.ask_as(0, 'a', folder), story.settle()));
        story.0.lose_shards(&mut verdicts);
        assert_eq!(story.0.plan(&mut verdicts).unwrap().load[0].1, PathBuf::from("prod"));
    }

    #[test]
    fn new_shards_get_what_is_held_before_any_step_and_a_fatal_adapter_is_given_up() {
        let (mut story, mut verdicts) = (Story::new(3), Verdicts::new());
        story.serve('a');
        story.ask('b');
        story.settle();
        story.0.lose_shards(&mut verdicts);
        assert!(story.0.is_restoring());
        assert_eq!((story.settle().0.as_str(), story.0.is_restoring()), ("+b", false));

        let mut story = Story::new(1);
        let request = story.ask('c');
        for _ in 0..MOST_CRASHES {
            assert!(verdicts.is_empty() && story.0.plan(&mut verdicts).is_some());
            story.0.lose_shards(&mut verdicts);
        }
        assert!(matches!(verdicts[..], [(failed, Err(_))] if failed == request) && story.0.usage() == (0, 0));
    }
}
