//! Tracks one sequence's position in a grammar, and gives the token mask for its next step.

use llguidance::Matcher;
use penstock_protocol::{Mask, Token};
use penstock_scheduler::{GrammarError, GrammarMatcher};

pub(crate) struct TokenMatcher {
    pub(super) matcher: Matcher,
    /// How many of the output's tokens it has passed. It starts after any that are forced, and no part of the text.
    pub(super) passed: usize,
}

impl GrammarMatcher for TokenMatcher {
    fn fork(&self) -> Box<dyn GrammarMatcher> {
        Box::new(Self { matcher: self.matcher.clone(), passed: self.passed })
    }

    fn allowed(&mut self, output: &[Token]) -> Result<Mask, GrammarError> {
        if let Some(new @ [_, ..]) = output.get(self.passed..) {
            self.matcher.consume_tokens(new).map_err(|error| cause(&error))?;
            self.passed = output.len();
        }
        Ok(self.matcher.compute_mask_or_eos().map_err(|error| cause(&error))?.as_slice().into())
    }
}

/// Only the first line of the error is kept: the others quote the output, which must stay out of the log.
fn cause(error: &impl ToString) -> GrammarError {
    let error = error.to_string();
    match error.lines().next().unwrap_or_default() {
        "NoExtensionBias" => GrammarError::NoTokenAllowed,
        first => GrammarError::Parser(first.split('"').next().unwrap_or_default().into()),
    }
}
