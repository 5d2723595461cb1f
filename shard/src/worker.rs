//! Keeps a copy of each sequence, and turns a step into a forward pass and its outcomes.

use std::collections::HashMap;
use std::sync::Arc;

use penstock_kernels::{Backend, Batch, Choice, ChoiceError, Chosen, Result};
use penstock_protocol::{
    Block, Change, Decoding, Entry, Outcome, Sampled, Scored, SequenceId, Setup, Source, SourceView, Step, StepOutput,
    TableEdit, Token, Want,
};

use crate::Model;
use crate::forward::{Forward, Rows};
use crate::sampling::{History, scoring};

pub struct Worker<B: Backend> {
    backend: B,
    forward: Forward<B>,
    sequences: Sequences,
}

impl<B: Backend> Worker<B> {
    /// Loads the weights and runs one step, so that the first request finds everything in place.
    pub fn new(backend: B, model: &Model, setup: &Setup) -> Result<Self> {
        let forward = Forward::new(&backend, model, setup)?;
        let sequences = Sequences { groups: forward.groups(), open: HashMap::new() };
        let mut worker = Self { backend, forward, sequences };
        worker.step(rehearsal(worker.sequences.groups, model.has_encoder()))?;
        worker.sequences.open.clear();
        Ok(worker)
    }

    /// A step that contradicts the earlier ones is a bug in the scheduler, and panics: a doubtful cache must never
    /// yield a token.
    pub fn step(&mut self, step: Step) -> Result<StepOutput> {
        let Self { backend, forward, sequences } = self;
        step.changes.into_iter().for_each(|change| sequences.apply(change));
        let mut work = Work::default();
        work.rows.own.resize_with(sequences.groups, Batch::default);
        step.entries.iter().for_each(|entry| work.add(entry, sequences.extend(entry)));

        let chosen = backend.step(|| {
            step.copies.iter().try_for_each(|&(from, to)| forward.copy_block(backend, from, to))?;
            forward.encode(backend, &step.sources)?;
            match step.entries.is_empty() {
                true => Ok(Vec::new()),
                false => forward.decode(backend, &work.rows, &work.wanted, &work.choices),
            }
        })?;

        let mut chosen = chosen.into_iter();
        let answered = step
            .entries
            .iter()
            .filter(|_| forward.chooses)
            .filter(|entry| entry.want != Want::Nothing || !entry.score.is_empty());
        let outcomes = answered.map(|entry| {
            let outcome = sequences.open[&entry.sequence].outcome(entry, &mut chosen);
            (entry.sequence, outcome.map_err(|error| error.to_string()))
        });
        Ok(StepOutput { number: step.number, outcomes: outcomes.collect() })
    }
}

/// One token through every weight. It uses the first blocks, which hold nothing yet.
fn rehearsal(groups: usize, has_encoder: bool) -> Step {
    let source = has_encoder.then(|| Source { tokens: vec![0], table: vec![groups as Block] });
    let view = source.as_ref().map(|source| SourceView { len: 1, table: source.table.clone() });
    let tables = (0..groups as Block).map(|block| TableEdit { keep: 0, append: vec![block] }).collect();
    let open = Change::Open {
        sequence: 0,
        decoding: Arc::default(),
        prompt_len: 1,
        horizon: 0,
        tokens: Vec::new(),
        source: view,
    };
    let entry =
        Entry { sequence: 0, position: 0, tokens: vec![0], tables, score: Vec::new(), want: Want::Sample(0..1) };
    Step { changes: vec![open], sources: source.into_iter().collect(), entries: vec![entry], ..Step::default() }
}

struct Sequences {
    groups: usize,
    open: HashMap<SequenceId, Sequence>,
}

#[derive(Clone)]
struct Sequence {
    decoding: Arc<Decoding>,
    prompt_len: usize,
    horizon: usize,
    tokens: Vec<Token>,
    tables: Vec<Vec<Block>>,
    source: Option<SourceView>,
}

impl Sequences {
    fn apply(&mut self, change: Change) {
        match change {
            Change::Open { sequence, decoding, prompt_len, horizon, tokens, source } => {
                let tables = vec![Vec::new(); self.groups];
                self.open.insert(sequence, Sequence { decoding, prompt_len, horizon, tokens, tables, source })
            }
            Change::Fork { from, to } => self.open.insert(to, self.open[&from].clone()),
            Change::Close(sequence) => self.open.remove(&sequence),
        };
    }

    fn extend(&mut self, entry: &Entry) -> &Sequence {
        let sequence = self.open.get_mut(&entry.sequence).expect("an entry's sequence is open");
        assert_eq!(sequence.tokens.len(), entry.position, "an entry goes on where the last one ended");
        sequence.tokens.extend(&entry.tokens);
        for (table, edit) in sequence.tables.iter_mut().zip(&entry.tables) {
            table.splice(edit.keep.., edit.append.iter().copied());
        }
        sequence
    }
}

impl Sequence {
    fn history(&self) -> History<'_> {
        History { decoding: &self.decoding, tokens: &self.tokens, prompt_len: self.prompt_len }
    }

    fn needs_logits(&self, entry: &Entry) -> bool {
        entry.want != Want::Nothing && self.history().forced().is_none()
    }

    /// Takes all of the entry's rows from `chosen`, also when one of them failed.
    fn outcome(
        &self,
        entry: &Entry,
        chosen: &mut impl Iterator<Item = std::result::Result<Chosen, ChoiceError>>,
    ) -> std::result::Result<Outcome, ChoiceError> {
        let own: Vec<_> = chosen.take(entry.score.len() + usize::from(self.needs_logits(entry))).collect();
        let lists = own.into_iter().map(|row| row.map(|row| (scores(&row.picked), scores(&row.top))));
        let mut rows = lists.collect::<std::result::Result<Vec<_>, _>>()?.into_iter();
        let prompt_scores =
            rows.by_ref().take(entry.score.len()).map(|(picked, top)| Sampled { chosen: picked[0], top });
        let mut outcome = Outcome { prompt_scores: prompt_scores.collect(), ..Outcome::default() };
        if entry.want == Want::Nothing {
            return Ok(outcome);
        }
        let forced = self.history().forced().map(|token| Scored { token, logprob: 0.0 });
        let (picked, best) = rows.next().unwrap_or_else(|| (Vec::new(), forced.into_iter().collect()));
        outcome.top = best.iter().take(self.decoding.top).copied().collect();
        outcome.next = match (&entry.want, forced) {
            (Want::Sample(choices), Some(forced)) => vec![forced; choices.len()],
            (Want::Sample(_), None) => picked,
            _ => best,
        };
        Ok(outcome)
    }
}

fn scores(chosen: &[penstock_kernels::Scored]) -> Vec<Scored> {
    chosen.iter().map(|scored| Scored { token: scored.token, logprob: scored.logprob }).collect()
}

/// A step's entries, as the forward pass takes them.
#[derive(Default)]
struct Work {
    rows: Rows,
    /// The rows whose logits are needed, and what to do with each.
    wanted: Vec<u32>,
    choices: Vec<Choice>,
}

impl Work {
    fn add(&mut self, entry: &Entry, sequence: &Sequence) {
        let (first, count, end) = (self.rows.tokens.len() as u32, entry.tokens.len(), sequence.tokens.len());
        self.rows.tokens.extend(&entry.tokens);
        self.rows.positions.extend(entry.position as u32..end as u32);
        self.rows.lengths.extend((entry.position + 1..=end).map(|length| length.max(sequence.horizon)));
        for (batch, table) in self.rows.own.iter_mut().zip(&sequence.tables) {
            batch.push(count, entry.position, end, table);
        }
        if let Some(source) = &sequence.source {
            self.rows.cross.push_unordered(count, source.len, &source.table);
        }
        self.wanted.extend((first..).take(entry.score.len()));
        self.choices.extend(entry.score.iter().map(|&token| scoring(token, sequence.decoding.top)));
        if sequence.needs_logits(entry) {
            self.wanted.push(first + count as u32 - 1);
            self.choices.push(sequence.history().choice(&entry.want));
        }
    }
}
