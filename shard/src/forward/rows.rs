//! The input of a forward pass: one row for each token, with all sequences packed together and no padding.

use std::ops::Range;

use penstock_kernels::{BLOCK_TOKENS, Batch, Input, StateBatch};
use penstock_model::spec::{MAX_NGRAM, Stack};
use penstock_protocol::{AdapterId, Block, SourceView, StateSpan, Token};

/// The rows of one pass through a stack.
#[derive(Default)]
pub(crate) struct Rows {
    pub(crate) tokens: Vec<Input>,
    pub(crate) positions: Vec<u32>,
    /// Each row's token type id, for a stack that has token type embeddings.
    pub(crate) segments: Vec<u32>,
    /// The sequence length that each row's RoPE angles assume.
    pub(crate) lengths: Vec<usize>,
    /// Each row's adapter.
    pub(super) adapters: Vec<Option<AdapterId>>,
    /// The rows' self-attention batch in each cache group.
    pub(crate) own: Vec<Batch>,
    /// Which of a sequence's block tables serves the first of those. Only a draft head skips any.
    pub(crate) first_table: usize,
    /// Their cross-attention batch in each of its cache groups, which says where each row's source is.
    pub(crate) cross: Vec<Batch>,
    /// Where their recurrent states are, for a stack that has any.
    pub(crate) states: StateBatch,
    pub(super) globals: Globals,
    /// One for each span of the `states`.
    pasts: Vec<Past>,
}

/// What a pass may need of a sequence besides its rows.
struct Past {
    /// The tokens before its first row, newest first, as far as there are any.
    tokens: [Token; MAX_NGRAM - 1],
    rope_length: usize,
}

/// The transient global tokens of some texts, for a stack that has those.
#[derive(Default)]
pub(super) struct Globals {
    /// The rows that each is the sum of.
    pub(super) runs: Vec<Range<usize>>,
    /// It has a row for each global token.
    pub(super) stored: Batch,
    /// It has the texts' own rows.
    pub(super) read: Batch,
}

impl Globals {
    /// Adds a text of `len` tokens. A shorter one than a `block` has no global token.
    fn push(&mut self, len: usize, block: usize, table: &[Block]) {
        let (first, count) = (self.read.rows(), len / block);
        let end = |index: usize| if index + 1 == count { len } else { (index + 1) * block };
        self.runs.extend((0..count).map(|index| first + index * block..first + end(index)));
        self.read.push(len, 0, count, table);
        if count > 0 {
            self.stored.push(count, 0, count, table);
        }
    }
}

/// Where a sequence's keys and values are in the KV cache, and what they depend on besides its tokens.
#[derive(Clone)]
pub(crate) struct BlockTables {
    pub(crate) rope_length: usize,
    pub(crate) adapter: Option<AdapterId>,
    /// Its block table in each cache group.
    pub(crate) tables: Vec<Vec<Block>>,
    pub(crate) source: Option<SourceView>,
}

impl Rows {
    /// Empties it for a decoder with this many cache groups, and keeps its memory.
    pub(crate) fn reset(&mut self, groups: usize) {
        self.tokens.clear();
        self.positions.clear();
        self.lengths.clear();
        self.adapters.clear();
        self.states.clear();
        self.pasts.clear();
        self.own.resize_with(groups, Batch::default);
        self.own.iter_mut().chain(&mut self.cross).for_each(Batch::clear);
    }

    /// Adds one sequence's `tokens`, which follow its `earlier` ones, and returns their rows.
    pub(crate) fn push(
        &mut self,
        tokens: impl Iterator<Item = Input>,
        earlier: &[Token],
        at: &BlockTables,
        state: &StateSpan,
    ) -> Range<u32> {
        let (first, position, mut newest) = (self.tokens.len(), earlier.len(), earlier.iter().rev());
        let past = std::array::from_fn(|_| newest.next().copied().unwrap_or_default());
        self.pasts.push(Past { tokens: past, rope_length: at.rope_length });
        self.tokens.extend(tokens);
        let count = self.tokens.len() - first;
        let end = position + count;
        self.adapters.resize(first + count, at.adapter);
        self.positions.extend(position as u32..end as u32);
        self.lengths.extend((position + 1..=end).map(|length| length.max(at.rope_length)));
        self.own
            .iter_mut()
            .zip(&at.tables[self.first_table..])
            .for_each(|(batch, table)| batch.push(count, position, end, table));
        self.states.push(count, state.from, state.stores.iter().copied().take_while(|&(row, _)| row < count));
        if let Some(source) = &at.source {
            let batches = self.cross_batches(source.len, &source.table);
            batches.for_each(|(batch, table)| batch.push_unordered(count, source.len, table));
        }
        first as u32..self.tokens.len() as u32
    }

    /// Whether each sequence has one row, and all are `wanted`.
    pub(super) fn is_pure_decode(&self, wanted: &[u32]) -> bool {
        wanted.len() == self.tokens.len() && self.own[0].spans().len() == wanted.len()
    }

    /// Makes it the rows `wanted` of `all`, for layers that only read the KV cache.
    pub(super) fn select(&mut self, all: &Rows, wanted: &[u32]) {
        self.reset(all.own.len());
        let rows = || wanted.iter().map(|&row| row as usize);
        self.tokens.extend(rows().map(|row| all.tokens[row]));
        self.positions.extend(rows().map(|row| all.positions[row]));
        self.lengths.extend(rows().map(|row| all.lengths[row]));
        for (own, all) in self.own.iter_mut().zip(&all.own) {
            let span_of = |row: u32| &all.spans()[all.spans().partition_point(|span| span.rows.end <= row as usize)];
            for run in wanted.chunk_by(|&row, &next| next == row + 1 && span_of(row).rows.end > next as usize) {
                let span = span_of(run[0]);
                let position = span.position + run[0] as usize - span.rows.start;
                own.push(run.len(), position, position + run.len(), all.table(span));
            }
        }
    }

    /// Pairs each batch of cross-attention with its part of the `table` of a source of `len` tokens.
    pub(super) fn cross_batches<'a>(
        &mut self,
        len: usize,
        table: &'a [Block],
    ) -> impl Iterator<Item = (&mut Batch, &'a [Block])> {
        let tables = table.chunks(len.div_ceil(BLOCK_TOKENS));
        self.cross.resize_with(tables.len(), Batch::default);
        self.cross.iter_mut().zip(tables)
    }

    /// Each row's token, and enough of those before it for any n-gram, newest first. The host must know them all.
    pub(super) fn with_earlier_tokens(&self) -> impl Iterator<Item = (Token, impl Iterator<Item = Token>)> {
        let known = |input: &Input| match *input {
            Input::Token(token) => token,
            Input::Sampled(_) => panic!("a model with n-gram embeddings takes no token from the device"),
        };
        self.states.spans().iter().zip(&self.pasts).flat_map(move |(span, past)| {
            let (own, position) = (&self.tokens[span.rows.clone()], self.positions[span.rows.start] as usize);
            (0..own.len()).map(move |row| {
                (known(&own[row]), own[..row].iter().rev().map(known).chain(past.tokens.into_iter().take(position)))
            })
        })
    }

    /// For each row, the least sequence length that the RoPE angles of any position of its sequence assume.
    pub(super) fn rope_lengths(&self) -> impl Iterator<Item = usize> {
        let spans = self.states.spans().iter().zip(&self.pasts);
        spans.flat_map(|(span, past)| std::iter::repeat_n(past.rope_length, span.rows.len()))
    }

    /// Gives each of its whole texts one of the `adapters`.
    pub(super) fn with_adapters(mut self, adapters: impl Iterator<Item = Option<AdapterId>>) -> Self {
        self.own[0]
            .spans()
            .iter()
            .zip(adapters)
            .for_each(|(text, adapter)| self.adapters.resize(text.rows.end, adapter));
        self
    }

    /// The rows of `texts` that are computed whole and attend only to themselves, in a scratch KV cache.
    pub(super) fn of_whole_texts<'a, M, V>(stack: &Stack<M, V>, texts: impl Iterator<Item = &'a [Token]>) -> Self {
        let (mut rows, mut own, mut blocks) = (Rows::default(), Batch::default(), 0..);
        let pad = stack.embedding.positions.as_ref().and_then(|positions| positions.pad);
        for tokens in texts {
            let table: Vec<Block> = blocks.by_ref().take(tokens.len().div_ceil(BLOCK_TOKENS)).collect();
            rows.tokens.extend(tokens.iter().copied().map(Input::Token));
            let counted = tokens.iter().map(|&token| u32::from(Some(token) != pad));
            rows.positions.extend(counted.scan(0, |next, step| Some(std::mem::replace(next, *next + step))));
            rows.lengths.resize(rows.tokens.len(), tokens.len());
            own.push(tokens.len(), 0, tokens.len(), &table);
            rows.states.push(tokens.len(), None, []);
            if let Some(block) = stack.layers[0].global_block() {
                rows.globals.push(tokens.len(), block, &table);
            }
            rows.pasts.push(Past { tokens: Default::default(), rope_length: tokens.len() });
        }
        rows.own = vec![own];
        rows
    }
}
