//! How a waiting job gets its KV cache blocks. Prefix caching spares it those that are already computed.

use penstock_protocol::{Block, Change, SequenceId, Source, SourceView, Step, Token};

use super::{Job, Start};
use crate::block_pool::BlockKey;
use crate::kv_cache::KvCacheManager;
use crate::needs::Needs;
use crate::sequence::Prefix;

impl Job {
    pub(crate) fn needs(&mut self, kv: &KvCacheManager) -> Needs {
        let (size, source_len) = (kv.layout.block_tokens, self.request.source_len());
        let source_keys =
            (0..kv.layout.source_blocks(source_len)).map(|index| BlockKey::Source { index, hash: self.hash });
        let source_keys: Vec<BlockKey> = source_keys.collect();
        let encoded: Option<Vec<Block>> = source_keys.iter().map(|&key| kv.pool.find(key)).collect();

        self.seed_hashes(kv);
        // The other beams start from the first one's blocks, which it fills ahead of them.
        let common = self.sequences.iter().map(|beam| beam.common_blocks(&self.sequences[0], size));
        let mut starts: Vec<usize> = common.collect();
        let reusable = if self.prompt_logprobs.is_some() { 0 } else { starts.iter().min().map_or(0, |len| len * size) };
        let prefix = self.sequences[0].find_prefix(kv, reusable);
        // Recurrent state is forked at one place, and only once the first beam has come that far.
        self.fork_at = (kv.states.is_used() && starts.len() > 1).then_some(reusable);
        if self.fork_at.is_some() {
            starts.fill(reusable / size);
        }
        starts[0] = prefix.len;
        let found = prefix.blocks().chain(encoded.iter().flatten().copied());
        let revived = found.filter(|&block| kv.pool.ref_count(block) == 0).count();
        let own = self.sequences.iter().zip(&starts).map(|(beam, start)| {
            let window_end = (start * size).saturating_add(self.tokens_ahead(kv));
            (0..kv.layout.groups.len())
                .map(|group| kv.table_len(group, beam.tokens.len(), window_end) - start)
                .sum::<usize>()
        });
        // A prompt that is being scored starts over after a preemption, so it waits until it can run to its end.
        let peak =
            self.prompt_logprobs.as_ref().map(|_| kv.layout.peak_blocks(self.sequences[0].tokens.len(), kv.chunk));
        let fresh = own.sum::<usize>().max(peak.unwrap_or(0)) + encoded.as_ref().map_or(source_keys.len(), |_| 0);
        let shares_state = self.fork_at.is_some() || prefix.state.is_some_and(|slot| kv.states.ref_count(slot) == 1);
        Needs {
            blocks: revived + fresh,
            slots: starts.len() + usize::from(shares_state),
            source_tokens: encoded.as_ref().map_or(source_len, |_| 0),
            first_missing: self.sequences[0].block_hash(prefix.junction).filter(|_| prefix.junction < reusable / size),
            source_keys,
            encoded,
            prefix,
            starts,
        }
    }

    /// Takes what it `needs`, which must be free.
    pub(crate) fn admit(&mut self, needs: Needs, kv: &mut KvCacheManager, budget: &mut usize, step: &mut Step) {
        let Needs { source_tokens, source_keys, encoded, prefix, starts, .. } = needs;
        let cached_tokens = self.request.source_len() - source_tokens + prefix.len * kv.layout.block_tokens;
        kv.states.note_admission();
        // Every cache hit is retained before any block is allocated, since allocating may evict.
        encoded.iter().flatten().for_each(|&block| kv.pool.retain(block));
        let first = self.sequences[0].start(kv, prefix);
        self.source_table = encoded.unwrap_or_else(|| {
            *budget = budget.saturating_sub(source_tokens);
            self.encode(kv, &source_keys, step)
        });
        self.open(kv, 0, first, step);
        for (index, &start) in starts.iter().enumerate().skip(1) {
            let prefix: Prefix = self.sequences[0].lend_prefix(kv, start);
            let id = self.sequences[index].start(kv, prefix);
            self.open(kv, index, id, step);
        }
        self.fork_state_if_due(kv);
        self.grow(kv, step);
        self.begin_time_slice(source_tokens + self.prefill_left());
        if let Start::Queued { .. } = self.start {
            self.start = Start::Admitted { cached_tokens };
        }
    }

    fn seed_hashes(&mut self, kv: &KvCacheManager) {
        self.rope_length = self.rope_length(kv);
        let seed = self.hash.then(&[self.rope_length as Token]);
        self.sequences.iter_mut().for_each(|sequence| sequence.seed_hashes(seed));
    }

    /// Notes that it has joined the queue behind so many jobs, which would otherwise evict its recurrent state.
    pub(crate) fn queue_behind(&mut self, kv: &mut KvCacheManager, jobs: usize) {
        let Needs { source_tokens, prefix, .. } = self.needs(kv);
        let tokens = source_tokens + self.request.prompt.len() - prefix.len * kv.layout.block_tokens;
        self.start = Start::Queued { tokens };
        if kv.states.snapshots() > 0 && self.prompt_logprobs.is_none() {
            self.sequences[0].hold_snapshot(kv, jobs);
        }
    }

    fn encode(&self, kv: &mut KvCacheManager, keys: &[BlockKey], step: &mut Step) -> Vec<Block> {
        let table: Vec<Block> = keys.iter().map(|_| kv.pool.allocate()).collect();
        table.iter().zip(keys).for_each(|(&block, &key)| kv.pool.cache(block, key));
        step.sources.push(Source {
            tokens: self.request.source.clone(),
            audio: self.request.audio.clone(),
            table: table.clone(),
            adapter: self.request.adapter,
        });
        table
    }

    fn open(&mut self, kv: &mut KvCacheManager, index: usize, id: SequenceId, step: &mut Step) {
        let (ahead, request, sequence) = (self.tokens_ahead(kv), &self.request, &mut self.sequences[index]);
        sequence.grow(kv, ahead, step);
        let view = || SourceView { len: request.source_len(), table: self.source_table.clone() };
        kv.changes.push(Change::Open {
            sequence: id,
            sampling: request.sampling.clone(),
            prompt_len: request.prompt.len(),
            rope_length: self.rope_length,
            tokens: sequence.tokens[..sequence.computed].to_vec(),
            source: (request.source_len() > 0).then(view),
            adapter: request.adapter,
        });
        if !self.images.placed.is_empty() {
            kv.changes.push(Change::Images { sequence: id, images: self.images.placed.clone() });
        }
    }
}
