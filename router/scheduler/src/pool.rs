//! One pool of refcounted blocks, which is also the prefix cache: a free block stays findable until it is reused.

use std::collections::{BTreeMap, HashMap};

use penstock_protocol::{Block, Token};

/// A BLAKE3 hash of some tokens and all that came before them. A client cannot make two of them collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Chain([u8; 32]);

impl Chain {
    /// Before any token.
    pub(crate) fn start(cache_salt: Option<&str>) -> Chain {
        Chain(cache_salt.map_or([0; 32], |salt| blake3::derive_key("penstock: cache salt", salt.as_bytes())))
    }

    pub(crate) fn then(self, tokens: &[Token]) -> Chain {
        let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        Chain(blake3::keyed_hash(&self.0, &bytes).into())
    }
}

/// What a block holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    /// One group's keys and values for the last tokens of a chain.
    Decoder { group: usize, chain: Chain },
    /// The `index`th block of an encoded source.
    Source { index: usize, chain: Chain },
}

#[derive(Clone, Copy, Default)]
struct State {
    holders: usize,
    key: Option<Key>,
    /// Its place in `Pool::cached`, while it is there.
    released: u64,
}

pub(crate) struct Pool {
    capacity: usize,
    /// With more blocks than this cached, the oldest is reused rather than an untouched one.
    pub(crate) most_cached: usize,
    /// The blocks handed out so far. The others have never been touched, so they cost no memory.
    states: Vec<State>,
    /// Free, with nothing worth finding.
    blank: Vec<Block>,
    /// Free and findable, the longest unused first.
    cached: BTreeMap<u64, Block>,
    index: HashMap<Key, Block>,
    releases: u64,
}

impl Pool {
    pub(crate) fn new(capacity: usize) -> Self {
        let (states, blank, cached, index) = Default::default();
        Self { capacity, most_cached: usize::MAX, states, blank, cached, index, releases: 0 }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self { most_cached: self.most_cached, ..Self::new(self.capacity) };
    }

    pub(crate) fn free(&self) -> usize {
        self.capacity - self.states.len() + self.blank.len() + self.cached.len()
    }

    pub(crate) fn holders(&self, block: Block) -> usize {
        self.states[block as usize].holders
    }

    pub(crate) fn find(&self, key: Key) -> Option<Block> {
        self.index.get(&key).copied()
    }

    /// A block to write to. Ask [`Pool::free`] first.
    pub(crate) fn take(&mut self) -> Block {
        let block = if let Some(block) = self.blank.pop() {
            block
        } else if self.states.len() < self.capacity && self.cached.len() <= self.most_cached {
            self.states.push(State::default());
            (self.states.len() - 1) as Block
        } else {
            self.cached.pop_first().expect("a block is taken only when one is free").1
        };
        self.withdraw(block);
        self.states[block as usize].holders = 1;
        block
    }

    /// Adds a holder to a block that is held or findable.
    pub(crate) fn hold(&mut self, block: Block) {
        let state = &mut self.states[block as usize];
        if state.holders == 0 {
            self.cached.remove(&state.released);
        }
        state.holders += 1;
    }

    pub(crate) fn release(&mut self, block: Block) {
        let state = &mut self.states[block as usize];
        state.holders -= 1;
        match (state.holders, state.key) {
            (0, None) => self.blank.push(block),
            (0, Some(_)) => {
                self.releases += 1;
                state.released = self.releases;
                self.cached.insert(self.releases, block);
            }
            _ => {}
        }
    }

    /// Makes a held block findable. It displaces an older copy, so that a chain's blocks age together.
    pub(crate) fn publish(&mut self, block: Block, key: Key) {
        if let Some(older) = self.index.insert(key, block).filter(|&older| older != block) {
            let state = &mut self.states[older as usize];
            state.key = None;
            if state.holders == 0 {
                self.cached.remove(&state.released);
                self.blank.push(older);
            }
        }
        self.states[block as usize].key = Some(key);
    }

    /// Makes a held block one that cannot be found.
    pub(crate) fn withdraw(&mut self, block: Block) {
        if let Some(key) = self.states[block as usize].key.take() {
            self.index.remove(&key);
        }
    }

    /// `held` lists each block once for each of its holders.
    pub(crate) fn audit(&self, held: impl Iterator<Item = Block>) -> Result<(), String> {
        let count = |blocks: &mut dyn Iterator<Item = Block>| {
            let mut counts = vec![0; self.states.len()];
            blocks.for_each(|block| counts[block as usize] += 1);
            counts
        };
        let (holders, blank) = (count(&mut { held }), count(&mut self.blank.iter().copied()));
        let (cached, indexed) = (count(&mut self.cached.values().copied()), count(&mut self.index.values().copied()));
        for (block, state) in self.states.iter().enumerate() {
            let (free, keyed) = (usize::from(state.holders == 0), usize::from(state.key.is_some()));
            let found = [holders[block], blank[block], cached[block], indexed[block]];
            let expected = [state.holders, free * (1 - keyed), free * keyed, keyed];
            if found != expected || state.key.is_some_and(|key| self.find(key) != Some(block as Block)) {
                return Err(format!("block {block} is [held, blank, cached, indexed] {found:?}, not {expected:?}"));
            }
        }
        Ok(())
    }
}
