//! How a step of the self-test or of a trial came out.

use std::error::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Passed(String),
    Failed(String),
    /// The machine lacks something that it can serve without.
    Skipped(String),
}

pub type Fallible<T> = Result<T, Box<dyn Error>>;

/// A summary of what a step checked, or why it failed.
pub type StepResult = Fallible<String>;

impl From<StepResult> for Verdict {
    fn from(finding: StepResult) -> Self {
        finding.map_or_else(|error| Self::Failed(error.to_string()), Self::Passed)
    }
}

impl Verdict {
    /// As one line, for the step called `name`.
    pub fn line(&self, name: &str) -> String {
        let (word, words) = match self {
            Self::Passed(words) => ("ok", words),
            Self::Failed(words) => ("FAILED", words),
            Self::Skipped(words) => ("skipped", words),
        };
        format!("{word:<8}{name}: {}", words.replace('\n', " "))
    }

    /// The verdict on the step called `name`, if its [`Verdict::line`] is in `output`.
    pub fn find(output: &str, name: &str) -> Option<Self> {
        [Self::Failed, Self::Skipped, Self::Passed].into_iter().find_map(|kind| {
            let start = kind(String::new()).line(name);
            output.lines().find_map(|line| line.strip_prefix(&start)).map(|words| kind(words.into()))
        })
    }
}

#[derive(Default, PartialEq)]
pub struct Totals {
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
}

impl Totals {
    pub fn count(&mut self, verdict: &Verdict) {
        *match verdict {
            Verdict::Passed(_) => &mut self.passed,
            Verdict::Failed(_) => &mut self.failed,
            Verdict::Skipped(_) => &mut self.skipped,
        } += 1;
    }
}

impl std::fmt::Display for Totals {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}
