//! Grammars that fail, or whose masks are late.

use std::time::Duration;

use penstock_protocol::{Mask, Outcome, StepOutput, Token, TokenLogprob};
use penstock_scheduler::{Event, GrammarError, GrammarMatcher, MaskSource, Owner, Request, Search};

use crate::sim::{Sim, hash, limits, request};

/// A source of which some masks come only once they have been asked for a few times.
#[derive(Clone)]
struct Delayed {
    matcher: Box<dyn GrammarMatcher>,
    percent: u64,
    /// The length of the output that was last asked about, and how often.
    asked: (usize, u64),
    /// It is slow from a late mask until one that has no delay.
    is_slow: bool,
}

/// This `percent` of its masks are late.
pub fn delayed(matcher: impl GrammarMatcher + 'static, percent: u64) -> Box<dyn MaskSource> {
    Box::new(Delayed { matcher: Box::new(matcher), percent, asked: (0, 0), is_slow: false })
}

impl Delayed {
    fn has_mask(&mut self, output: &[Token]) -> bool {
        self.asked = (output.len(), if self.asked.0 == output.len() { self.asked.1 + 1 } else { 0 });
        let delay = if hash(output) % 100 < self.percent { 4 } else { 0 };
        self.is_slow &= delay > 0;
        self.asked.1 >= delay
    }
}

impl MaskSource for Delayed {
    fn fork(&self) -> Box<dyn MaskSource> {
        Box::new(self.clone())
    }

    fn is_slow(&self) -> bool {
        self.is_slow
    }

    fn is_ready(&mut self, output: &[Token]) -> bool {
        self.has_mask(output) || !self.is_slow
    }

    fn begin(&mut self, _: &[Token], _: &[Token]) {}

    fn take_masks(&mut self, output: &[Token], draft: &[Token]) -> Option<Result<Vec<Mask>, GrammarError>> {
        let has_mask = self.has_mask(output);
        self.is_slow |= !has_mask;
        has_mask.then(|| self.matcher.masks(output, draft))
    }

    fn forced(&mut self, output: &[Token], most: usize) -> Vec<Token> {
        self.matcher.forced(output, most)
    }
}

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
        Some(delayed(DeadEnd(2), 0)),
    );
    scheduler.submit(1, Owner::anonymous(1), request("cd", 9), Some(delayed(DeadEnd(2), 0)));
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

#[test]
fn a_late_mask_costs_one_preemption_and_no_other_stream_a_step() {
    for make in [Sim::new, Sim::overlapping] {
        let [mut prompt, mut late] = [make(limits(32)), make(limits(32))];
        late.mask_delays = 100;
        for sim in [&mut prompt, &mut late] {
            let (guided, plain) = (sim.submit_guided(request("abcde", 12), ""), sim.submit_unguided(request("xy", 12)));
            for _ in 0..12 {
                assert!(sim.step().iter().any(|(id, _)| *id == plain));
            }
            sim.finish();
            assert_eq!(sim.output(guided, 0).len(), 12);
        }
        assert_eq!(late.events, prompt.events);
        assert_eq!(late.scheduler.load().preemptions, 1);
    }
}
