//! Runs cases on the back ends under test, and compares their outputs with the reference's.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::values::Output;
use crate::reference::Reference;
use crate::{Backend, Result};

/// A back end under test. Each case runs whole on `backend`, then in other batches on `again`.
pub struct Subject<'a, B> {
    pub backend: &'a B,
    pub again: &'a B,
    /// Whether a row must come out the same both times, to the last bit.
    pub invariant: bool,
}

/// The summary of a check that passed, or the first case that failed and how.
pub type Verdict = std::result::Result<Passed, String>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Passed {
    pub cases: usize,
    /// The largest error, as a share of its tolerance.
    pub worst: f32,
}

pub(super) trait Case: Debug {
    /// A value `x` may be off by this much times `1 + |x|`.
    fn tolerance(&self) -> f32;

    fn run<B: Backend>(&self, backend: &B) -> Result<Output>;

    /// Runs the same rows in other batches, if the case can, to check batch invariance.
    fn run_rebatched<B: Backend>(&self, _backend: &B) -> Option<Result<Output>> {
        None
    }

    fn expected(&self) -> Result<Output> {
        self.run(&Reference)
    }
}

pub(super) fn run_cases<B: Backend, C: Case>(subjects: &[Subject<B>], cases: impl Iterator<Item = C>) -> Vec<Verdict> {
    let mut verdicts = vec![Ok(Passed::default()); subjects.len()];
    for (index, case) in cases.enumerate() {
        let expected = case.expected().map_err(|error| format!("the reference failed: {error}"));
        for (subject, verdict) in subjects.iter().zip(&mut verdicts) {
            let Ok(Passed { cases, worst }) = *verdict else { continue };
            // A back end panics on operands that it takes to be a bug, which counts as a failure too.
            let attempt = AssertUnwindSafe(|| subject.try_case(&case, expected.as_ref()?));
            *verdict = match catch_unwind(attempt).unwrap_or_else(|_| Err("the back end panicked".into())) {
                Ok(error) => Ok(Passed { cases: cases + 1, worst: worst.max(error) }),
                Err(fault) => Err(format!("{fault}, in case {index}: {case:?}")),
            };
        }
    }
    verdicts
}

impl<B: Backend> Subject<'_, B> {
    /// The largest error, as a share of the tolerance.
    fn try_case(&self, case: &impl Case, expected: &Output) -> std::result::Result<f32, String> {
        let whole = case.run(self.backend).map_err(|error| error.to_string())?;
        let error = whole.compare(expected, case.tolerance())?;
        let Some(apart) = case.run_rebatched(self.again) else { return Ok(error) };
        let apart = apart.map_err(|error| error.to_string())?;
        let other_error = match self.invariant {
            true => apart.compare(&whole, 0.0).map_err(|fault| format!("a row changed with its batch: {fault}")),
            false => apart.compare(expected, case.tolerance()).map_err(|fault| format!("in other batches, {fault}")),
        };
        Ok(error.max(other_error?))
    }
}
