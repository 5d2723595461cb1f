//! The shard's copy of each sequence, and what a step's entries ask of the forward pass.

use std::collections::HashMap;

use penstock_kernels::Input;
use penstock_protocol::{Change, Draft, Entry, LAST_SAMPLED, Masks, SequenceId, Token, Want};

use super::answers::{Awaited, Next, Question};
use crate::forward::{Placement, Rows};
use crate::sampling::{Choices, History};

pub(super) struct Sequences {
    groups: usize,
    open: HashMap<SequenceId, Sequence>,
}

#[derive(Clone)]
struct Sequence {
    /// Its last token may be [`LAST_SAMPLED`] between the halves of a step. After a draft, it ends with that.
    history: History,
    /// How many of the tokens stand whatever became of a draft.
    settled: usize,
    placement: Placement,
    /// What [`LAST_SAMPLED`] stands for, if its last entry sampled.
    sampled: Option<Input>,
}

pub(super) fn token_of(input: Input, picks: &[Token]) -> Token {
    match input {
        Input::Token(token) => token,
        Input::Sampled(place) => picks[place],
    }
}

impl Sequences {
    pub(super) fn new(groups: usize) -> Self {
        Self { groups, open: HashMap::new() }
    }

    pub(super) fn apply(&mut self, change: Change) {
        match change {
            Change::Open { sequence, sampling, prompt_len, rope_length, tokens, source } => {
                let placement = Placement { rope_length, tables: vec![Vec::new(); self.groups], source };
                let (settled, history) = (tokens.len(), History::new(sampling, prompt_len, tokens));
                self.open.insert(sequence, Sequence { history, settled, placement, sampled: None })
            }
            Change::Fork { from, to } => self.open.insert(to, self.open[&from].clone()),
            Change::Close(sequence) => self.open.remove(&sequence),
        };
    }

    fn of(&mut self, sequence: SequenceId) -> &mut Sequence {
        self.open.get_mut(&sequence).expect("an entry's sequence is open")
    }

    pub(super) fn history(&mut self, sequence: SequenceId) -> &mut History {
        &mut self.of(sequence).history
    }

    /// Adds the entries, and the drafts that come with them, to their sequences.
    pub(super) fn extend(&mut self, entries: &[Entry]) {
        entries.iter().for_each(|entry| self.of(entry.sequence).extend(entry));
    }

    /// Fills in the rows of the same entries, and those of them whose logits are `wanted`.
    pub(super) fn lay_out(&mut self, entries: &[Entry], rows: &mut Rows, wanted: &mut Vec<u32>) {
        rows.reset(self.groups);
        wanted.clear();
        for entry in entries {
            let Sequence { history, placement, sampled, .. } = self.of(entry.sequence);
            let input = |&token: &Token| match token {
                LAST_SAMPLED => sampled.expect("the sequence's last entry sampled"),
                _ => Input::Token(token),
            };
            let own = rows.push(history.tokens()[entry.position..].iter().map(input), entry.position, placement);
            wanted.extend(own.clone().take(entry.score.len()));
            if entry.want != Want::Nothing && history.forced(entry.position + entry.tokens.len()).is_none() {
                wanted.extend(own.skip(entry.tokens.len() - 1));
            }
        }
    }

    /// Fills in what the same entries want to know, and a choice for each row of logits.
    pub(super) fn ask(&mut self, entries: &[Entry], masks: &Masks, awaited: &mut Awaited, choices: &mut Choices) {
        choices.clear();
        for entry in entries {
            let (sequence, first) = (self.of(entry.sequence), choices.all().len());
            if let Some(sampled) = sequence.sampled.take().filter(|_| entry.tokens == [LAST_SAMPLED]) {
                sequence.history.write(entry.position, &[token_of(sampled, &awaited.picks)]);
            }
            let top = sequence.history.top();
            entry.score.iter().for_each(|&token| choices.score(token, top));
            let next = sequence.ask(entry, masks, &mut awaited.drafts, choices);
            if entry.want != Want::Nothing || !entry.score.is_empty() {
                let (rows, scores) = (first..choices.all().len(), entry.score.len());
                awaited.questions.push(Question { sequence: entry.sequence, rows, scores, next, top });
            }
        }
    }
}

impl Sequence {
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
        for (table, edit) in self.placement.tables.iter_mut().zip(&entry.tables) {
            table.splice(edit.keep.., edit.append.iter().copied());
        }
    }

    fn ask(&mut self, entry: &Entry, masks: &Masks, drafts: &mut Vec<Token>, choices: &mut Choices) -> Next {
        let (history, position) = (&mut self.history, entry.position + entry.tokens.len());
        let allowed = || masks.get(&entry.sequence).cloned();
        match (&entry.want, history.forced(position)) {
            (Want::Nothing, _) => Next::Nothing,
            (Want::Candidates(_), Some(token)) => Next::Forced(token, 1),
            (&Want::Candidates(count), None) => {
                history.candidates(position, count, choices).allowed = allowed();
                Next::Candidates
            }
            (Want::Sample(wanted), Some(token)) => {
                self.sampled = Some(Input::Token(token));
                Next::Forced(token, wanted.len())
            }
            (Want::Sample(wanted), None) => {
                self.sampled = Some(Input::Sampled(choices.all().len()));
                history.sample(position, wanted.clone(), choices).allowed = allowed();
                Next::Samples
            }
            (&Want::Verify { choice, .. }, _) => {
                for position in position..=history.tokens().len() {
                    assert!(history.forced(position).is_none(), "a draft stops short of a forced token");
                    history.sample(position, choice..choice + 1, choices);
                }
                let first = drafts.len();
                drafts.extend(&history.tokens()[position..]);
                Next::Verdict(first..drafts.len())
            }
        }
    }
}
