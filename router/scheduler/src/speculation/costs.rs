//! Learns what drafts cost from the times of the steps as they run.
//!
//! A machine's speed drifts, and a step's time also depends on its batch. So only the *ratio* of two steps' times is
//! used, of steps that follow each other and have the same sequences. A Kalman filter fits the costs to those ratios.

use std::array::from_fn;

use super::settings::Speculation;

/// The standard deviation of each cost's first estimate, in steps of one row.
const PRIOR_SPREAD: f32 = 0.2;
/// The standard deviation of the logarithm of a ratio.
const NOISE: f32 = 0.1;
/// A ratio counts as at most this many standard deviations from the expected one, since any step may be interrupted.
const MOST_DEVIATIONS: f32 = 2.5;
/// Each step takes the costs this share of the way back to the first estimates. Otherwise a cost that noise has made
/// too high would stop the drafts that could correct it.
const FORGETTING: f32 = 1e-4;
/// After this many steps with drafts in a row, one goes without, to compare them with. At first that happens sooner.
const LONGEST_RUN: usize = 128;
const COSTS: usize = 4;

/// What the time of a step depends on, if each of its sequences decodes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StepShape {
    pub(crate) sequences: usize,
    pub(crate) drafted: usize,
    /// The draft model's steps, and how many sequences it drafts for.
    pub(crate) rounds: usize,
    pub(crate) model_sequences: usize,
    pub(crate) length: usize,
}

impl StepShape {
    fn time(&self, settings: &Speculation) -> f32 {
        let settings = settings.at_length(self.length);
        settings.step_cost(self.sequences + self.drafted) + settings.drafting_cost(self.rounds, self.model_sequences)
    }
}

#[derive(Default)]
pub(crate) struct CostModel {
    /// The settings that it was given, with the costs that it has learnt.
    pub(crate) settings: Speculation,
    priors: [f32; COSTS],
    covariance: [[f32; COSTS]; COSTS],
    /// The last step and its seconds, if the next can be compared with it.
    last: Option<(StepShape, f32)>,
    /// How many timed steps in a row have had drafts, and how many may.
    run: usize,
    most_in_run: usize,
}

fn costs(settings: &Speculation) -> [f32; COSTS] {
    [settings.second_row_extra, settings.early_row_cost, settings.row_cost, settings.model_cost.unwrap_or(0.0)]
}

fn with_costs(settings: Speculation, costs: [f32; COSTS]) -> Speculation {
    let [second_row_extra, early_row_cost, row_cost, model_cost] = costs;
    let model_cost = settings.model_cost.map(|_| model_cost);
    Speculation { second_row_extra, early_row_cost, row_cost, model_cost, ..settings }
}

fn prior_covariance(row: usize, column: usize) -> f32 {
    if row == column { PRIOR_SPREAD * PRIOR_SPREAD } else { 0.0 }
}

fn dot(a: &[f32; COSTS], b: &[f32; COSTS]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl CostModel {
    pub(crate) fn new(settings: Speculation) -> Self {
        let covariance = from_fn(|row| from_fn(|column| prior_covariance(row, column)));
        Self { settings, priors: costs(&settings), covariance, last: None, run: 0, most_in_run: 1 }
    }

    /// Whether the next step should go without drafts.
    pub(crate) fn needs_plain_step(&self) -> bool {
        self.run > self.most_in_run
    }

    /// Takes the `seconds` of the step that has just ended. It has no `shape` if it did more than decode and draft.
    pub(crate) fn observe(&mut self, shape: Option<StepShape>, seconds: f32) {
        let timed = shape.map(|shape| (shape, seconds)).filter(|_| seconds > 0.0 && self.settings.learns_costs);
        if let Some(((before, earlier), (shape, _))) = std::mem::replace(&mut self.last, timed).zip(timed)
            && before.sequences == shape.sequences
        {
            self.forget_a_little();
            if (before.drafted, before.rounds) != (shape.drafted, shape.rounds) {
                self.fit(&before, &shape, (seconds / earlier).ln());
            }
        }
        match timed {
            Some((shape, _)) if shape.drafted > 0 => self.run += 1,
            _ if self.needs_plain_step() => (self.run, self.most_in_run) = (0, (2 * self.most_in_run).min(LONGEST_RUN)),
            Some(_) => self.run = 0,
            None => {}
        }
    }

    fn forget_a_little(&mut self) {
        let towards = |now: f32, prior: f32| now + FORGETTING * (prior - now);
        let now = costs(&self.settings);
        self.settings = with_costs(self.settings, from_fn(|index| towards(now[index], self.priors[index])));
        self.covariance =
            from_fn(|row| from_fn(|column| towards(self.covariance[row][column], prior_covariance(row, column))));
    }

    /// Moves the costs towards those at which the logarithm of the ratio of two steps' times is the `measured` one.
    fn fit(&mut self, before: &StepShape, after: &StepShape, measured: f32) {
        const NUDGE: f32 = 0.01;
        let now = costs(&self.settings);
        let expected = |costs| {
            let settings = with_costs(self.settings, costs);
            (after.time(&settings) / before.time(&settings)).ln()
        };
        let nudged = |which: usize| from_fn(|index| now[index] + if index == which { NUDGE } else { 0.0 });
        let slopes: [f32; COSTS] = from_fn(|index| (expected(nudged(index)) - expected(now)) / NUDGE);
        let gains = self.covariance.map(|row| dot(&row, &slopes));
        let variance = dot(&gains, &slopes) + NOISE * NOISE;
        let limit = MOST_DEVIATIONS * variance.sqrt();
        let surprise = (measured - expected(now)).clamp(-limit, limit);
        let fitted = from_fn(|index| (now[index] + gains[index] * surprise / variance).max(0.0));
        self.settings = with_costs(self.settings, fitted);
        self.covariance =
            from_fn(|row| from_fn(|column| self.covariance[row][column] - gains[row] * gains[column] / variance));
    }
}
