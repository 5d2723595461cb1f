//! One run of decoder tokens, and the blocks that hold its keys and values.

mod draft;

use penstock_protocol::{
    AttentionType, Block, CacheLayout, Change, Entry, LAST_SAMPLED, SequenceId, Step, TableEdit, Token, Want,
};

use crate::GrammarMatcher;
use crate::pool::{Chain, Key, Pool};
use crate::speculation::Ledger;

/// What all sequences share.
pub(crate) struct Books {
    pub(crate) layout: CacheLayout,
    pub(crate) pool: Pool,
    /// What the shard has yet to hear.
    pub(crate) changes: Vec<Change>,
    pub(crate) ledger: Ledger,
    /// Those of a step that has been sent, for their memory.
    pub(crate) spare_entries: Vec<Entry>,
    last_id: SequenceId,
}

impl Books {
    pub(crate) fn new(layout: CacheLayout, pool: Pool) -> Self {
        Self { layout, pool, changes: Vec::new(), ledger: Ledger::default(), spare_entries: Vec::new(), last_id: 0 }
    }

    fn new_id(&mut self) -> SequenceId {
        self.last_id += 1;
        self.last_id
    }

    pub(crate) fn blocks_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.layout.block_tokens)
    }

    /// The first block of `group` that the token at `position` reads.
    fn first_read(&self, group: usize, position: usize) -> usize {
        match self.layout.groups[group] {
            AttentionType::Full => 0,
            AttentionType::SlidingWindow(size) => (position + 1).saturating_sub(size) / self.layout.block_tokens,
        }
    }
}

#[derive(Clone, Default)]
struct Table {
    blocks: Vec<Block>,
    /// The blocks before this one have fallen behind a window. Their numbers only keep the others in place.
    first: usize,
    /// How many of the blocks the shard has.
    sent: usize,
}

impl Table {
    fn held(&self) -> &[Block] {
        &self.blocks[self.first..]
    }
}

/// Whole blocks that a sequence can start from instead of computing them.
#[derive(Default)]
pub(crate) struct Prefix {
    pub(crate) len: usize,
    tables: Vec<Table>,
}

impl Prefix {
    /// The first `len` blocks of each group, as far as the next token reads them, if `block_at` has them all.
    fn gather(books: &Books, len: usize, block_at: impl Fn(usize, usize) -> Option<Block>) -> Option<Prefix> {
        let tables = (0..books.layout.groups.len()).map(|group| {
            let first = books.first_read(group, len * books.layout.block_tokens);
            let blocks = (0..len).map(|index| if index < first { Some(0) } else { block_at(group, index) });
            Some(Table { blocks: blocks.collect::<Option<_>>()?, first, sent: 0 })
        });
        Some(Prefix { len, tables: tables.collect::<Option<_>>()? })
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.tables.iter().flat_map(Table::held).copied()
    }
}

#[derive(Clone)]
pub(crate) struct Sequence {
    /// The shard's name for it, while it runs.
    pub(crate) id: Option<SequenceId>,
    /// The last is [`LAST_SAMPLED`] while a step is planned ahead of the one that samples it.
    pub(crate) tokens: Vec<Token>,
    /// The tokens before this one are in the cache, or will be when the planned steps have run.
    pub(crate) computed: usize,
    pub(crate) guide: Option<Box<dyn GrammarMatcher>>,
    /// The last step that it has an entry in.
    last_step: u64,
    /// The chain before each block, and after the last whole one.
    chains: Vec<Chain>,
    tables: Vec<Table>,
}

impl Sequence {
    pub(crate) fn new(tokens: Vec<Token>, guide: Option<Box<dyn GrammarMatcher>>) -> Self {
        Self { id: None, tokens, computed: 0, guide, last_step: 0, chains: Vec::new(), tables: Vec::new() }
    }

    /// Sets what its blocks depend on besides its tokens. It comes before the sequence starts.
    pub(crate) fn chain_from(&mut self, seed: Chain) {
        if self.chains.first() != Some(&seed) {
            self.chains = vec![seed];
        }
    }

    pub(crate) fn gap(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub(crate) fn known(&self) -> &[Token] {
        self.tokens.strip_suffix(&[LAST_SAMPLED]).unwrap_or(&self.tokens)
    }

    pub(crate) fn presume_token(&mut self) {
        self.tokens.push(LAST_SAMPLED);
    }

    pub(crate) fn retract_token(&mut self) {
        self.tokens.truncate(self.known().len());
    }

    /// Whether the oldest step in flight, `step`, brings what follows its known tokens.
    pub(crate) fn is_answered_by(&self, step: u64) -> bool {
        self.known().len() < self.tokens.len() || self.gap() == 0 && self.last_step == step
    }

    /// Adds the token that follows the known ones. A step in flight may be computing it already.
    pub(crate) fn learn(&mut self, books: &mut Books, token: Token) {
        self.retract_token();
        self.tokens.push(token);
        self.publish(books, self.tokens.len() - 1);
    }

    /// Makes the blocks findable that were filled from position `from` on, as far as their tokens are known.
    fn publish(&mut self, books: &mut Books, from: usize) {
        let size = books.layout.block_tokens;
        let filled = from / size..self.computed.min(self.known().len()) / size;
        if filled.is_empty() {
            return;
        }
        self.extend_chains(size);
        for (group, table) in self.tables.iter().enumerate() {
            for index in filled.start.max(table.first)..filled.end {
                books.pool.publish(table.blocks[index], self.key(group, index));
            }
        }
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.tables.iter().flat_map(Table::held).copied()
    }

    fn extend_chains(&mut self, size: usize) {
        for tokens in self.tokens[..self.known().len()].chunks_exact(size).skip(self.chains.len() - 1) {
            self.chains.push(self.chains[self.chains.len() - 1].then(tokens));
        }
    }

    fn key(&self, group: usize, index: usize) -> Key {
        Key::Decoder { group, chain: self.chains[index + 1] }
    }

    /// The longest prefix in the cache, of at most `limit` tokens.
    pub(crate) fn find_prefix(&mut self, books: &Books, limit: usize) -> Prefix {
        let size = books.layout.block_tokens;
        self.extend_chains(size);
        let find = |group: usize, index: usize| books.pool.find(self.key(group, index));
        let mut len = limit / size;
        // A hole rules out every length that would read it, so the search goes on from there.
        while let Some(hole) = (0..books.layout.groups.len())
            .find_map(|group| (books.first_read(group, len * size)..len).find(|&index| find(group, index).is_none()))
        {
            len = hole;
        }
        Prefix::gather(books, len, find).expect("the search ends at a length without holes")
    }

    /// How many whole blocks `self` can share with `other`. Its last token is left out, since it must be computed.
    pub(crate) fn common_blocks(&self, other: &Sequence, size: usize) -> usize {
        self.tokens[..self.tokens.len() - 1].iter().zip(&other.tokens).take_while(|(a, b)| a == b).count() / size
    }

    /// The first `len` blocks of a sequence that has just started from a prefix no longer than that.
    pub(crate) fn lend_prefix(&self, books: &Books, len: usize) -> Prefix {
        let block_at = |group: usize, index: usize| {
            let table = &self.tables[group];
            (index >= table.first).then(|| table.blocks[index])
        };
        Prefix::gather(books, len, block_at).expect("a longer prefix reads no earlier block")
    }

    /// Starts running from `prefix`. [`Sequence::grow`] takes the blocks for the rest.
    pub(crate) fn start(&mut self, books: &mut Books, prefix: Prefix) -> SequenceId {
        prefix.blocks().for_each(|block| books.pool.hold(block));
        (self.computed, self.tables) = (prefix.len * books.layout.block_tokens, prefix.tables);
        *self.id.insert(books.new_id())
    }

    /// How many blocks it lacks for all its tokens.
    pub(crate) fn blocks_lacking(&self, books: &Books) -> usize {
        self.tables.iter().map(|table| books.blocks_for(self.tokens.len()) - table.blocks.len()).sum()
    }

    /// The half-filled blocks that its newest token goes into. An earlier one that it shares is one that it fills for
    /// the other beams too, and must not copy.
    pub(crate) fn open_blocks(&self, size: usize) -> impl Iterator<Item = Block> {
        let open = self.open_index(size);
        self.tables.iter().filter_map(move |table| Some(table.blocks[open?]))
    }

    fn open_index(&self, size: usize) -> Option<usize> {
        (self.gap() == 1 && !self.computed.is_multiple_of(size)).then(|| self.computed / size)
    }

    /// Takes the blocks that it lacks, and a copy of each open block that it shares.
    pub(crate) fn grow(&mut self, books: &mut Books, step: &mut Step) {
        let (open, len) = (self.open_index(books.layout.block_tokens), books.blocks_for(self.tokens.len()));
        for table in &mut self.tables {
            if let Some(index) = open.filter(|&index| books.pool.holders(table.blocks[index]) > 1) {
                let (shared, own) = (table.blocks[index], books.pool.take());
                step.copies.push((shared, own));
                books.pool.release(shared);
                (table.blocks[index], table.sent) = (own, table.sent.min(index));
            }
        }
        for table in &mut self.tables {
            table.blocks.resize_with(len, || books.pool.take());
        }
    }

    /// Counts the next `count` tokens as computed by `step`, and returns an entry for them that wants nothing.
    pub(crate) fn advance(&mut self, books: &mut Books, count: usize, step: u64) -> Entry {
        let position = self.computed;
        (self.computed, self.last_step) = (position + count, step);
        self.publish(books, position);
        let (mut tokens, mut tables) = books.spare_entries.pop().map(|it| (it.tokens, it.tables)).unwrap_or_default();
        self.tokens[position..self.computed].clone_into(&mut tokens);
        tables.resize_with(self.tables.len(), || TableEdit { keep: 0, append: Vec::new() });
        for (table, edit) in self.tables.iter_mut().zip(&mut tables) {
            edit.keep = std::mem::replace(&mut table.sent, table.blocks.len());
            table.blocks[edit.keep..].clone_into(&mut edit.append);
        }
        let sequence = self.id.expect("a scheduled sequence is running");
        Entry { sequence, position, tokens, tables, score: Vec::new(), want: Want::Nothing }
    }

    /// Lets go of the blocks behind each window. The step that is being planned must not read them.
    pub(crate) fn slide(&mut self, books: &mut Books) {
        for (group, table) in self.tables.iter_mut().enumerate() {
            let first = books.first_read(group, self.computed);
            table.blocks[table.first..first].iter().for_each(|&block| books.pool.release(block));
            table.first = first;
        }
    }

    /// A running copy that shares every block.
    pub(crate) fn fork(&self, books: &mut Books) -> Sequence {
        let (from, to) = (self.id.expect("only a running sequence is forked"), books.new_id());
        books.changes.push(Change::Fork { from, to });
        self.blocks().for_each(|block| books.pool.hold(block));
        Sequence { id: Some(to), ..self.clone() }
    }

    /// Stops running. The tail is freed first, so that the prefix lasts longest in the cache.
    pub(crate) fn stop(&mut self, books: &mut Books) {
        books.changes.extend(self.id.take().map(Change::Close));
        for index in (0..self.tables.first().map_or(0, |table| table.blocks.len())).rev() {
            let held = self.tables.iter().filter(|table| index >= table.first);
            held.for_each(|table| books.pool.release(table.blocks[index]));
        }
        self.tables.clear();
        self.computed = 0;
    }
}
