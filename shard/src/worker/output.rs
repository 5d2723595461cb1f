//! Builds a step's output from what the device sampled. It reads no sequence, since the next step may have closed it.

use std::ops::Range;

use penstock_kernels::{PendingSamples, Result, SampleError, SampleOutput};
use penstock_protocol::{Outcome, Sampled, SequenceId, StepFailure, StepOutput, Token, TokenLogprob};

type Row = std::result::Result<SampleOutput, SampleError>;

/// The output of the step in flight. Its allocations are reused for the next step.
#[derive(Default)]
pub(super) struct PendingOutput {
    /// The step's number, or `None` if no step is in flight.
    pub(super) number: Option<u64>,
    pub(super) entries: Vec<PendingEntry>,
    /// All the step's drafts, one after another.
    pub(super) drafts: Vec<Token>,
    pub(super) samples: Vec<PendingSamples>,
    pub(super) pooled: Vec<(SequenceId, Vec<f32>)>,
    pub(super) aligned: Vec<(SequenceId, Vec<u32>)>,
    rows: Vec<Row>,
    /// The token that each row of logits sampled in the last step to finish.
    pub(super) sampled_tokens: Vec<Token>,
}

/// How to make one entry's outcome from the rows of logits.
pub(super) struct PendingEntry {
    pub(super) sequence: SequenceId,
    /// Its rows of logits. The first `scores` of them give prompt logprobs.
    pub(super) rows: Range<usize>,
    pub(super) scores: usize,
    pub(super) next: Next,
    pub(super) top: usize,
}

pub(super) enum Next {
    Nothing,
    /// A forced token, for this many choices. It needs no row of logits.
    Forced(Token, usize),
    Samples,
    Candidates,
    /// A sample before each of the `drafted` tokens, and one after the last. Those that a grammar has not ruled out are
    /// in `drafts`.
    Verify {
        acceptable: Range<usize>,
        drafted: usize,
    },
}

impl PendingOutput {
    /// Waits for the step, if there is one.
    pub(super) fn wait(&mut self, with_outcomes: bool) -> Result<Option<StepOutput>> {
        let Some(number) = self.number.take() else { return Ok(None) };
        for later in self.samples.drain(..) {
            self.rows.extend(later()?);
        }
        let first_samples = self.rows.iter().map(|row| row.as_ref().ok()?.sampled.first());
        self.sampled_tokens.clear();
        self.sampled_tokens.extend(first_samples.map(|first| first.map_or(0, |it| it.token)));

        let answer = |entry: &PendingEntry| {
            let outcome = entry.answer(&self.rows[entry.rows.clone()], &self.drafts);
            let aligned = self.aligned.iter().find(|(sequence, _)| *sequence == entry.sequence);
            let aligned = aligned.map(|(_, positions)| positions.clone()).unwrap_or_default();
            (entry.sequence, outcome.map(|outcome| Outcome { aligned, ..outcome }).map_err(failure))
        };
        let pooled = self.pooled.drain(..).map(|(sequence, pooled)| match pooled.iter().all(|it| it.is_finite()) {
            true => (sequence, Ok(Outcome { pooled, ..Outcome::default() })),
            false => (sequence, Err(StepFailure::PooledNotFinite)),
        });
        let outcomes = pooled.chain(self.entries.iter().filter(|_| with_outcomes).map(answer)).collect();
        self.entries.clear();
        self.drafts.clear();
        self.aligned.clear();
        self.rows.clear();
        Ok(Some(StepOutput { number, outcomes }))
    }
}

impl PendingEntry {
    fn answer(&self, rows: &[Row], drafts: &[Token]) -> std::result::Result<Outcome, SampleError> {
        let (scoring, mut rows) = rows.split_at(self.scores);
        let prompt_logprobs = scoring.iter().map(|row| row.as_ref().map(sampled).map_err(|&error| error));
        let mut outcome =
            Outcome { prompt_logprobs: prompt_logprobs.collect::<std::result::Result<_, _>>()?, ..Outcome::default() };
        if let Next::Verify { acceptable, drafted } = &self.next {
            outcome.drafted = *drafted;
            for &drafted in &drafts[acceptable.clone()] {
                // A row that failed is left for the next step to find, so that the tokens before it are reported.
                let [Ok(row), Ok(_), ..] = rows else { break };
                if row.sampled[0].token != drafted {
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
            Next::Samples | Next::Candidates | Next::Verify { .. } => {
                let SampleOutput { sampled, top } = rows[0].as_ref().map_err(|&error| error)?;
                outcome.next = logprobs(if let Next::Candidates = self.next { top } else { sampled });
                outcome.top = logprobs(&top[..top.len().min(self.top)]);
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
    Sampled { chosen: logprob(&sampled[0]), top: logprobs(top) }
}

fn logprob(scored: &penstock_kernels::TokenLogprob) -> TokenLogprob {
    TokenLogprob { token: scored.token, logprob: scored.logprob }
}

fn logprobs(chosen: &[penstock_kernels::TokenLogprob]) -> Vec<TokenLogprob> {
    chosen.iter().map(logprob).collect()
}
