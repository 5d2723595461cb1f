//! The KV cache's pool of refcounted blocks. It also does the prefix caching: a free block can be found by its hash until
//! it is allocated again.

use std::collections::{BTreeMap, HashMap};

use penstock_protocol::{AdapterId, Block, Image, ImageKey, PlacedImage, Token};

/// A BLAKE3 hash of some tokens and all that came before them. A client cannot make two of them collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockHash([u8; 32]);

impl BlockHash {
    /// The hash before any token. Requests with different salts share no blocks.
    pub(crate) fn start(cache_salt: Option<&str>) -> BlockHash {
        BlockHash(cache_salt.map_or([0; 32], |salt| blake3::derive_key("penstock: cache salt", salt.as_bytes())))
    }

    /// Keys and values differ by adapter. No list of tokens has an odd number of bytes, so none can pass for one.
    pub(crate) fn under(self, adapter: Option<AdapterId>) -> BlockHash {
        adapter.map_or(self, |AdapterId(id)| BlockHash(blake3::keyed_hash(&self.0, &[&id[..], &[0]].concat()).into()))
    }

    pub(crate) fn then_audio(self, hash: [u8; 32]) -> BlockHash {
        BlockHash(blake3::keyed_hash(&self.0, &hash).into())
    }

    pub(crate) fn then(self, tokens: &[Token]) -> BlockHash {
        let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        BlockHash(blake3::keyed_hash(&self.0, &bytes).into())
    }

    /// The key of an image in the encoder cache. Its input has an odd length, so it is the hash of no tokens.
    pub(crate) fn image_key(self, image: &Image) -> ImageKey {
        blake3::Hasher::new_keyed(&self.0).update(&image.hash).update(&[2]).finalize().into()
    }

    /// Makes it cover an image's pixels, and the positions that they fill.
    pub(crate) fn then_image(self, image: &PlacedImage) -> BlockHash {
        let ends = image.rows.iter().flat_map(|rows| [rows.start as Token, rows.end as Token]);
        let mut hasher = blake3::Hasher::new_keyed(&self.then(&Vec::from_iter(ends)).0);
        BlockHash(hasher.update(&image.key).update(&[1]).finalize().into())
    }
}

/// What a block holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BlockKey {
    /// One group's keys and values for the last block of the tokens that `hash` covers.
    Decoder { group: usize, hash: BlockHash },
    /// The `index`th block of an encoded source.
    Source { index: usize, hash: BlockHash },
}

#[derive(Clone, Copy, Default)]
struct BlockState {
    ref_count: usize,
    key: Option<BlockKey>,
    /// The block's key in `BlockPool::cached`, while it is there.
    released: u64,
}

#[derive(Default)]
pub(crate) struct BlockPool {
    pub(crate) capacity: usize,
    /// With more free blocks than this in the prefix cache, the oldest is evicted before an untouched one is used.
    pub(crate) max_cached: usize,
    /// Whether the decoder's blocks stay out of the prefix cache. A transcript's would only pile up there.
    pub(crate) caches_only_sources: bool,
    /// The blocks handed out so far. The others have never been touched, so they cost no memory.
    states: Vec<BlockState>,
    /// The free blocks that are not in the prefix cache.
    blank: Vec<Block>,
    /// The free blocks that are in the prefix cache, least recently used first.
    cached: BTreeMap<u64, Block>,
    index: HashMap<BlockKey, Block>,
    releases: u64,
}

impl BlockPool {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, max_cached: usize::MAX, ..Self::default() }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self {
            max_cached: self.max_cached,
            caches_only_sources: self.caches_only_sources,
            ..Self::new(self.capacity)
        };
    }

    pub(crate) fn touched_blocks(&self) -> usize {
        self.states.len()
    }

    pub(crate) fn free_blocks(&self) -> usize {
        self.capacity - self.states.len() + self.blank.len() + self.cached.len()
    }

    pub(crate) fn ref_count(&self, block: Block) -> usize {
        self.states[block as usize].ref_count
    }

    pub(crate) fn find(&self, key: BlockKey) -> Option<Block> {
        self.index.get(&key).copied()
    }

    /// Returns a block to write to, evicting one from the prefix cache if it must. Check [`BlockPool::free_blocks`] first.
    pub(crate) fn allocate(&mut self) -> Block {
        let block = if let Some(block) = self.blank.pop() {
            block
        } else if self.states.len() < self.capacity && self.cached.len() <= self.max_cached {
            self.states.push(BlockState::default());
            (self.states.len() - 1) as Block
        } else {
            self.cached.pop_first().expect("a block is allocated only when one is free").1
        };
        self.uncache(block);
        self.states[block as usize].ref_count = 1;
        block
    }

    /// Adds a reference to a block that is in use or in the prefix cache.
    pub(crate) fn retain(&mut self, block: Block) {
        let state = &mut self.states[block as usize];
        if state.ref_count == 0 {
            self.cached.remove(&state.released);
        }
        state.ref_count += 1;
    }

    pub(crate) fn release(&mut self, block: Block) {
        let state = &mut self.states[block as usize];
        state.ref_count -= 1;
        match (state.ref_count, state.key) {
            (0, None) => self.blank.push(block),
            (0, Some(_)) => {
                self.releases += 1;
                state.released = self.releases;
                self.cached.insert(self.releases, block);
            }
            _ => {}
        }
    }

    /// Enters a block that is in use into the prefix cache. It displaces an older copy, so that the blocks of one prefix
    /// age together.
    pub(crate) fn cache(&mut self, block: Block, key: BlockKey) {
        if self.caches_only_sources && matches!(key, BlockKey::Decoder { .. }) {
            return;
        }
        if let Some(older) = self.index.insert(key, block).filter(|&older| older != block) {
            self.drop_key(older);
        }
        self.states[block as usize].key = Some(key);
    }

    /// Takes a source of so many `blocks` out of the prefix cache, unless a request is reading it.
    pub(crate) fn forget_source(&mut self, hash: BlockHash, blocks: usize) {
        for key in (0..blocks).map(|index| BlockKey::Source { index, hash }) {
            if let Some(block) = self.find(key).filter(|&block| self.ref_count(block) == 0) {
                self.index.remove(&key);
                self.drop_key(block);
            }
        }
    }

    fn drop_key(&mut self, block: Block) {
        let state = &mut self.states[block as usize];
        state.key = None;
        if state.ref_count == 0 {
            self.cached.remove(&state.released);
            self.blank.push(block);
        }
    }

    /// Removes a block that is in use from the prefix cache.
    pub(crate) fn uncache(&mut self, block: Block) {
        if let Some(key) = self.states[block as usize].key.take() {
            self.index.remove(&key);
        }
    }

    /// Checks the pool's records against `held`, which lists each block once for each reference to it.
    pub(crate) fn audit(&self, held: impl Iterator<Item = Block>) -> Result<(), String> {
        let count = |blocks: &mut dyn Iterator<Item = Block>| {
            let mut counts = vec![0; self.states.len()];
            blocks.for_each(|block| counts[block as usize] += 1);
            counts
        };
        let (ref_count, blank) = (count(&mut { held }), count(&mut self.blank.iter().copied()));
        let (cached, indexed) = (count(&mut self.cached.values().copied()), count(&mut self.index.values().copied()));
        for (block, state) in self.states.iter().enumerate() {
            let (free, keyed) = (usize::from(state.ref_count == 0), usize::from(state.key.is_some()));
            let found = [ref_count[block], blank[block], cached[block], indexed[block]];
            let expected = [state.ref_count, free * (1 - keyed), free * keyed, keyed];
            if found != expected || state.key.is_some_and(|key| self.find(key) != Some(block as Block)) {
                return Err(format!("block {block} is [held, blank, cached, indexed] {found:?}, not {expected:?}"));
            }
        }
        Ok(())
    }
}
