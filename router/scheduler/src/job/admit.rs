//! How a job gets its blocks, from the prefix cache where it can.

use penstock_protocol::{Block, Change, SequenceId, Source, SourceView, Step, Token};

use super::{Job, Start};
use crate::pool::Key;
use crate::sequence::{Books, Prefix};

impl Job {
    /// Takes the blocks for the source and for every known token, or takes nothing and returns false.
    pub(crate) fn admit(&mut self, books: &mut Books, budget: &mut usize, step: &mut Step) -> bool {
        let (size, source_len) = (books.layout.block_tokens, self.request.source.len());
        let source_keys = (0..books.blocks_for(source_len)).map(|index| Key::Source { index, chain: self.chain });
        let source_keys: Vec<Key> = source_keys.collect();
        let encoded: Option<Vec<Block>> = source_keys.iter().map(|&key| books.pool.find(key)).collect();
        // A source cannot be split, so a step's first may overrun the budget.
        if encoded.is_none() && source_len > *budget && !step.sources.is_empty() {
            return false;
        }

        self.rope_length = self.rope_length(books);
        let seed = self.chain.then(&[self.rope_length as Token]);
        self.sequences.iter_mut().for_each(|sequence| sequence.chain_from(seed));
        // The other beams start from the first one's blocks, which it fills ahead of them.
        let common = self.sequences.iter().map(|beam| beam.common_blocks(&self.sequences[0], size));
        let mut starts: Vec<usize> = common.collect();
        let reusable = if self.prompt_logprobs.is_some() { 0 } else { starts.iter().min().map_or(0, |len| len * size) };
        let prefix = self.sequences[0].find_prefix(books, reusable);
        starts[0] = prefix.len;
        let found = prefix.blocks().chain(encoded.iter().flatten().copied());
        let revived = found.filter(|&block| books.pool.holders(block) == 0).count();
        let own = self.sequences.iter().zip(&starts).map(|(beam, start)| books.blocks_for(beam.tokens.len()) - start);
        let fresh = own.sum::<usize>() * books.layout.groups.len() + encoded.as_ref().map_or(source_keys.len(), |_| 0);
        if revived + fresh > books.pool.free() {
            return false;
        }

        if let Start::Queued = self.start {
            let cached_source = encoded.as_ref().map_or(0, |_| source_len);
            self.start = Start::Admitted { cached_tokens: cached_source + prefix.len * size };
        }
        // Everything found is held before anything is taken, since taking may evict.
        encoded.iter().flatten().for_each(|&block| books.pool.hold(block));
        let first = self.sequences[0].start(books, prefix);
        self.source_table = encoded.unwrap_or_else(|| {
            *budget = budget.saturating_sub(source_len);
            self.encode(books, &source_keys, step)
        });
        self.open(books, 0, first, step);
        for (index, &start) in starts.iter().enumerate().skip(1) {
            let prefix: Prefix = self.sequences[0].lend_prefix(books, start);
            let id = self.sequences[index].start(books, prefix);
            self.open(books, index, id, step);
        }
        true
    }

    fn encode(&self, books: &mut Books, keys: &[Key], step: &mut Step) -> Vec<Block> {
        let table: Vec<Block> = keys.iter().map(|_| books.pool.take()).collect();
        table.iter().zip(keys).for_each(|(&block, &key)| books.pool.publish(block, key));
        step.sources.push(Source { tokens: self.request.source.clone(), table: table.clone() });
        table
    }

    fn open(&mut self, books: &mut Books, index: usize, id: SequenceId, step: &mut Step) {
        let (request, sequence) = (&self.request, &mut self.sequences[index]);
        sequence.grow(books, step);
        let view = || SourceView { len: request.source.len(), table: self.source_table.clone() };
        books.changes.push(Change::Open {
            sequence: id,
            sampling: request.sampling.clone(),
            prompt_len: request.prompt.len(),
            rope_length: self.rope_length,
            tokens: sequence.tokens[..sequence.computed].to_vec(),
            source: (!request.source.is_empty()).then(view),
        });
    }
}
