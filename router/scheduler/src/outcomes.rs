//! A step's outcomes, for each sequence to take its own.

use std::collections::HashMap;

use penstock_protocol::{Outcome, SequenceId, StepFailure};

type Answer = Result<Outcome, StepFailure>;

/// Outcomes mostly come in the order in which they are taken, so few of them have to go through the map.
pub(crate) struct Outcomes {
    in_order: std::vec::IntoIter<(SequenceId, Answer)>,
    passed_over: HashMap<SequenceId, Answer>,
}

impl Outcomes {
    pub(crate) fn new(outcomes: Vec<(SequenceId, Answer)>) -> Self {
        Self { in_order: outcomes.into_iter(), passed_over: HashMap::new() }
    }

    pub(crate) fn take(&mut self, sequence: SequenceId) -> Option<Answer> {
        if let Some(answer) = (!self.passed_over.is_empty()).then(|| self.passed_over.remove(&sequence)).flatten() {
            return Some(answer);
        }
        for (other, answer) in self.in_order.by_ref() {
            if other == sequence {
                return Some(answer);
            }
            self.passed_over.insert(other, answer);
        }
        None
    }
}
