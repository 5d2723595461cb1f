//! One sequence of decoder tokens, its block tables in the KV cache, and its recurrent state.

mod draft;
mod state;

use std::sync::Arc;

use penstock_protocol::{
    Block, Change, Entry, LAST_SAMPLED, PlacedImage, SequenceId, StateSlot, Step, TableEdit, Token, Want,
};

use crate::MaskSource;
use crate::block_pool::{BlockHash, BlockKey};
use crate::kv_cache::KvCacheManager;
use crate::recurrent_state::RecurrentState;

#[derive(Clone, Default)]
struct BlockTable {
    blocks: Vec<Block>,
    /// The blocks before this one are behind a sliding window, and freed. Their numbers only keep the others in place.
    first: usize,
    /// How many of the blocks the shards have been told of.
    sent: usize,
}

impl BlockTable {
    fn held(&self) -> &[Block] {
        &self.blocks[self.first..]
    }
}

/// Whole blocks that a sequence can start from instead of computing them: a hit in the prefix cache.
#[derive(Default)]
pub(crate) struct Prefix {
    pub(crate) len: usize,
    tables: Vec<BlockTable>,
    /// The snapshot of the recurrent state after the same blocks.
    pub(crate) state: Option<StateSlot>,
    /// How long the hit would have been with a snapshot at every block.
    pub(crate) junction: usize,
}

impl Prefix {
    /// The first `len` blocks of each group, as far as the next token reads them, if `block_at` has them all.
    fn gather(kv: &KvCacheManager, len: usize, block_at: impl Fn(usize, usize) -> Option<Block>) -> Option<Prefix> {
        let tables = (0..kv.layout.groups.len()).map(|group| {
            let first = kv.first_read(group, len * kv.layout.block_tokens);
            let blocks = (0..len).map(|index| if index < first { Some(0) } else { block_at(group, index) });
            Some(BlockTable { blocks: blocks.collect::<Option<_>>()?, first, sent: 0 })
        });
        Some(Prefix { len, tables: tables.collect::<Option<_>>()?, ..Prefix::default() })
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.tables.iter().flat_map(BlockTable::held).copied()
    }
}

#[derive(Clone)]
pub(crate) struct Sequence {
    /// The id that the shards know it by, while it runs.
    pub(crate) id: Option<SequenceId>,
    /// The last is the placeholder [`LAST_SAMPLED`] while a step is planned ahead of the one that samples it.
    pub(crate) tokens: Vec<Token>,
    /// The tokens before this one are in the KV cache, or will be when the planned steps have run.
    pub(crate) computed: usize,
    pub(crate) grammar: Option<Box<dyn MaskSource>>,
    /// The last step that it has an entry in.
    pub(crate) last_step: u64,
    /// The images in its prompt.
    images: Arc<[PlacedImage]>,
    /// The hash before each block, and after the last whole one.
    hashes: Vec<BlockHash>,
    tables: Vec<BlockTable>,
    state: RecurrentState,
}

impl Sequence {
    pub(crate) fn new(
        tokens: Vec<Token>,
        images: Arc<[PlacedImage]>,
        grammar: Option<Box<dyn MaskSource>>,
        is_beam: bool,
    ) -> Self {
        let state = RecurrentState::new(tokens.len(), is_beam);
        Self {
            id: None,
            tokens,
            images,
            computed: 0,
            grammar,
            last_step: 0,
            hashes: Vec::new(),
            tables: Vec::new(),
            state,
        }
    }

    /// Sets the hash of all that its blocks depend on besides its tokens. Call it before the sequence starts.
    pub(crate) fn seed_hashes(&mut self, seed: BlockHash) {
        if self.hashes.first() != Some(&seed) {
            self.hashes = vec![seed];
        }
    }

    pub(crate) fn uncomputed(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub(crate) fn known(&self) -> &[Token] {
        self.tokens.strip_suffix(&[LAST_SAMPLED]).unwrap_or(&self.tokens)
    }

    pub(crate) fn push_placeholder(&mut self) {
        self.tokens.push(LAST_SAMPLED);
    }

    pub(crate) fn drop_placeholder(&mut self) {
        self.tokens.truncate(self.known().len());
    }

    /// Whether the oldest step in flight, `step`, brings what follows its known tokens.
    pub(crate) fn is_answered_by(&self, step: u64) -> bool {
        self.known().len() < self.tokens.len() || self.uncomputed() == 0 && self.last_step == step
    }

    /// Adds the token that follows the known ones. A step in flight may be computing it already.
    pub(crate) fn append_token(&mut self, kv: &mut KvCacheManager, token: Token) {
        self.drop_placeholder();
        self.tokens.push(token);
        self.cache_full_blocks(kv, self.tokens.len() - 1);
        if self.state.slot.is_some() {
            self.tend_snapshots(kv);
        }
    }

    /// Enters the blocks that were filled from position `from` on into the prefix cache, if their tokens are known.
    fn cache_full_blocks(&mut self, kv: &mut KvCacheManager, from: usize) {
        let size = kv.layout.block_tokens;
        let filled = from / size..self.computed.min(self.known().len()) / size;
        if filled.is_empty() {
            return;
        }
        self.extend_hashes(size);
        for (group, table) in self.tables.iter().enumerate() {
            for index in filled.start.max(table.first)..filled.end {
                kv.pool.cache(table.blocks[index], self.key(group, index));
            }
        }
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.tables.iter().flat_map(BlockTable::held).copied()
    }

    fn extend_hashes(&mut self, size: usize) {
        for tokens in self.tokens[..self.known().len()].chunks_exact(size).skip(self.hashes.len() - 1) {
            let index = self.hashes.len() - 1;
            let images = &self.images[PlacedImage::within(&self.images, index * size..(index + 1) * size)];
            // The chain carries an image on from the block in which it starts.
            let new = images.iter().filter(|image| image.span().start >= index * size);
            self.hashes.push(new.fold(self.hashes[index].then(tokens), BlockHash::then_image));
        }
    }

    /// The hash of the tokens up to the end of a block, if a lookup or a step has needed it.
    pub(crate) fn block_hash(&self, index: usize) -> Option<BlockHash> {
        self.hashes.get(index + 1).copied()
    }

    fn key(&self, group: usize, index: usize) -> BlockKey {
        BlockKey::Decoder { group, hash: self.hashes[index + 1] }
    }

    /// The longest hit in the prefix cache, of at most `limit` tokens. Attention and the recurrent state resume at the
    /// same place.
    pub(crate) fn find_prefix(&mut self, kv: &KvCacheManager, limit: usize) -> Prefix {
        let size = kv.layout.block_tokens;
        self.extend_hashes(size);
        let find = |group: usize, index: usize| kv.pool.find(self.key(group, index));
        let with_keys = |mut len: usize| {
            // A missing block rules out every prefix that would read it, so the search goes on with those before it.
            while let Some(hole) = (0..kv.layout.groups.len())
                .find_map(|group| (kv.first_read(group, len * size)..len).find(|&index| find(group, index).is_none()))
            {
                len = hole;
            }
            len
        };
        let (junction, state) = (with_keys(limit / size), |len: usize| kv.states.find(self.hashes[len]));
        let mut len = junction;
        while kv.states.is_used() && len > 0 && state(len).is_none() {
            len = with_keys((1..len).rfind(|&len| state(len).is_some()).unwrap_or(0));
        }
        let prefix = Prefix::gather(kv, len, find).expect("the search ends at a length without holes");
        Prefix { state: state(len), junction, ..prefix }
    }

    /// How many whole blocks `self` can share with `other`. Its last token is left out, since it must be computed.
    pub(crate) fn common_blocks(&self, other: &Sequence, size: usize) -> usize {
        self.tokens[..self.tokens.len() - 1].iter().zip(&other.tokens).take_while(|(a, b)| a == b).count() / size
    }

    /// The first `len` blocks of a sequence that has just started from a prefix no longer than that.
    pub(crate) fn lend_prefix(&self, kv: &KvCacheManager, len: usize) -> Prefix {
        let block_at = |group: usize, index: usize| {
            let table = &self.tables[group];
            (index >= table.first).then(|| table.blocks[index])
        };
        Prefix::gather(kv, len, block_at).expect("a longer prefix reads no earlier block")
    }

    /// Starts running from `prefix`. [`Sequence::grow`] allocates the blocks for the rest.
    pub(crate) fn start(&mut self, kv: &mut KvCacheManager, prefix: Prefix) -> SequenceId {
        prefix.blocks().for_each(|block| kv.pool.retain(block));
        if let Some(slot) = prefix.state {
            kv.states.retain(slot);
            kv.states.note_hit(self.hashes[prefix.len]);
        }
        kv.states.sequences += 1;
        (self.state.slot, self.state.junction) = (prefix.state, prefix.junction);
        (self.computed, self.tables) = (prefix.len * kv.layout.block_tokens, prefix.tables);
        *self.id.insert(kv.new_id())
    }

    /// How many more blocks it needs to hold all its tokens.
    pub(crate) fn missing_blocks(&self, kv: &KvCacheManager, ahead: usize) -> usize {
        self.tables.iter().enumerate().map(|(group, table)| self.table_len(kv, group, ahead) - table.blocks.len()).sum()
    }

    /// A sliding window takes blocks for only `ahead` of the tokens that are still to be computed.
    fn table_len(&self, kv: &KvCacheManager, group: usize, ahead: usize) -> usize {
        kv.table_len(group, self.tokens.len(), self.computed.saturating_add(ahead))
    }

    /// The partly filled blocks that its newest token goes into, which are copied on write. Earlier shared blocks are
    /// not among them: a resumed beam fills those for the other beams too, so it must not copy them.
    pub(crate) fn open_blocks(&self, size: usize) -> impl Iterator<Item = Block> {
        let open = self.open_index(size);
        self.tables.iter().filter_map(move |table| Some(table.blocks[open?]))
    }

    fn open_index(&self, size: usize) -> Option<usize> {
        (self.uncomputed() == 1 && !self.computed.is_multiple_of(size)).then(|| self.computed / size)
    }

    /// Allocates its missing blocks, and a copy of each open block that it shares.
    pub(crate) fn grow(&mut self, kv: &mut KvCacheManager, ahead: usize, step: &mut Step) {
        let open = self.open_index(kv.layout.block_tokens);
        for table in &mut self.tables {
            if let Some(index) = open.filter(|&index| kv.pool.ref_count(table.blocks[index]) > 1) {
                let (shared, own) = (table.blocks[index], kv.pool.allocate());
                step.copies.push((shared, own));
                kv.pool.release(shared);
                (table.blocks[index], table.sent) = (own, table.sent.min(index));
            }
        }
        for group in 0..self.tables.len() {
            let len = self.table_len(kv, group, ahead);
            self.tables[group].blocks.resize_with(len, || kv.pool.allocate());
        }
    }

    /// Counts the next `count` tokens as computed by `step`, and returns an entry for them that wants nothing.
    pub(crate) fn advance(&mut self, kv: &mut KvCacheManager, count: usize, step: u64) -> Entry {
        let position = self.computed;
        (self.computed, self.last_step) = (position + count, step);
        self.cache_full_blocks(kv, position);
        let spare = kv.spare_entries.pop().map(|it| (it.tokens, it.tables, it.state));
        let (mut tokens, mut tables, mut state) = spare.unwrap_or_default();
        state.stores.clear();
        self.tokens[position..self.computed].clone_into(&mut tokens);
        tables.resize_with(self.tables.len(), || TableEdit { keep: 0, append: Vec::new() });
        for (table, edit) in self.tables.iter_mut().zip(&mut tables) {
            edit.keep = std::mem::replace(&mut table.sent, table.blocks.len());
            table.blocks[edit.keep..].clone_into(&mut edit.append);
        }
        let sequence = self.id.expect("a scheduled sequence is running");
        Entry { sequence, position, tokens, tables, state, score: Vec::new(), want: Want::Nothing }
    }

    /// Frees the blocks behind each sliding window. The step that is being planned must not read them.
    pub(crate) fn free_behind_windows(&mut self, kv: &mut KvCacheManager) {
        for (group, table) in self.tables.iter_mut().enumerate() {
            let first = kv.first_read(group, self.computed);
            table.blocks[table.first..first].iter().for_each(|&block| kv.pool.release(block));
            table.first = first;
        }
    }

    /// A running copy that shares every block, and the recurrent state.
    pub(crate) fn fork(&self, kv: &mut KvCacheManager) -> Sequence {
        let (from, to) = (self.id.expect("only a running sequence is forked"), kv.new_id());
        kv.changes.push(Change::Fork { from, to });
        self.blocks().for_each(|block| kv.pool.retain(block));
        self.slots().for_each(|slot| kv.states.retain(slot));
        kv.states.sequences += 1;
        Sequence { id: Some(to), ..self.clone() }
    }

    /// Stops running. The tail is freed first, so that the prefix lasts longest in the prefix cache.
    pub(crate) fn stop(&mut self, kv: &mut KvCacheManager) {
        kv.states.sequences -= usize::from(self.id.is_some());
        self.state.release(&mut kv.states);
        kv.changes.extend(self.id.take().map(Change::Close));
        for index in (0..self.tables.iter().map(|table| table.blocks.len()).max().unwrap_or(0)).rev() {
            let held = self.tables.iter().filter(|table| (table.first..table.blocks.len()).contains(&index));
            held.for_each(|table| kv.pool.release(table.blocks[index]));
        }
        self.tables.clear();
        self.computed = 0;
    }
}
