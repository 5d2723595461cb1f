//! Sizes a step's drafts for the most tokens in a given time. Time is counted in steps of one row.

use penstock_protocol::Token;

use super::settings::Speculation;
use super::stats::{AcceptanceStats, Proposer};

/// Chances and costs are estimates, so a row must promise this many times what it costs.
const MARGIN: f32 = 1.15;
/// The draft model may always catch up on this many tokens, even while it has cost more time than it has saved.
const SHORT_BACKLOG: usize = 16;
/// A prefill row costs about this share of a row in a small step.
const PROMPT_ROW: f32 = 0.5;

/// What one sequence could draft. [`size_drafts`] then sets the `proposer` and the `count` that it will.
pub(crate) struct Proposal {
    /// The index of the sequence's entry in the step.
    pub(crate) entry: usize,
    pub(crate) proposer: Proposer,
    pub(crate) count: usize,
    room: usize,
    /// The guesses of n-grams or of a grammar, each with the chance that the draft is accepted up to it. That is zero
    /// past the last guess.
    guesses: [(Token, f32); Speculation::MOST_TOKENS],
    estimate: Option<ModelEstimate>,
}

/// What the draft model could do for a sequence.
#[derive(Clone, Copy)]
pub(crate) struct ModelEstimate {
    /// The chance that each of its tokens is accepted.
    pub(crate) acceptance: f32,
    /// The tokens that it would have to read first.
    pub(crate) unread: usize,
    /// The output that is likely still to come.
    pub(crate) to_come: usize,
}

impl Proposal {
    pub(crate) fn new(
        entry: usize,
        room: usize,
        from_ngrams: impl Iterator<Item = (Token, f32)>,
        estimate: Option<ModelEstimate>,
    ) -> Self {
        let mut guesses = [(0, 0.0); Speculation::MOST_TOKENS];
        guesses[..room].iter_mut().zip(from_ngrams).for_each(|(place, guess)| *place = guess);
        Self { entry, proposer: Proposer::Ngrams, count: 0, room, guesses, estimate }
    }

    /// Takes the guesses of a grammar in place of the n-grams', if they promise more.
    pub(crate) fn consider_forced(&mut self, forced: impl Iterator<Item = (Token, f32)>) {
        let rival = Self::new(self.entry, self.room, forced, self.estimate);
        let promise = |it: &Self| it.guesses.iter().map(|&(_, chance)| chance).sum::<f32>();
        if promise(&rival) > promise(self) {
            *self = Self { proposer: Proposer::Grammar, ..rival };
        }
    }

    /// Whether the draft model must first read more than a round has rows for.
    pub(crate) fn has_backlog(&self) -> bool {
        self.proposer == Proposer::Model && self.estimate.is_some_and(|it| it.unread > 2)
    }

    pub(crate) fn tokens(&self, count: usize) -> Vec<Token> {
        self.guesses[..count].iter().map(|&(token, _)| token).collect()
    }

    fn next_chance(&self) -> f32 {
        self.guesses.get(self.count).map_or(0.0, |&(_, chance)| chance)
    }

    /// The tokens that its guesses are expected to add.
    fn expected(&self) -> f32 {
        self.guesses[..self.count].iter().map(|&(_, chance)| chance).sum()
    }

    /// The draft model's estimate, if the draft model could beat its guesses after reading at most `backlog` tokens.
    fn for_model(&self, backlog: usize) -> Option<ModelEstimate> {
        self.estimate.filter(|it| it.unread <= backlog && self.expected() < it.acceptance)
    }
}

/// The tokens that a step is expected to yield, and the time that it is expected to take.
#[derive(Clone, Copy)]
struct Forecast {
    tokens: f32,
    time: f32,
}

impl Forecast {
    fn rate(self) -> f32 {
        self.tokens / self.time
    }
}

/// Sets each proposal's `proposer` and `count`, for a step that has `rows` without them.
pub(crate) fn size_drafts(
    settings: &Speculation,
    stats: &mut AcceptanceStats,
    rows: usize,
    proposals: &mut [Proposal],
) {
    let by_guesses = size_guesses(settings, rows, proposals);
    stats.begin_step(rows, settings.step_cost(rows));
    let Some(model_cost) = settings.model_cost else { return };
    let backlogs = [usize::MAX, SHORT_BACKLOG].into_iter().skip(stats.has_lost_time().into());
    for backlog in backlogs {
        let trial = ModelTrial { settings, model_cost, rows, proposals, backlog };
        if let Some((depth, cost)) = trial.depth_that_beats(by_guesses) {
            stats.charge(cost, trial.estimates().count());
            for proposal in proposals.iter_mut().filter(|proposal| proposal.for_model(backlog).is_some()) {
                (proposal.proposer, proposal.count) = (Proposer::Model, depth.min(proposal.room));
            }
            return;
        }
    }
}

/// Adds the likeliest token of any proposal, for as long as that raises the step's rate.
fn size_guesses(settings: &Speculation, mut rows: usize, proposals: &mut [Proposal]) -> Forecast {
    let mut step = Forecast { tokens: rows as f32, time: settings.step_cost(rows) };
    while let Some(best) = proposals.iter_mut().max_by(|a, b| a.next_chance().total_cmp(&b.next_chance())) {
        let (chance, time) = (best.next_chance(), settings.step_cost(rows + 1));
        if chance <= MARGIN * (time - step.time) * step.rate() {
            break;
        }
        (best.count, rows, step) = (best.count + 1, rows + 1, Forecast { tokens: step.tokens + chance, time });
    }
    step
}

/// A step in which the draft model stands in for the weaker guesses. It drafts for all those sequences in one batch.
struct ModelTrial<'a> {
    settings: &'a Speculation,
    model_cost: f32,
    rows: usize,
    proposals: &'a [Proposal],
    backlog: usize,
}

impl ModelTrial<'_> {
    fn estimates(&self) -> impl Iterator<Item = ModelEstimate> {
        self.proposals.iter().filter_map(|proposal| proposal.for_model(self.backlog))
    }

    fn forecast(&self, depth: usize) -> Forecast {
        let (mut tokens, mut rows) = (self.rows as f32, self.rows);
        for proposal in self.proposals {
            let count = depth.min(proposal.room);
            let by_model = |it: ModelEstimate| ((1..=count as i32).map(|run| it.acceptance.powi(run)).sum(), count);
            let (expected, count) =
                proposal.for_model(self.backlog).map_or((proposal.expected(), proposal.count), by_model);
            (tokens, rows) = (tokens + expected, rows + count);
        }
        let drafting = self.settings.drafting_cost(depth, self.estimates().count());
        Forecast { tokens, time: self.settings.step_cost(rows) + drafting }
    }

    /// The best length of draft and the time that it adds, if the outputs to come would repay that time and the
    /// draft model's catching up.
    fn depth_that_beats(&self, rival: Forecast) -> Option<(usize, f32)> {
        let to_come = self.estimates().map(|it| it.to_come).min()?;
        let forecasts = (1..=self.settings.tokens).map(|depth| (depth, self.forecast(depth)));
        let (depth, best) = forecasts.max_by(|a, b| a.1.rate().total_cmp(&b.1.rate()))?;
        let unread: usize = self.estimates().map(|it| it.unread - 1).sum();
        let reading = unread as f32 * self.model_cost * self.settings.row_cost * PROMPT_ROW;
        let saved = (to_come * self.rows) as f32 * (rival.rate().recip() - best.rate().recip());
        (saved > MARGIN * reading).then_some((depth, reading + best.time - self.forecast(0).time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step of one row takes 1, and each further row adds a quarter.
    fn settings(model_cost: Option<f32>) -> Speculation {
        Speculation { tokens: 7, early_row_cost: 0.25, row_cost: 0.25, model_cost, ..Speculation::default() }
    }

    fn proposal(chances: &[f32], estimate: Option<ModelEstimate>) -> Proposal {
        Proposal::new(0, 7, chances.iter().map(|&chance| (0, chance)), estimate)
    }

    fn model(acceptance: f32, unread: usize, to_come: usize) -> Option<ModelEstimate> {
        Some(ModelEstimate { acceptance, unread, to_come })
    }

    /// How many tokens each sequence drafts from n-grams, and how many with the draft model.
    fn sized<const N: usize>(model_cost: Option<f32>, mut proposals: [Proposal; N]) -> [(usize, usize); N] {
        size_drafts(&settings(model_cost), &mut AcceptanceStats::default(), N, &mut proposals);
        proposals.map(|it| if it.proposer == Proposer::Ngrams { (it.count, 0) } else { (0, it.count) })
    }

    #[test]
    fn a_guess_is_drafted_only_if_it_clearly_raises_the_rate_of_the_step() {
        // The first guess breaks even at a chance of 0.25. After one of 0.9, the second does at 0.38.
        let count = |chances: &[f32]| sized(None, [proposal(chances, None)])[0].0;
        assert_eq!([count(&[0.26]), count(&[0.32]), count(&[0.9, 0.39]), count(&[0.9, 0.5])], [0, 1, 1, 2]);
        assert_eq!(sized(None, [proposal(&[0.5], None), proposal(&[0.9, 0.8], None)]), [(0, 0), (2, 0)]);
    }

    #[test]
    fn a_draft_model_drafts_as_far_as_gives_the_best_rate() {
        // At 0.8 and a cost of 0.125, drafts of one, two and three have rates of 1.31, 1.39 and 1.389.
        let depth = |acceptance, cost| sized(Some(cost), [proposal(&[], model(acceptance, 1, 100))])[0].1;
        assert_eq!([depth(0.3, 0.125), depth(0.8, 0.125), depth(1.0, 0.125), depth(0.8, 1.0)], [0, 2, 7, 0]);
    }

    #[test]
    fn a_draft_model_stands_in_only_for_ngrams_that_promise_less() {
        let proposals = [proposal(&[0.9, 0.8], model(0.9, 1, 100)), proposal(&[], model(0.9, 1, 100))];
        assert_eq!(sized(Some(0.125), proposals), [(2, 0), (0, 1)]);
    }

    #[test]
    fn a_draft_model_catches_up_only_if_the_outputs_to_come_repay_it() {
        // Each token to come saves 0.2 for the two sequences together, and reading the two prompts takes 10.
        let is_used = |to_come| {
            sized(Some(0.125), [(); 2].map(|()| proposal(&[], model(0.8, 321, to_come)))).map(|(_, count)| count > 0)
        };
        assert_eq!([45, 70].map(is_used), [[false; 2], [true; 2]]);
        // With nothing to read, the smallest saving is enough.
        assert_eq!(sized(Some(0.125), [proposal(&[], model(0.8, 1, 3))]), [(0, 2)]);
    }

    #[test]
    fn a_draft_model_is_charged_for_its_reading_its_steps_and_the_rows_that_verify_them() {
        let (settings, proposals) = (settings(Some(0.125)), &[(); 2].map(|()| proposal(&[], model(0.8, 33, 100))));
        let trial = ModelTrial { settings: &settings, model_cost: 0.125, rows: 2, proposals, backlog: usize::MAX };
        let (reading, drafting, verifying) = (64.0 * 0.125 * 0.25 * PROMPT_ROW, 2.0 * 0.125 * 1.25, 4.0 * 0.25);
        assert_eq!(trial.depth_that_beats(trial.forecast(0)), Some((2, reading + drafting + verifying)));
    }

    #[test]
    fn a_draft_model_that_has_lost_time_reads_only_a_short_backlog() {
        let counts = [SHORT_BACKLOG, SHORT_BACKLOG + 1].map(|unread| {
            let (mut stats, mut proposals) = (AcceptanceStats::default(), [proposal(&[], model(0.8, unread, 100))]);
            stats.charge(1.0, 1);
            size_drafts(&settings(Some(0.125)), &mut stats, 1, &mut proposals);
            proposals[0].count
        });
        assert_eq!(counts, [2, 0]);
    }
}
