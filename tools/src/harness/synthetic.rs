//! The steps that take a batch of equally long prompts through a worker, as the scheduler would plan them.

use std::ops::Range;
use std::sync::Arc;

use penstock_kernels::{BLOCK_TOKENS, Backend, Result};
use penstock_model::{Model, ModelKind};
use penstock_protocol::{
    Block, CacheSize, Change, Entry, SamplingMetadata, SequenceId, Source, SourceView, StateSlot, StateSpan, Step,
    TableEdit, Token, Want, WorkerSize,
};
use penstock_shard::Worker;

#[derive(Clone, Copy)]
pub struct SyntheticBatch<'a> {
    pub model: &'a Model,
    pub batch: usize,
    /// The tokens in each prompt, or in each source of an encoder-decoder.
    pub length: usize,
    pub decode_steps: usize,
}

impl SyntheticBatch<'_> {
    /// A worker with a cache of this `size`, for steps of up to `tokens`.
    pub fn worker<B: Backend>(backend: B, model: &Model, tokens: usize, size: CacheSize) -> Result<Worker<B>> {
        let CacheSize { blocks, slots } = size;
        let source_tokens = if model.kind() == ModelKind::EncoderDecoder { tokens } else { 0 };
        Worker::new(backend, model, None, WorkerSize { blocks, slots, step_tokens: tokens, source_tokens }, None)
    }

    /// The decoder's tokens before it decodes. An encoder-decoder has only its start token.
    pub fn prompt_len(&self) -> usize {
        if self.model.kind() == ModelKind::EncoderDecoder { 1 } else { self.length }
    }

    pub fn source_len(&self) -> usize {
        if self.model.kind() == ModelKind::EncoderDecoder { self.length } else { 0 }
    }

    pub fn decoder_positions(&self) -> usize {
        self.prompt_len() + self.decode_steps
    }

    /// Each sequence has the state slot of its own number. A model without recurrent layers ignores those.
    pub fn cache_size(&self) -> CacheSize {
        CacheSize { blocks: self.batch * self.sequence_blocks(), slots: self.batch }
    }

    fn table_len(&self) -> usize {
        (self.prompt_len() + self.decode_steps).div_ceil(BLOCK_TOKENS)
    }

    fn source_blocks(&self) -> usize {
        self.model.cache_layout().source_blocks(self.source_len())
    }

    fn groups(&self) -> usize {
        self.model.cache_layout().groups.len()
    }

    fn sequence_blocks(&self) -> usize {
        self.groups() * self.table_len() + self.source_blocks()
    }

    /// A token that looks random.
    pub fn token(&self, sequence: usize, position: usize) -> Token {
        let vocabulary = self.model.input_vocabulary().min(self.model.output_vocabulary());
        ((sequence * 104_729 + position * 7919 + position * position) % vocabulary) as Token
    }

    /// Steps of as many whole prompts as fit in `tokens`, and at least one. Each gets all its blocks at once.
    pub fn prefill(&self, tokens: usize, sampling: SamplingMetadata) -> Vec<Step> {
        let (sampling, at_once) = (Arc::new(sampling), (tokens / self.length).max(1));
        let step = |first: usize| self.open(first..self.batch.min(first + at_once), &sampling);
        (0..self.batch).step_by(at_once).map(step).collect()
    }

    fn open(&self, sequences: Range<usize>, sampling: &Arc<SamplingMetadata>) -> Step {
        let (mut step, groups, prompt_len) = (Step::default(), self.groups(), self.prompt_len());
        let mut free = (sequences.start * self.sequence_blocks()) as Block..;
        for index in sequences {
            let mut table = |len: usize| free.by_ref().take(len).collect::<Vec<_>>();
            let tokens = |len: usize| (0..len).map(|position| self.token(index, position)).collect();
            let tables = (0..groups).map(|_| TableEdit { keep: 0, append: table(self.table_len()) }).collect();
            let (sequence, len) = (index as SequenceId, self.source_len());
            let source = (len > 0).then(|| SourceView { len, table: table(self.source_blocks()) });
            step.sources.extend(source.iter().map(|view| Source::of_tokens(tokens(len), view.table.clone())));
            let sampling = sampling.clone();
            step.changes.push(Change::Open {
                adapter: None,
                sequence,
                sampling,
                prompt_len,
                rope_length: 0,
                tokens: Vec::new(),
                source,
            });
            step.entries.push(entry_to_sample(sequence, 0, tokens(prompt_len), tables));
        }
        step
    }

    /// `token` is given a sequence and a position.
    pub fn decode(&self, token: impl Fn(usize, usize) -> Token) -> Vec<Step> {
        let tables = vec![TableEdit { keep: self.table_len(), append: Vec::new() }; self.groups()];
        let step = |position: usize| {
            let entry =
                |index| entry_to_sample(index as SequenceId, position, vec![token(index, position)], tables.clone());
            Step { entries: (0..self.batch).map(entry).collect(), ..Step::default() }
        };
        (self.prompt_len()..).take(self.decode_steps).map(step).collect()
    }

    pub fn close(&self) -> Step {
        Step { changes: (0..self.batch as SequenceId).map(Change::Close).collect(), ..Step::default() }
    }
}

fn entry_to_sample(sequence: SequenceId, position: usize, tokens: Vec<Token>, tables: Vec<TableEdit>) -> Entry {
    let slot = sequence as StateSlot;
    let state = StateSpan { from: (position > 0).then_some(slot), stores: vec![(tokens.len() - 1, slot)] };
    Entry { sequence, position, tokens, tables, state, score: Vec::new(), want: Want::Sample(0..1) }
}
