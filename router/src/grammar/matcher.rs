//! Tracks one sequence's position in a grammar, and gives the token mask for its next step.

use llguidance::Matcher;
use penstock_protocol::{Mask, Token};
use penstock_scheduler::{GrammarError, GrammarMatcher};

#[derive(Clone)]
pub(crate) struct TokenMatcher {
    matcher: Matcher,
    /// How many of the output's tokens it has passed. It starts after any that are forced, and no part of the text.
    passed: usize,
    /// The mask after those tokens, once it has been computed.
    mask: Option<Mask>,
}

impl TokenMatcher {
    pub(super) fn new(matcher: Matcher, passed: usize) -> Self {
        Self { matcher, passed, mask: None }
    }

    /// Passes the `new` tokens, and returns the mask after them.
    fn advance(&mut self, new: &[Token]) -> Result<Mask, GrammarError> {
        if !new.is_empty() {
            self.mask = None;
            self.matcher.consume_tokens(new).map_err(|error| cause(&error))?;
            self.passed += new.len();
        }
        let mask = match self.mask.take() {
            Some(mask) => mask,
            None => self.matcher.compute_mask_or_eos().map_err(|error| cause(&error))?.as_slice().into(),
        };
        Ok(self.mask.insert(mask).clone())
    }

    /// The longest token of `mask`, if all the others are beginnings of it, so that they leave no choice of text.
    fn forced_by(&self, mask: &[u32]) -> Option<Token> {
        let vocabulary = self.matcher.tok_env().ok()?;
        let text = |token: Token| vocabulary.tok_trie().token(token);
        let words = (0..).step_by(32).zip(mask).filter(|&(_, &word)| word != 0);
        let mut allowed =
            words.flat_map(|(first, word)| (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| first + bit));
        let first = allowed.next()?;
        allowed.try_fold(first, |longest, token| match text(token).starts_with(text(longest)) {
            true => Some(token),
            false => text(longest).starts_with(text(token)).then_some(longest),
        })
    }
}

impl GrammarMatcher for TokenMatcher {
    fn fork(&self) -> Box<dyn GrammarMatcher> {
        Box::new(self.clone())
    }

    fn allowed(&mut self, output: &[Token]) -> Result<Mask, GrammarError> {
        self.advance(output.get(self.passed..).unwrap_or_default())
    }

    // llguidance can list the forced bytes, but with no limit on their number, which `a{999999999}` would exploit.
    fn forced(&mut self, output: &[Token], most: usize) -> Vec<Token> {
        let Some(first) = self.allowed(output).ok().and_then(|mask| self.forced_by(&mask)) else { return Vec::new() };
        let (mut ahead, mut tokens) = (self.clone(), vec![first]);
        while tokens.len() < most
            && let Some(next) = ahead.advance(&tokens[tokens.len() - 1..]).ok().and_then(|mask| self.forced_by(&mask))
        {
            tokens.push(next);
        }
        tokens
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
