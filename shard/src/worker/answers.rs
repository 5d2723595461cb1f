//! From the rows that the device chose to a step's output. It needs no sequence, since the next step may have closed it.

use std::ops::Range;

use penstock_kernels::{PendingSamples, Result, SampleError, SampleOutput};
use penstock_protocol::{Outcome, Sampled, SequenceId, StepFailure, StepOutput, Token, TokenLogprob};

type Row = std::result::Result<SampleOutput, SampleError>;

/// What a step in flight is to answer. Its memory is kept for the next.
#[derive(Default)]
pub(super) struct Awaited {
    /// Unless none is in flight.
    pub(super) number: Option<u64>,
    pub(super) questions: Vec<Question>,
    /// All the step's drafts, one after another.
    pub(super) drafts: Vec<Token>,
    pub(super) chosen: Vec<PendingSamples>,
    rows: Vec<Row>,
    /// What the last step to be answered picked, by place.
    pub(super) picks: Vec<Token>,
}

/// What one entry wants to know.
pub(super) struct Question {
    pub(super) sequence: SequenceId,
    /// Its rows of logits. The first so many score prompt tokens.
    pub(super) rows: Range<usize>,
    pub(super) scores: usize,
    pub(super) next: Next,
    pub(super) top: usize,
}

pub(super) enum Next {
    Nothing,
    /// So many times over. It has no row.
    Forced(Token, usize),
    Samples,
    Candidates,
    /// A sample before each of these tokens of `drafts`, and one after the last.
    Verdict(Range<usize>),
}

impl Awaited {
    /// Waits for the step, if there is one.
    pub(super) fn output(&mut self, with_outcomes: bool) -> Result<Option<StepOutput>> {
        let Some(number) = self.number.take() else { return Ok(None) };
        for later in self.chosen.drain(..) {
            self.rows.extend(later()?);
        }
        let first_picks = self.rows.iter().map(|row| row.as_ref().ok()?.sampled.first());
        self.picks.clear();
        self.picks.extend(first_picks.map(|pick| pick.map_or(0, |pick| pick.token)));

        let answer = |question: &Question| {
            let outcome = question.answer(&self.rows[question.rows.clone()], &self.drafts);
            (question.sequence, outcome.map_err(failure))
        };
        let outcomes = if with_outcomes { self.questions.iter().map(answer).collect() } else { Vec::new() };
        self.questions.clear();
        self.drafts.clear();
        self.rows.clear();
        Ok(Some(StepOutput { number, outcomes }))
    }
}

impl Question {
    fn answer(&self, rows: &[Row], drafts: &[Token]) -> std::result::Result<Outcome, SampleError> {
        let (scoring, mut rows) = rows.split_at(self.scores);
        let prompt_logprobs = scoring.iter().map(|row| row.as_ref().map(sampled).map_err(|&error| error));
        let mut outcome =
            Outcome { prompt_logprobs: prompt_logprobs.collect::<std::result::Result<_, _>>()?, ..Outcome::default() };
        if let Next::Verdict(draft) = &self.next {
            outcome.drafted = draft.len();
            for &guess in &drafts[draft.clone()] {
                // A row that failed is left for the next step to find, so that the tokens before it are reported.
                let [Ok(row), Ok(_), ..] = rows else { break };
                if row.sampled[0].token != guess {
                    break;
                }
                outcome.accepted.push(sampled(row));
                rows = &rows[1..];
            }
        }
        match self.next {
            Next::Nothing => {}
            Next::Forced(token, count) => {
                let forced = TokenLogprob { token, logprob: 0.0 };
                (outcome.next, outcome.top) = (vec![forced; count], vec![forced; self.top.min(1)]);
            }
            Next::Samples | Next::Candidates | Next::Verdict(_) => {
                let SampleOutput { sampled, top } = rows[0].as_ref().map_err(|&error| error)?;
                outcome.next = scores(if let Next::Candidates = self.next { top } else { sampled });
                outcome.top = scores(&top[..top.len().min(self.top)]);
            }
        }
        Ok(outcome)
    }
}

fn failure(error: SampleError) -> StepFailure {
    match error {
        SampleError::NotFinite => StepFailure::LogitsNotFinite,
        SampleError::NothingLeft => StepFailure::NoTokenLeft,
    }
}

fn sampled(SampleOutput { sampled, top }: &SampleOutput) -> Sampled {
    Sampled { chosen: score(&sampled[0]), top: scores(top) }
}

fn score(scored: &penstock_kernels::TokenLogprob) -> TokenLogprob {
    TokenLogprob { token: scored.token, logprob: scored.logprob }
}

fn scores(chosen: &[penstock_kernels::TokenLogprob]) -> Vec<TokenLogprob> {
    chosen.iter().map(score).collect()
}
