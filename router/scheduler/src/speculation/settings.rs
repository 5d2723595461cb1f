//! The settings of speculative decoding, and the cost model that sizes its drafts.

/// A step with this many rows is compute-bound, so a draft token costs as much as a real one.
pub(crate) const COMPUTE_BOUND_ROWS: usize = 16;
/// Up to this many rows, a step is bound by reading the weights.
const MEMORY_BOUND_ROWS: usize = 4;

/// Costs are shares of the time of a step with one row. The default drafts nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Speculation {
    /// The longest draft, up to [`Speculation::MOST_TOKENS`].
    pub tokens: usize,
    /// Whether n-grams may be taken from the source, which needs the encoder and the decoder to share a vocabulary.
    pub from_source: bool,
    /// The cost of each of a step's second to fourth rows.
    pub early_row_cost: f32,
    /// What the second row costs beyond that, since one row may have kernels of its own.
    pub second_row_extra: f32,
    /// The cost of each row after the fourth.
    pub row_cost: f32,
    /// What each token of context adds to a step's first row, which reads its keys, and to each further row.
    pub key_costs: [f32; 2],
    /// The cost of a step of the draft model, if there is one.
    pub model_cost: Option<f32>,
    /// Whether that is a draft head, which has always read all tokens but the newest.
    pub model_is_head: bool,
    /// Whether the costs of rows and of the draft model are only first estimates, which the steps' times correct.
    pub learns_costs: bool,
}

impl Speculation {
    pub const MOST_TOKENS: usize = 32;

    /// The most rows in a step that has drafts.
    pub fn most_rows(&self) -> usize {
        if self.tokens == 0 { 0 } else { (COMPUTE_BOUND_ROWS - 1) * (1 + self.tokens) }
    }

    /// The same settings, with the costs as shares of a step whose rows attend to this many tokens.
    pub(crate) fn at_length(&self, length: usize) -> Self {
        let [first, further] = self.key_costs.map(|cost| cost * length as f32);
        let [early_row_cost, row_cost] =
            [self.early_row_cost, self.row_cost].map(|cost| (cost + further) / (1.0 + first));
        Self { early_row_cost, row_cost, second_row_extra: self.second_row_extra / (1.0 + first), ..*self }
    }

    pub(super) fn step_cost(&self, rows: usize) -> f32 {
        let (early, later) = (rows.clamp(1, MEMORY_BOUND_ROWS) - 1, rows.saturating_sub(MEMORY_BOUND_ROWS));
        let second = if rows > 1 { self.second_row_extra } else { 0.0 };
        1.0 + second + early as f32 * self.early_row_cost + later as f32 * self.row_cost
    }

    /// The cost of so many `rounds` of the draft model, each of which adds a token to the drafts of so many
    /// `sequences`.
    pub(super) fn drafting_cost(&self, rounds: usize, sequences: usize) -> f32 {
        rounds as f32 * self.model_cost.unwrap_or(0.0) * self.step_cost(sequences)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_a_long_context_a_row_costs_what_its_attention_does() {
        let short =
            Speculation { early_row_cost: 0.125, key_costs: [1.0 / 1024.0, 0.5 / 1024.0], ..Speculation::default() };
        assert_eq!([0, 1024].map(|length| short.at_length(length).step_cost(2)), [1.125, 1.3125]);
        assert_eq!(Speculation { row_cost: 0.25, ..short }.at_length(1024).row_cost, 0.375);
    }

    #[test]
    fn rows_after_the_fourth_have_their_own_cost() {
        let settings = Speculation { early_row_cost: 0.125, row_cost: 0.5, ..Speculation::default() };
        assert_eq!([0, 1, 4, 7].map(|rows| settings.step_cost(rows)), [1.0, 1.0, 1.375, 2.875]);
    }

    #[test]
    fn the_largest_step_with_drafts_has_fifteen_sequences_with_a_whole_draft_each() {
        assert_eq!([0, 1, 7].map(|tokens| Speculation { tokens, ..Speculation::default() }.most_rows()), [0, 30, 120]);
    }
}
