//! A small model that drafts tokens for the one that is served.
//!
//! It reads a sequence only when it is asked for a draft, so it costs nothing while the router asks for none. For that
//! it has a pool of its own, which the router never sees. Nothing that it gets wrong can change a reply, so what it cannot
//! do it answers with a shorter draft. Every shard makes the same drafts.

use std::collections::HashMap;
use std::ops::Range;

use penstock_kernels::{BLOCK_TOKENS, Backend, Input, PendingSamples, Result};
use penstock_model::{Model, ModelKind};
use penstock_protocol::{
    Block, Draft, Entry, LargestStep, RopeLength, SequenceId, Setup, Source, SourceView, Token, Want,
};

use super::Work;
use super::rehearsal::rehearsal;
use super::sequences::Sequences;
use crate::forward::{Forward, Placement};

/// The rows that a sequence may bring to a round: its newest token, and the last of a draft that was all right.
const ROUND_ROWS: usize = 2;

pub(super) struct Drafter<B: Backend> {
    pub(super) forward: Forward<B>,
    has_encoder: bool,
    rope_length: Option<RopeLength>,
    positions: usize,
    step_tokens: usize,
    /// The ids that both models have. Padding may give either more.
    vocabulary: usize,
    logits: usize,
    source_vocabulary: usize,
    tracks: HashMap<SequenceId, Track>,
    /// Freed blocks are reused first, since untouched ones cost no memory.
    freed: Vec<Block>,
    untouched: Range<Block>,
    unfinished: Vec<Unfinished>,
    chosen: Vec<PendingSamples>,
}

/// What it has of one sequence.
struct Track {
    /// How many of the tokens are in its cache.
    read: usize,
    placement: Placement,
}

struct Unfinished {
    sequence: SequenceId,
    choice: u32,
    /// The sequence's length with the whole draft.
    end: usize,
}

impl<B: Backend> Drafter<B> {
    /// `setup` has its own number of blocks. `served` is the model that it drafts for.
    pub(super) fn new(backend: &B, model: &Model, served: &Model, setup: &Setup) -> Result<Self> {
        Ok(Self {
            forward: Forward::new(backend, model, setup)?.for_drafts(),
            has_encoder: model.kind() == ModelKind::EncoderDecoder,
            rope_length: model.cache_layout().rope_length,
            positions: model.positions().unwrap_or(usize::MAX),
            step_tokens: setup.step_tokens,
            vocabulary: model.decoder_vocabulary().min(served.decoder_vocabulary()),
            logits: model.output_vocabulary(),
            source_vocabulary: model.input_vocabulary(),
            tracks: HashMap::new(),
            freed: Vec::new(),
            untouched: 0..setup.blocks as Block,
            unfinished: Vec::new(),
            chosen: Vec::new(),
        })
    }

    /// As [`Worker::rehearse`](super::Worker::rehearse).
    pub(super) fn rehearse(&mut self, backend: &B, size: LargestStep, work: &mut Work) -> Result<()> {
        let (length, source_length) = (size.length.min(self.positions), size.source_length.min(self.positions));
        let step = rehearsal(LargestStep { length, source_length, ..size }, self.forward.groups(), self.has_encoder);
        let mut sequences = Sequences::new(self.forward.groups());
        step.changes.into_iter().for_each(|change| sequences.apply(change));
        sequences.extend(&step.entries);
        sequences.lay_out(&step.entries, &mut work.rows, &mut work.wanted);
        work.choices.clear();
        work.wanted.iter().for_each(|_| work.choices.score(0, 0));
        self.forward.encode(backend, &step.sources)?;
        self.pass(backend, work)?;
        self.chosen.drain(..).try_for_each(|later| later().map(drop))
    }

    pub(super) fn replace_cache(&mut self, backend: &B, blocks: usize) -> Result<()> {
        (self.tracks, self.freed, self.untouched) = (HashMap::new(), Vec::new(), 0..blocks as Block);
        self.forward.replace_cache(backend, blocks)
    }

    pub(super) fn forget(&mut self, sequence: SequenceId) {
        if let Some(Track { placement: Placement { tables, source, .. }, .. }) = self.tracks.remove(&sequence) {
            self.freed.extend(tables.into_iter().chain(source.map(|it| it.table)).flatten());
        }
    }

    /// Adds a draft to the history of each entry that asks for one. `work` is only room to work in.
    pub(super) fn draft(&mut self, backend: &B, entries: &[Entry], all: &mut Sequences, work: &mut Work) -> Result<()> {
        for entry in entries {
            if let Some(track) = self.tracks.get_mut(&entry.sequence) {
                track.read = track.read.min(entry.position);
            }
            let Want::Verify { choice, draft: Draft::Model { most, source } } = &entry.want else { continue };
            let (sequence, history) = (entry.sequence, all.history(entry.sequence));
            // The last token of a draft is not read, so it needs no position.
            let (len, end) = (entry.position + 1, (entry.position + most).min(self.positions) + 1);
            let rope_length = self.rope_length.map_or(0, |rope_length| rope_length.of(history.prompt_len(), len));
            if end > len && self.make_room(backend, sequence, end - 1, source, rope_length)? {
                self.catch_up(backend, sequence, history.tokens(), work)?;
                self.unfinished.push(Unfinished { sequence, choice: *choice, end });
            } else {
                self.forget(sequence);
            }
        }
        while !self.unfinished.is_empty() {
            self.round(backend, all, work)?;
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
        let (groups, blocks) = (self.forward.groups(), len.div_ceil(BLOCK_TOKENS));
        let placement = || Placement { rope_length, tables: vec![Vec::new(); groups], source: None };
        let track = self.tracks.entry(id).or_insert_with(|| Track { read: 0, placement: placement() });
        let Placement { tables, source: view, .. } = &mut track.placement;
        let (lacking, source_blocks) = (blocks.saturating_sub(tables[0].len()), source.len().div_ceil(BLOCK_TOKENS));
        if source.len() > self.positions || lacking * groups + source_blocks > self.freed.len() + self.untouched.len() {
            return Ok(false);
        }
        let mut free = std::iter::from_fn(|| self.freed.pop().or_else(|| self.untouched.next()));
        tables.iter_mut().for_each(|table| table.extend(free.by_ref().take(lacking)));
        if !source.is_empty() {
            let table: Vec<Block> = free.take(source_blocks).collect();
            *view = Some(SourceView { len: source.len(), table: table.clone() });
            let tokens = source.iter().map(|&token| within(token, self.source_vocabulary)).collect();
            self.forward.encode(backend, &[Source { tokens, table }])?;
        }
        Ok(true)
    }

    /// Reads all of `tokens` but those that a round has rows for.
    fn catch_up(&mut self, backend: &B, sequence: SequenceId, tokens: &[Token], work: &mut Work) -> Result<()> {
        while tokens.len() - self.tracks[&sequence].read > ROUND_ROWS {
            let end = (self.tracks[&sequence].read + self.step_tokens).min(tokens.len() - 1);
            work.rows.reset(self.forward.groups());
            self.read(sequence, &tokens[..end], work);
            self.forward.decode(backend, &work.rows, &[])?;
        }
        Ok(())
    }

    /// Adds rows for the tokens that it has yet to read, and returns the last.
    fn read(&mut self, sequence: SequenceId, tokens: &[Token], work: &mut Work) -> u32 {
        let Track { read, placement } = self.tracks.get_mut(&sequence).expect("it was given room");
        let position = std::mem::replace(read, tokens.len());
        let inputs = tokens[position..].iter().map(|&token| Input::Token(within(token, self.vocabulary)));
        work.rows.push(inputs, position, placement).end - 1
    }

    /// Adds a token to each unfinished draft. It is chosen with the request's own edits and the very same draw, so that
    /// models that nearly agree pick alike.
    fn round(&mut self, backend: &B, all: &mut Sequences, work: &mut Work) -> Result<()> {
        work.rows.reset(self.forward.groups());
        work.wanted.clear();
        work.choices.clear();
        for index in 0..self.unfinished.len() {
            let Unfinished { sequence, choice, .. } = self.unfinished[index];
            let history = all.history(sequence);
            let last = self.read(sequence, history.tokens(), work);
            work.wanted.push(last);
            let choice = history.sample(history.tokens().len(), choice..choice + 1, &mut work.choices);
            choice.edits.retain(|&(token, _)| (token as usize) < self.logits);
            choice.top = 0;
        }
        self.pass(backend, work)?;
        let mut rows = self.chosen.pop().expect("so few rows are chosen at once")()?.into_iter();
        self.unfinished.retain(|&Unfinished { sequence, end, .. }| {
            let (history, token) =
                (all.history(sequence), rows.next().and_then(|row| Some(row.ok()?.sampled[0].token)));
            let Some(token) = token.filter(|&token| (token as usize) < self.vocabulary) else { return false };
            history.write(history.tokens().len(), &[token]);
            history.tokens().len() < end
        });
        Ok(())
    }

    fn pass(&mut self, backend: &B, work: &Work) -> Result<()> {
        self.forward.decode(backend, &work.rows, &work.wanted)?;
        self.forward.choose(backend, work.choices.all(), &mut self.chosen)?;
        backend.submit()
    }
}

/// Any token will do for one that the model lacks.
fn within(token: Token, vocabulary: usize) -> Token {
    if (token as usize) < vocabulary { token } else { 0 }
}
