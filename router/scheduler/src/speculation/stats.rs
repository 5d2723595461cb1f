//! The acceptance statistics of all requests, and what the draft model has cost and saved.

use penstock_protocol::Token;

use super::hit_rate::HitRate;

/// The acceptance rate that is assumed of an untried draft model, and how many tokens that assumption counts as.
const PRIOR_ACCEPTANCE: f32 = 0.75;
const PRIOR_WEIGHT: f32 = 12.0;
/// The chance that is assumed at first for a model to spell a grammar's forced text with the longest token.
const PRIOR_SPELLING: f32 = 0.9;
/// The share of all time that may be lost in finding out whether the draft model has become useful.
const TRIAL_SHARE: f32 = 0.01;
/// Savings are counted only up to this many steps, so that early gains cannot pay for a long run of losses.
const MOST_SAVED: f32 = 32.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Proposer {
    Ngrams,
    /// The text that a grammar leaves no choice of.
    Grammar,
    Model,
}

/// The tokens drafted and accepted since the server started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DraftCounts {
    pub drafted: u64,
    pub accepted: u64,
}

#[derive(Default)]
pub(crate) struct AcceptanceStats {
    pub(crate) from_ngrams: DraftCounts,
    pub(crate) from_grammar: DraftCounts,
    pub(crate) from_model: DraftCounts,
    acceptance: HitRate,
    spelling: HitRate,
    /// The time that the draft model has saved, in steps of one row.
    balance: f32,
    /// What a token of the step in flight would cost without drafts.
    token_cost: f32,
    /// What each of that step's drafts from the draft model was charged.
    draft_cost: f32,
}

impl AcceptanceStats {
    /// The chance that the draft model's next token is accepted, in a sequence whose `own` rate is given.
    pub(crate) fn acceptance(&self, own: &HitRate) -> f32 {
        own.chance(self.acceptance.chance(PRIOR_ACCEPTANCE, PRIOR_WEIGHT), PRIOR_WEIGHT)
    }

    /// Gives each of a grammar's `forced` tokens the chance that it and all before it are accepted.
    pub(crate) fn forced_guesses(&self, forced: Vec<Token>) -> impl Iterator<Item = (Token, f32)> {
        let chance = self.spelling.chance(PRIOR_SPELLING, PRIOR_WEIGHT);
        forced.into_iter().zip((1..).map(move |run| chance.powi(run)))
    }

    pub(super) fn has_lost_time(&self) -> bool {
        self.balance < 0.0
    }

    /// Notes a step of `rows` that would have this `cost` without drafts.
    pub(super) fn begin_step(&mut self, rows: usize, cost: f32) {
        self.acceptance.decay();
        self.spelling.decay();
        self.balance = (self.balance + TRIAL_SHARE * cost).min(MOST_SAVED);
        self.token_cost = cost / rows as f32;
    }

    pub(super) fn charge(&mut self, cost: f32, drafts: usize) {
        self.balance -= cost;
        self.draft_cost = cost / drafts as f32;
    }

    pub(crate) fn record(&mut self, proposer: Proposer, drafted: usize, accepted: usize) {
        let counts = match proposer {
            Proposer::Ngrams => &mut self.from_ngrams,
            Proposer::Grammar => {
                self.spelling.add_draft(drafted, accepted);
                &mut self.from_grammar
            }
            Proposer::Model => {
                self.acceptance.add_draft(drafted, accepted);
                // It has done no work for a sequence that it had no room for.
                self.balance += if drafted == 0 { self.draft_cost } else { accepted as f32 * self.token_cost };
                &mut self.from_model
            }
        };
        counts.drafted += drafted as u64;
        counts.accepted += accepted as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many steps of this `cost` pass until the draft model's losses are made up.
    fn steps_in_debt(mut stats: AcceptanceStats, cost: f32) -> usize {
        (0..10_000).take_while(|_| stats.has_lost_time().then(|| stats.begin_step(1, cost)).is_some()).count()
    }

    #[test]
    fn lost_time_is_forgiven_at_a_small_share_of_the_time_that_passes() {
        assert!(!AcceptanceStats::default().has_lost_time());
        let [short, long] = [1.0, 4.0].map(|cost| {
            let mut stats = AcceptanceStats::default();
            stats.charge(1.0, 1);
            steps_in_debt(stats, cost)
        });
        assert!((50..200).contains(&short) && short.div_ceil(4).abs_diff(long) <= 1, "{short} {long}");
    }

    #[test]
    fn a_token_accepted_from_the_draft_model_saves_what_a_row_of_its_step_costs() {
        // Four rows take two steps' time, so three tokens save one and a half.
        let has_lost = |proposer, cost| {
            let mut stats = AcceptanceStats::default();
            stats.begin_step(4, 2.0);
            stats.charge(cost, 1);
            stats.record(proposer, 5, 3);
            stats.has_lost_time()
        };
        assert_eq!([1.4, 1.6].map(|cost| has_lost(Proposer::Model, cost)), [false, true]);
        assert!(has_lost(Proposer::Ngrams, 1.4));
    }
}
