//! The error that ends a start.

use serde::{Deserialize, Serialize};

/// Lines of causes that a joined error keeps.
const CAUSES_SHOWN: usize = 12;

/// Why the server cannot start, and what its user can do about it. Each may have several lines.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{cause}\n{remedy}")]
pub struct LoadError {
    pub cause: String,
    pub remedy: String,
}

impl LoadError {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }

    /// Fails with all of `errors` at once, if there are any. No line is said twice.
    pub fn all(errors: impl IntoIterator<Item = LoadError>) -> Result<(), LoadError> {
        let errors: Vec<LoadError> = errors.into_iter().collect();
        let distinct = |field: fn(&LoadError) -> &str| {
            let mut seen = std::collections::HashSet::new();
            errors.iter().flat_map(|error| field(error).lines()).filter(|line| seen.insert(*line)).collect::<Vec<_>>()
        };
        let (mut causes, remedies) = (distinct(|error| &error.cause), distinct(|error| &error.remedy));
        let more = format!("and {} more faults", causes.len().saturating_sub(CAUSES_SHOWN));
        if causes.len() > CAUSES_SHOWN + 1 {
            causes.splice(CAUSES_SHOWN.., [more.as_str()]);
        }
        if causes.is_empty() { Ok(()) } else { Err(Self::new(causes.join("\n"), remedies.join("\n"))) }
    }

    /// Both values, or the faults of both.
    pub fn both<A, B>(first: Result<A, LoadError>, second: Result<B, LoadError>) -> Result<(A, B), LoadError> {
        Self::all([first.as_ref().err(), second.as_ref().err()].into_iter().flatten().cloned())?;
        Ok((first?, second?))
    }
}
