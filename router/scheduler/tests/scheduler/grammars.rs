//! Grammars that fail.

use std::time::Duration;

use penstock_protocol::{Mask, Outcome, StepOutput, Token, TokenLogprob};
use penstock_scheduler::{Event, GrammarError, GrammarMatcher, Owner, Request, Search};

use crate::sim::{Sim, limits, request};

/// A grammar that allows nothing after this token.
struct DeadEnd(Token);

impl GrammarMatcher for DeadEnd {
    fn fork(&self) -> Box<dyn GrammarMatcher> {
        Box::new(Self(self.0))
    }

    fn allowed(&mut self, output: &[Token]) -> Result<Mask, GrammarError> {
        if output.contains(&self.0) { Err(GrammarError::NoTokenAllowed) } else { Ok(output.into()) }
    }

    fn forced(&mut self, _: &[Token], _: usize) -> Vec<Token> {
        Vec::new()
    }
}

#[test]
fn a_grammar_that_fails_in_one_choice_ends_its_request_and_the_next_still_gets_its_mask() {
    let mut scheduler = Sim::new(limits(16)).scheduler;
    scheduler.submit(
        0,
        Owner::anonymous(0),
        Request { search: Search::Choices(2), ..request("ab", 9) },
        Some(Box::new(DeadEnd(2))),
    );
    scheduler.submit(1, Owner::anonymous(1), request("cd", 9), Some(Box::new(DeadEnd(2))));
    let first = scheduler.plan().unwrap();
    // Each first choice samples token 1, and a second samples token 2.
    let next = [1, 2].map(|token| TokenLogprob { token, logprob: 0.0 });
    let outcomes =
        first.entries.iter().map(|it| (it.sequence, Ok(Outcome { next: next.into(), ..Outcome::default() })));
    scheduler.absorb(StepOutput { number: first.number, outcomes: outcomes.collect() }, Duration::ZERO);

    let (second, mut events) = (scheduler.plan().unwrap(), Vec::new());
    assert!(scheduler.masks(Vec::new(), &mut events).contains_key(&second.entries[2].sequence));
    assert_eq!(events, [(0, Event::Failed(GrammarError::NoTokenAllowed.into()))]);
    assert_eq!(scheduler.load().running, 1);
}
