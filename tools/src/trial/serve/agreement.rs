//! Whether two greedy replies come from the same model.
//!
//! Random weights leave near ties, so rounding soon sets two replies on different paths. They are compared by their
//! likeliest tokens' logprobs, at each position up to and including the first at which they part.

use std::collections::HashMap;
use std::fmt;

use penstock_protocol::{Precision, Token};

/// The tokens that are listed at each position.
pub const TOP: usize = 20;
/// Two lists that share fewer are unrelated.
const MIN_SHARED: usize = TOP / 4;

pub type Reply = Vec<Position>;

#[derive(Clone, Debug)]
pub struct Position {
    pub token: String,
    pub top: HashMap<String, f64>,
}

#[derive(Clone, Copy)]
pub struct Tolerance {
    /// A position's logprobs have a standard deviation of about 0.7.
    distance: f64,
    /// Whether only the median position is held to it.
    is_for_median: bool,
}

pub struct Agreement {
    /// Each position's distance, with its prompt's length and its place in the reply. The least comes first.
    distances: Vec<(f64, usize, usize)>,
    tolerance: Tolerance,
}

impl Tolerance {
    pub fn of(precision: Precision, is_mixture: bool) -> Self {
        match precision {
            Precision::Float32 => Self { distance: 5e-3, is_for_median: false },
            // Rounding sends some tokens to another expert, which moves their logprobs by far more than it does itself.
            Precision::Bfloat16 | Precision::Float16 => Self { distance: 0.1, is_for_median: is_mixture },
        }
    }
}

impl Position {
    /// The root mean square of the differences between the logprobs that both list.
    fn distance(&self, other: &Self) -> f64 {
        let squares = self.top.iter().filter_map(|(token, own)| Some((own - other.top.get(token)?).powi(2)));
        match squares.fold((0, 0.0), |(count, sum), square| (count + 1, sum + square)) {
            (..MIN_SHARED, _) => f64::INFINITY,
            (count, sum) => (sum / count as f64).sqrt(),
        }
    }
}

impl Agreement {
    /// `pairs` has each prompt with its two replies.
    pub fn of<'a>(pairs: impl Iterator<Item = ((&'a Vec<Token>, &'a Reply), &'a Reply)>, tolerance: Tolerance) -> Self {
        let mut distances = Vec::new();
        for ((prompt, one), other) in pairs {
            let alike = one.iter().zip(other).take_while(|(one, other)| one.token == other.token).count();
            let positions = one.iter().zip(other).take(alike + 1).enumerate();
            distances.extend(positions.map(|(place, (one, other))| (one.distance(other), prompt.len(), place)));
        }
        distances.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self { distances, tolerance }
    }

    fn median_and_worst(&self) -> [(f64, usize, usize); 2] {
        [self.distances.len() / 2, self.distances.len() - 1].map(|index| self.distances[index])
    }

    /// `sides` names the two replies in the error.
    pub fn require(&self, sides: &str) -> Result<(), String> {
        let ([median, worst], Tolerance { distance: most, is_for_median }) = (self.median_and_worst(), self.tolerance);
        match if is_for_median { median } else { worst } {
            (distance, ..) if distance <= most => Ok(()),
            (distance, length, place) => Err(format!(
                "token {place} after a prompt of {length} has other logprobs {sides}: off by {distance:.4}, where {most} is allowed"
            )),
        }
    }
}

impl fmt::Display for Agreement {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let ([(median, ..), (worst, length, _)], count) = (self.median_and_worst(), self.distances.len());
        write!(
            formatter,
            "{count} tokens, off by {median:.1e} in the median, and at most {worst:.1e} (prompt of {length})"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each position is given as its token, the first of the tokens that it lists, and what is added to their logprobs.
    fn reply(positions: &[(&str, usize, f64)]) -> Reply {
        let position = |&(token, first, shift): &(&str, usize, f64)| {
            let top = (first..first + TOP).map(|id| (id.to_string(), shift - id as f64 / 10.0)).collect();
            Position { token: token.into(), top }
        };
        positions.iter().map(position).collect()
    }

    fn against_the_plain_reply(other: &[(&str, usize, f64)], is_mixture: bool) -> Result<(), String> {
        let (prompt, plain, other) = (vec![0; 7], reply(&[("a", 0, 0.0); 3]), reply(other));
        let tolerance = Tolerance::of(Precision::Bfloat16, is_mixture);
        Agreement::of([((&prompt, &plain), &other)].into_iter(), tolerance).require("here")
    }

    #[test]
    fn replies_may_part_at_a_near_tie_but_not_at_other_logprobs() {
        assert_eq!(against_the_plain_reply(&[("a", 2, 0.01), ("b", 0, 0.02), ("c", 99, 5.0)], false), Ok(()));
        let error = against_the_plain_reply(&[("a", 0, 0.0), ("b", 0, 0.3), ("a", 0, 0.0)], false).unwrap_err();
        assert!(error.starts_with("token 1 after a prompt of 7") && error.contains("0.3000"), "{error}");
        assert!(against_the_plain_reply(&[("a", 16, 0.0); 3], false).unwrap_err().contains("inf"));
    }

    #[test]
    fn a_mixture_may_be_off_at_some_tokens_but_not_at_most() {
        assert_eq!(against_the_plain_reply(&[("a", 0, 0.0), ("a", 0, 0.3), ("a", 0, 0.0)], true), Ok(()));
        assert!(against_the_plain_reply(&[("a", 0, 0.3), ("a", 0, 0.3), ("a", 0, 0.0)], true).is_err());
    }
}
