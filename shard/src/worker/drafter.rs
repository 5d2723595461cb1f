//! The draft model for speculative decoding: a small model that proposes tokens for the served one to verify.
//!
//! It reads a sequence only when it is asked for a draft, so it costs nothing while the router asks for none. For that
//! it has a KV cache of its own, which the router never sees. A wrong draft cannot change a reply, so when it runs out
//! of positions, blocks or slots it just gives a shorter draft. Every shard makes the same drafts.

use std::collections::HashMap;
use std::ops::Range;

use penstock_kernels::{BLOCK_TOKENS, Backend, Input, Result};
use penstock_model::{Model, ModelKind};
use penstock_protocol::{
    Block, Draft, Entry, LargestStep, RopeLength, SequenceId, Source, SourceView, StateSlot, StateSpan, Token, Want,
    WorkerSize,
};

use super::draft_states::DraftStates;
use super::drafts::{Drafts, Unfinished};
use super::inputs::PassInputs;
use super::sequences::Sequences;
use super::warm_up::dummy_step;
use crate::forward::{BlockTables, Forward};

/// The rows that a sequence may bring to a round: its newest token, and the last token of a fully accepted draft.
const ROUND_ROWS: usize = 2;

pub(super) struct Drafter<B: Backend> {
    pub(super) forward: Forward<B>,
    kind: ModelKind,
    rope_length: Option<RopeLength>,
    positions: usize,
    source_positions: usize,
    step_tokens: usize,
    source_vocabulary: usize,
    sequences: HashMap<SequenceId, DraftSequence>,
    /// Freed blocks are reused first, since untouched ones cost no memory.
    freed: Vec<Block>,
    untouched: Range<Block>,
    /// It is `None` for a model without recurrent layers.
    free_slots: Option<Vec<StateSlot>>,
    /// It is kept for its memory.
    span: StateSpan,
    drafts: Drafts,
}

/// The draft model's state for one sequence.
struct DraftSequence {
    /// How many of the tokens are in its KV cache.
    read: usize,
    blocks: BlockTables,
    states: DraftStates,
}

impl<B: Backend> Drafter<B> {
    /// `served` is the model that it drafts for.
    pub(super) fn new(
        backend: &B,
        model: &Model,
        served: &Model,
        size: WorkerSize,
        rank: Option<usize>,
    ) -> Result<Self> {
        let mut forward = Forward::new(backend, model, size, rank)?.for_drafts();
        forward.replace_states(backend, WorkerSize::DRAFT_SLOTS)?;
        Ok(Self {
            free_slots: (forward.state_bytes() > 0).then(|| (0..WorkerSize::DRAFT_SLOTS as StateSlot).rev().collect()),
            span: StateSpan::default(),
            forward,
            kind: model.kind(),
            rope_length: model.cache_layout().rope_length,
            positions: model.positions().unwrap_or(usize::MAX),
            source_positions: model.input_positions().unwrap_or(usize::MAX),
            step_tokens: size.step_tokens,
            source_vocabulary: model.input_vocabulary(),
            sequences: HashMap::new(),
            freed: Vec::new(),
            untouched: 0..size.blocks as Block,
            drafts: Drafts::new(model, served),
        })
    }

    /// As [`Worker::warm_up`](super::Worker::warm_up).
    pub(super) fn warm_up(&mut self, backend: &B, size: LargestStep, inputs: &mut PassInputs) -> Result<()> {
        let (length, source_length) = (size.length.min(self.positions), size.source_length.min(self.source_positions));
        let step = dummy_step(
            LargestStep { length, source_length, ..size },
            [self.forward.groups(), self.forward.source_groups()],
            self.kind,
        );
        let mut sequences = Sequences::new(self.forward.groups());
        step.changes.into_iter().for_each(|change| sequences.apply(change));
        sequences.extend(&step.entries);
        sequences.lay_out(&step.entries, &mut inputs.rows, &mut inputs.wanted);
        inputs.batch.clear();
        inputs.wanted.iter().for_each(|_| inputs.batch.score(0, 0));
        self.forward.encode(backend, &step.sources)?;
        self.forward.run_decoder(backend, &inputs.rows, &inputs.wanted)?;
        let mut samples = Vec::new();
        self.forward.sample(backend, &mut inputs.batch, &mut samples)?;
        backend.submit()?;
        samples.into_iter().try_for_each(|later| later().map(drop))
    }

    pub(super) fn replace_cache(&mut self, backend: &B, blocks: usize) -> Result<()> {
        Vec::from_iter(self.sequences.keys().copied()).into_iter().for_each(|sequence| self.forget(sequence));
        (self.freed, self.untouched) = (Vec::new(), 0..blocks as Block);
        self.forward.replace_cache(backend, blocks)
    }

    pub(super) fn forget(&mut self, sequence: SequenceId) {
        let Some(DraftSequence { blocks, states, .. }) = self.sequences.remove(&sequence) else { return };
        self.freed.extend(blocks.tables.into_iter().chain(blocks.source.map(|it| it.table)).flatten());
        if let Some(free) = &mut self.free_slots {
            states.release(free);
        }
    }

    /// Adds a draft to the history of each entry that asks for one. `inputs` is only scratch space.
    pub(super) fn draft(
        &mut self,
        backend: &B,
        entries: &[Entry],
        all: &mut Sequences,
        inputs: &mut PassInputs,
    ) -> Result<()> {
        for entry in entries {
            if let Some(own) = self.sequences.get_mut(&entry.sequence) {
                own.read = own.read.min(entry.position);
                if let Some(free) = &mut self.free_slots {
                    own.read = own.states.rewind(free, own.read);
                }
            }
        }
        let asks = |entry: &&Entry| matches!(entry.want, Want::Verify { draft: Draft::Model { .. }, .. });
        let mut askers = entries.iter().filter(asks).count();
        for entry in entries {
            let Want::Verify { choice, draft: Draft::Model { most, source } } = &entry.want else { continue };
            let (sequence, history) = (entry.sequence, all.history(entry.sequence));
            // The last token of a draft is not read, so it needs no position.
            let (len, end) = (entry.position + 1, (entry.position + most).min(self.positions) + 1);
            let rope_length = self.rope_length.map_or(0, |rope_length| rope_length.of(history.prompt_len(), len));
            let has_blocks = end > len && self.make_room(backend, sequence, end - 1, source, rope_length)?;
            let end = match (self.sequences.get_mut(&sequence), &mut self.free_slots) {
                (Some(own), Some(free)) if has_blocks => len + own.states.reserve(free, askers, len, end - len),
                _ => end,
            };
            askers -= 1;
            if has_blocks && end > len {
                self.catch_up(backend, sequence, history.tokens(), inputs)?;
                self.drafts.unfinished.push(Unfinished { sequence, choice: *choice, end, row: 0 });
            } else {
                self.forget(sequence);
            }
        }
        while !self.drafts.unfinished.is_empty() {
            self.round(backend, all, inputs)?;
        }
        Ok(())
    }

    /// Gives a sequence the blocks for `len` tokens, and a new one its encoded source, if there is room for them.
    fn make_room(
        &mut self,
        backend: &B,
        id: SequenceId,
        len: usize,
        source: &[Token],
        rope_length: usize,
    ) -> Result<bool> {
        let (groups, needed) = (self.forward.groups(), len.div_ceil(BLOCK_TOKENS));
        let no_blocks = || BlockTables { rope_length, adapter: None, tables: vec![Vec::new(); groups], source: None };
        let unread = || DraftSequence { read: 0, blocks: no_blocks(), states: DraftStates::default() };
        let own = self.sequences.entry(id).or_insert_with(unread);
        let BlockTables { tables, source: view, .. } = &mut own.blocks;
        let lacking = needed.saturating_sub(tables[0].len());
        let source_blocks = source.len().div_ceil(BLOCK_TOKENS) * self.forward.source_groups();
        if source.len() > self.source_positions
            || lacking * groups + source_blocks > self.freed.len() + self.untouched.len()
        {
            return Ok(false);
        }
        let mut free = std::iter::from_fn(|| self.freed.pop().or_else(|| self.untouched.next()));
        tables.iter_mut().for_each(|table| table.extend(free.by_ref().take(lacking)));
        if !source.is_empty() {
            let table: Vec<Block> = free.take(source_blocks).collect();
            *view = Some(SourceView { len: source.len(), table: table.clone() });
            let tokens = source.iter().map(|&token| within(token, self.source_vocabulary)).collect();
            self.forward.encode(backend, &[Source::of_tokens(tokens, table)])?;
        }
        Ok(true)
    }

    /// Reads all of `tokens` but those that a round has rows for.
    fn catch_up(&mut self, backend: &B, sequence: SequenceId, tokens: &[Token], inputs: &mut PassInputs) -> Result<()> {
        while tokens.len() - self.sequences[&sequence].read > ROUND_ROWS {
            let end = (self.sequences[&sequence].read + self.step_tokens).min(tokens.len() - 1);
            inputs.rows.reset(self.forward.groups());
            self.read(sequence, &tokens[..end], inputs);
            self.forward.run_decoder(backend, &inputs.rows, &[])?;
        }
        Ok(())
    }

    /// Adds rows for the tokens that it has yet to read, and returns the last.
    fn read(&mut self, sequence: SequenceId, tokens: &[Token], inputs: &mut PassInputs) -> u32 {
        let DraftSequence { read, blocks, states } = self.sequences.get_mut(&sequence).expect("it was given room");
        let position = std::mem::replace(read, tokens.len());
        let unread = tokens[position..].iter().map(|&token| Input::Token(within(token, self.drafts.vocabulary)));
        states.place(position, tokens.len(), &mut self.span);
        inputs.rows.push(unread, &tokens[..position], blocks, &self.span).end - 1
    }

    fn round(&mut self, backend: &B, all: &mut Sequences, inputs: &mut PassInputs) -> Result<()> {
        inputs.rows.reset(self.forward.groups());
        inputs.wanted.clear();
        for index in 0..self.drafts.unfinished.len() {
            let sequence = self.drafts.unfinished[index].sequence;
            let last = self.read(sequence, all.history(sequence).tokens(), inputs);
            inputs.wanted.push(last);
        }
        self.forward.run_decoder(backend, &inputs.rows, &inputs.wanted)?;
        self.drafts.extend(backend, &mut self.forward, all, &mut inputs.batch)
    }
}

/// Replaces a token that the draft model lacks. Any other will do, since it can only make the draft worse.
fn within(token: Token, vocabulary: usize) -> Token {
    if (token as usize) < vocabulary { token } else { 0 }
}
