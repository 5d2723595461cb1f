//! The shard's copy of each sequence, and what a step's entries ask of the forward pass.

use std::collections::HashMap;
use std::sync::Arc;

use penstock_kernels::Input;
use penstock_protocol::{
    Alignment, Block, Change, Draft, Entry, LAST_SAMPLED, Masks, ModelDrafts, PlacedImage, SequenceId, Token, Want,
};

use super::output::{Next, PendingEntry, PendingOutput};
use crate::forward::{BlockTables, Rows};
use crate::sampling::{SamplingBatch, TokenHistory, constrain};

pub(super) struct Sequences {
    groups: usize,
    open: HashMap<SequenceId, Sequence>,
}

#[derive(Clone)]
struct Sequence {
    /// Its last token may be [`LAST_SAMPLED`] between the halves of a step. After a step with a draft, it ends
    /// with that draft.
    history: TokenHistory,
    /// How many of the tokens are certain, whether or not the draft is accepted.
    settled: usize,
    blocks: BlockTables,
    images: Arc<[PlacedImage]>,
    /// What [`LAST_SAMPLED`] stands for, if its last entry sampled.
    sampled: Option<Input>,
}

pub(super) fn token_of(input: Input, sampled_tokens: &[Token]) -> Token {
    match input {
        Input::Token(token) => token,
        Input::Sampled(row) => sampled_tokens[row],
    }
}

impl Sequences {
    pub(super) fn new(groups: usize) -> Self {
        Self { groups, open: HashMap::new() }
    }

    pub(super) fn apply(&mut self, change: Change) {
        match change {
            Change::Open { sequence, sampling, prompt_len, rope_length, tokens, source, adapter } => {
                let blocks = BlockTables { rope_length, adapter, tables: vec![Vec::new(); self.groups], source };
                let (settled, history) = (tokens.len(), TokenHistory::new(sampling, prompt_len, tokens));
                self.open
                    .insert(sequence, Sequence { history, settled, blocks, images: Arc::default(), sampled: None });
            }
            Change::Images { sequence, images } => self.of(sequence).images = images,
            Change::Fork { from, to } => _ = self.open.insert(to, self.open[&from].clone()),
            Change::Close(sequence) => _ = self.open.remove(&sequence),
        }
    }

    fn of(&mut self, sequence: SequenceId) -> &mut Sequence {
        self.open.get_mut(&sequence).expect("an entry's sequence is open")
    }

    pub(super) fn history(&mut self, sequence: SequenceId) -> &mut TokenHistory {
        &mut self.of(sequence).history
    }

    pub(super) fn tokens_and_blocks(&self, sequence: SequenceId) -> (&[Token], &BlockTables) {
        let Sequence { history, blocks, .. } = &self.open[&sequence];
        (history.tokens(), blocks)
    }

    /// If the sequence is to be aligned with its source, how, and the source's blocks.
    pub(super) fn alignment(&self, sequence: SequenceId) -> Option<(Alignment, &[Block])> {
        let Sequence { history, blocks, .. } = &self.open[&sequence];
        Some((history.alignment()?, &blocks.source.as_ref()?.table))
    }

    pub(super) fn images(&self, sequence: SequenceId) -> &[PlacedImage] {
        &self.open[&sequence].images
    }

    pub(super) fn first_input(&self, entry: &Entry) -> Input {
        self.open[&entry.sequence].input(entry.tokens[0])
    }

    /// Adds the entries, and the drafts that come with them, to their sequences.
    pub(super) fn extend(&mut self, entries: &[Entry]) {
        entries.iter().for_each(|entry| self.of(entry.sequence).extend(entry));
    }

    /// What the draft model has added to the sequences of the same entries.
    pub(super) fn model_drafts(&self, entries: &[Entry]) -> ModelDrafts {
        let asking = entries.iter().filter(|it| matches!(it.want, Want::Verify { draft: Draft::Model { .. }, .. }));
        asking.map(|it| (it.sequence, self.open[&it.sequence].history.tokens()[it.position + 1..].to_vec())).collect()
    }

    /// Fills in the rows of the same entries, and those of them whose logits are `wanted`.
    pub(super) fn lay_out(&mut self, entries: &[Entry], rows: &mut Rows, wanted: &mut Vec<u32>) {
        rows.reset(self.groups);
        wanted.clear();
        for entry in entries {
            let sequence @ Sequence { history, blocks, .. } = &self.open[&entry.sequence];
            let tokens = history.tokens()[entry.position..].iter().map(|&token| sequence.input(token));
            let own = rows.push(tokens, &history.tokens()[..entry.position], blocks, &entry.state);
            wanted.extend(own.clone().take(entry.score.len()));
            if entry.want != Want::Nothing && history.forced(entry.position + entry.tokens.len()).is_none() {
                wanted.extend(own.skip(entry.tokens.len() - 1));
            }
        }
    }

    /// Fills in a sampling request for each row of logits, and how each of the same entries gets its outcome from them.
    pub(super) fn plan_sampling(
        &mut self,
        entries: &[Entry],
        masks: &Masks,
        pending: &mut PendingOutput,
        batch: &mut SamplingBatch,
    ) {
        batch.clear();
        for entry in entries {
            let (sequence, first) = (self.of(entry.sequence), batch.all().len());
            if let Some(sampled) = sequence.sampled.take().filter(|_| entry.tokens == [LAST_SAMPLED]) {
                sequence.history.write(entry.position, &[token_of(sampled, &pending.sampled_tokens)]);
            }
            let (top, prompt_top) = (sequence.history.top(), sequence.history.prompt_top());
            entry.score.iter().for_each(|&token| batch.score(token, prompt_top));
            let next = sequence.plan_sampling(entry, masks, &mut pending.drafts, batch);
            if entry.want != Want::Nothing || !entry.score.is_empty() {
                let (rows, scores) = (first..batch.all().len(), entry.score.len());
                pending.entries.push(PendingEntry { sequence: entry.sequence, rows, scores, next, top });
            }
        }
    }
}

impl Sequence {
    fn input(&self, token: Token) -> Input {
        match token {
            LAST_SAMPLED => self.sampled.expect("the sequence's last entry sampled"),
            _ => Input::Token(token),
        }
    }

    fn extend(&mut self, entry: &Entry) {
        let goes_on = (self.settled..=self.history.tokens().len()).contains(&entry.position);
        assert!(goes_on, "an entry goes on where the last one ended, or within its draft");
        self.history.write(entry.position, &entry.tokens);
        self.settled = entry.position + entry.tokens.len();
        if let Want::Verify { draft, .. } = &entry.want {
            if let Draft::Tokens(tokens) = draft {
                self.history.write(self.settled, tokens);
            }
            self.settled = entry.position;
        }
        for (table, edit) in self.blocks.tables.iter_mut().zip(&entry.tables) {
            table.splice(edit.keep.., edit.append.iter().copied());
        }
    }

    fn plan_sampling(
        &mut self,
        entry: &Entry,
        masks: &Masks,
        drafts: &mut Vec<Token>,
        batch: &mut SamplingBatch,
    ) -> Next {
        let (history, position) = (&mut self.history, entry.position + entry.tokens.len());
        let masks = masks.get(&entry.sequence);
        let allowed = |row: usize| masks?.get(row);
        match (&entry.want, history.forced(position)) {
            (Want::Nothing | Want::Pool { .. }, _) => Next::Nothing,
            (Want::Candidates(_), Some(token)) => Next::Forced(token, 1),
            (&Want::Candidates(count), None) => {
                constrain(history.candidates(position, count, batch), allowed(0));
                Next::Candidates
            }
            (Want::Sample(wanted), Some(token)) => {
                self.sampled = Some(Input::Token(token));
                Next::Forced(token, wanted.len())
            }
            (Want::Sample(wanted), None) => {
                self.sampled = Some(Input::Sampled(batch.all().len()));
                constrain(history.sample(position, wanted.clone(), batch), allowed(0));
                Next::Samples
            }
            (&Want::Verify { choice, .. }, _) => {
                for (row, position) in (position..=history.tokens().len()).enumerate() {
                    assert!(history.forced(position).is_none(), "a draft stops short of a forced token");
                    constrain(history.sample(position, choice..choice + 1, batch), allowed(row));
                }
                let (first, draft) = (drafts.len(), &history.tokens()[position..]);
                // A row that lacks its mask must give no token.
                drafts.extend(draft.iter().take(masks.map_or(usize::MAX, |masks| masks.len() - 1)));
                Next::Verify { acceptable: first..drafts.len(), drafted: draft.len() }
            }
        }
    }
}
