//! Tracks one sequence's position in a grammar, and gives the token mask for its next step.

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::earley::Parser;
use parking_lot::Mutex;
use penstock_protocol::{Mask, Token};
use penstock_scheduler::{GrammarError, GrammarMatcher};

use super::build::{Compiled, memory_of};
use crate::budget::{Account, Held};
use crate::error::Error;

/// The parser keeps its items for each lexeme of the output, and a token may have several.
const ITEM_BYTES: usize = 32;

#[derive(Clone)]
pub(crate) struct TokenMatcher {
    matcher: Matcher,
    /// How many of the output's tokens it has passed. It starts after any that are forced, and no part of the text.
    passed: usize,
    /// The mask after those tokens, once it has been computed.
    mask: Option<Mask>,
    memory: Arc<Mutex<Memory>>,
}

/// What a matcher and its forks take from the budget.
struct Memory {
    /// It shares their lexer, and only serves to measure that.
    parser: Parser,
    items: usize,
    held: Held,
}

impl TokenMatcher {
    /// Makes one for an output whose first `unmatched` tokens are forced. It has a lexer of its own, so that an output
    /// which exhausts the lexer's limits fails alone.
    pub(crate) fn new(compiled: &Compiled, unmatched: usize, account: &Account) -> Result<Self, Error> {
        let (held, parser) = (account.hold(compiled.bytes)?, compiled.parser.deep_clone());
        let memory = Arc::new(Mutex::new(Memory { parser: parser.parser.clone(), items: 0, held }));
        let mask = Some(compiled.first_mask.clone());
        Ok(Self { matcher: Matcher::new(Ok(parser)), passed: unmatched, mask, memory })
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
            None => self.compute_mask()?,
        };
        Ok(self.mask.insert(mask).clone())
    }

    fn compute_mask(&mut self) -> Result<Mask, GrammarError> {
        let mask = self.matcher.compute_mask_or_eos().map_err(|error| cause(&error))?;
        let Memory { parser, items, held } = &mut *self.memory.lock();
        *items += self.matcher.last_step_stats().map_or(0, |stats| stats.all_items / stats.rows.max(1));
        held.resize(memory_of(parser) + ITEM_BYTES * *items).or(Err(GrammarError::OutOfMemory))?;
        Ok(mask.as_slice().into())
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
