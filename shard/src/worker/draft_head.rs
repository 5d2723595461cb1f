//! A draft head (MTP or EAGLE-3) for speculative decoding. It reads the served model's hidden states, which last only
//! for a step, so it follows every sequence whether or not it is asked for a draft.
//!
//! Its row at a position has the served model's features there and the *next* token. Its KV cache has the same blocks
//! as the served model's, and uses the block tables of one cache group. So the prefix cache, forks and preemption serve
//! both. Where two sequences part after a shared block, its last position has the next token of only one of them. That
//! can only make a draft worse.

use std::collections::HashMap;
use std::ops::Range;

use penstock_kernels::{BLOCK_TOKENS, Backend, Input, Result};
use penstock_model::Model;
use penstock_protocol::{Block, Change, Draft, Entry, SequenceId, StateSpan, Token, Want};

use super::drafts::{Drafts, Unfinished};
use super::inputs::PassInputs;
use super::sequences::{Sequences, token_of};
use crate::forward::Forward;

/// It stands for a next token that is not known yet.
const UNKNOWN: Input = Input::Token(0);

pub(super) struct DraftHead<B: Backend> {
    pub(super) forward: Forward<B>,
    drafts: Drafts,
    /// For each sequence of the last step, its first position there and its rows of the kept features.
    kept: HashMap<SequenceId, (usize, Range<u32>)>,
    inputs: PassInputs,
    /// For each row of the next pass, the row that has its features.
    fed: Vec<u32>,
    /// The full blocks whose last position that pass stores. Forks share those, and only one row may store to a place.
    completed: Vec<Block>,
}

impl<B: Backend> DraftHead<B> {
    pub(super) fn new(forward: Forward<B>, head: &Model, served: &Model) -> Self {
        let (mut inputs, drafts) = (PassInputs::default(), Drafts::new(head, served));
        inputs.rows.first_table = served.group_for_head();
        Self { forward, drafts, kept: HashMap::new(), inputs, fed: Vec::new(), completed: Vec::new() }
    }

    pub(super) fn apply(&mut self, change: &Change) {
        if let Change::Fork { from, to } = change
            && let Some(kept) = self.kept.get(from).cloned()
        {
            self.kept.insert(*to, kept);
        }
    }

    /// Computes the row before each of the `entries`, whose next token has now come. Then adds a draft to the history
    /// of each that asks for one. `sampled` has the last step's tokens, unless those are left on the device.
    pub(super) fn draft(
        &mut self,
        backend: &B,
        entries: &[Entry],
        all: &mut Sequences,
        sampled: Option<&[Token]>,
    ) -> Result<()> {
        self.begin_pass();
        for entry in entries {
            let (sequence, Some(before)) = (entry.sequence, entry.position.checked_sub(1)) else { continue };
            let row_of = |(first, rows): &(usize, Range<u32>)| rows.clone().nth(before.checked_sub(*first)?);
            let Some(row) = self.kept.get(&sequence).and_then(row_of) else { continue };
            if entry.position.is_multiple_of(BLOCK_TOKENS) {
                let block =
                    all.tokens_and_blocks(sequence).1.tables[self.inputs.rows.first_table][before / BLOCK_TOKENS];
                if self.completed.contains(&block) {
                    continue;
                }
                self.completed.push(block);
            }
            if let Want::Verify { choice, draft: Draft::Model { most, .. } } = entry.want {
                self.inputs.wanted.push(self.fed.len() as u32);
                self.drafts.unfinished.push(Unfinished { sequence, choice, end: entry.position + 1 + most, row: 0 });
            }
            let next = all.first_input(entry);
            let next = sampled.map_or(next, |sampled| Input::Token(token_of(next, sampled)));
            self.push(all, sequence, before, [next].into_iter(), row..row + 1);
        }
        self.run_on_kept(backend)?;
        while !self.drafts.unfinished.is_empty() {
            self.drafts.extend(backend, &mut self.forward, all, &mut self.inputs.batch)?;
            self.begin_pass();
            for index in 0..self.drafts.unfinished.len() {
                let Unfinished { sequence, row, .. } = self.drafts.unfinished[index];
                let (tokens, _) = all.tokens_and_blocks(sequence);
                self.inputs.wanted.push(index as u32);
                self.push(
                    all,
                    sequence,
                    tokens.len() - 2,
                    [Input::Token(tokens[tokens.len() - 1])].into_iter(),
                    row..row + 1,
                );
            }
            if !self.fed.is_empty() {
                self.forward.feed_back(backend, &self.fed)?;
                self.forward.run_decoder(backend, &self.inputs.rows, &self.inputs.wanted)?;
            }
        }
        Ok(())
    }

    /// Takes the features of the `entries` that `served` has just computed, and stores its own keys and values for
    /// them.
    pub(super) fn follow(
        &mut self,
        backend: &B,
        served: &mut Forward<B>,
        entries: &[Entry],
        all: &Sequences,
    ) -> Result<()> {
        self.begin_pass();
        self.kept.clear();
        let mut rows = 0..0;
        for entry in entries {
            let (tokens, _) = all.tokens_and_blocks(entry.sequence);
            rows = rows.end..rows.end + (tokens.len() - entry.position) as u32;
            self.kept.insert(entry.sequence, (entry.position, rows.clone()));
            // The next step computes the last row anyway. If there is none, the prefix cache must not have a gap.
            if rows.len() > 1 || tokens.len().is_multiple_of(BLOCK_TOKENS) {
                let next = tokens[entry.position + 1..].iter().copied().map(Input::Token).chain([UNKNOWN]);
                self.push(all, entry.sequence, entry.position, next, rows.clone());
            }
        }
        if rows.end > 0 {
            self.forward.keep_features(backend, served)?;
        }
        self.run_on_kept(backend)
    }

    fn begin_pass(&mut self) {
        self.inputs.rows.reset(self.forward.groups());
        self.inputs.wanted.clear();
        self.fed.clear();
        self.completed.clear();
    }

    /// Adds a sequence's rows from `position` on, with their `next` tokens and the rows that have their `features`.
    fn push(
        &mut self,
        all: &Sequences,
        sequence: SequenceId,
        position: usize,
        next: impl Iterator<Item = Input>,
        features: Range<u32>,
    ) {
        let (tokens, blocks) = all.tokens_and_blocks(sequence);
        self.inputs.rows.push(next, &tokens[..position], blocks, &StateSpan::default());
        self.fed.extend(features);
    }

    fn run_on_kept(&mut self, backend: &B) -> Result<()> {
        if self.fed.is_empty() {
            return Ok(());
        }
        self.forward.feed_kept(backend, &self.fed)?;
        self.forward.run_decoder(backend, &self.inputs.rows, &self.inputs.wanted)
    }
}
