//! Beam search, decision for decision as in transformers.

use penstock_protocol::{Outcome, Sampled, Token, TokenLogprob};

use crate::{Beams, EarlyStopping, Finish, Request};

pub(crate) struct BeamSearch {
    settings: Beams,
    live: Vec<Hypothesis>,
    /// These are sorted best first, and their scores include the length penalty.
    finished: Vec<(Hypothesis, Finish)>,
    length: usize,
}

#[derive(Clone, Default)]
struct Hypothesis {
    score: f32,
    /// The tokens that have not been reported yet.
    tail: Vec<Sampled>,
}

pub(crate) struct Round {
    /// Tokens that are in the result whatever happens next.
    pub(crate) settled: Vec<Sampled>,
    pub(crate) next: Next,
}

pub(crate) enum Next {
    /// Each live beam's parent and newest token.
    Beams(Vec<(usize, Token)>),
    /// The last settled token ends the result.
    Done(Finish),
    /// Every continuation is banned, and no output has ended.
    NoBeamLeft,
}

impl BeamSearch {
    /// The search starts from one beam. Transformers starts from `width` copies and gives all but one a hopeless score,
    /// which comes to the same.
    pub(crate) fn new(settings: Beams) -> Self {
        Self { settings, live: vec![Hypothesis::default()], finished: Vec::new(), length: 0 }
    }

    pub(crate) fn width(&self) -> usize {
        self.settings.width
    }

    /// How many candidates to ask of each beam: enough that `width` go on even if every beam's best candidates are the end tokens.
    pub(crate) fn candidates(&self, request: &Request) -> usize {
        (1 + request.end_tokens.len()).max(2) * self.settings.width
    }

    /// `outcomes` has the candidates of each live beam.
    pub(crate) fn advance(&mut self, request: &Request, outcomes: &[Outcome]) -> Round {
        let width = self.settings.width;
        self.length += 1;
        let mut candidates: Vec<(f32, usize, TokenLogprob)> = Vec::new();
        for (parent, (beam, outcome)) in self.live.iter().zip(outcomes).enumerate() {
            candidates.extend(outcome.next.iter().map(|next| (beam.score + next.logprob, parent, *next)));
        }
        candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
        candidates.truncate(self.candidates(request));

        let (mut live, mut next) = (Vec::new(), Vec::new());
        for (rank, (score, parent, chosen)) in candidates.into_iter().enumerate() {
            let extended = |score: f32| {
                let newest = Sampled { chosen, top: outcomes[parent].top.clone() };
                Hypothesis { score, tail: self.live[parent].tail.iter().cloned().chain([newest]).collect() }
            };
            match request.finish(chosen.token, self.length) {
                Some(finish) if rank < width => {
                    self.finished.push((extended(self.penalized_score(score, self.length)), finish))
                }
                None if live.len() < width => {
                    live.push(extended(score));
                    next.push((parent, chosen.token));
                }
                _ => {}
            }
        }
        self.finished.sort_by(|a, b| b.0.score.total_cmp(&a.0.score));
        self.finished.truncate(width);
        self.live = live;

        if !self.is_decided(request) {
            return Round { settled: self.settle(), next: Next::Beams(next) };
        }
        match self.finished.drain(..).next() {
            Some((best, finish)) => Round { settled: best.tail, next: Next::Done(finish) },
            None => Round { settled: Vec::new(), next: Next::NoBeamLeft },
        }
    }

    fn penalized_score(&self, logprob: f32, length: usize) -> f32 {
        logprob / (length as f64).powf(f64::from(self.settings.length_penalty)) as f32
    }

    fn is_decided(&self, request: &Request) -> bool {
        let Some(best_live) = self.live.first() else { return true };
        let Some((worst_finished, _)) = self.finished.get(self.settings.width - 1) else { return false };
        let length = match self.settings.early_stopping {
            EarlyStopping::AtOnce => return true,
            EarlyStopping::WhenImpossible if self.settings.length_penalty > 0.0 => request.max_new_tokens,
            EarlyStopping::WhenImpossible | EarlyStopping::WhenUnlikely => self.length,
        };
        self.penalized_score(best_live.score, length) <= worst_finished.score
    }

    /// Takes out the tokens that every hypothesis begins with, so that they can be streamed. A finished hypothesis keeps
    /// its last token, since no live one has it.
    fn settle(&mut self) -> Vec<Sampled> {
        let mut all: Vec<_> = self.live.iter_mut().chain(self.finished.iter_mut().map(|(done, _)| done)).collect();
        let first = &all[0].tail;
        let shared = |other: &[Sampled]| first.iter().zip(other).take_while(|(a, b)| a.chosen == b.chosen).count();
        let common = all.iter().map(|other| shared(&other.tail)).min().unwrap_or(0);
        let settled = first[..common].to_vec();
        all.iter_mut().for_each(|hypothesis| drop(hypothesis.tail.drain(..common)));
        settled
    }
}

/// The expected values are worked out by hand from the rules of transformers' `_beam_search`.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::EarlyStopping::{AtOnce, WhenImpossible, WhenUnlikely};
    use crate::Search;

    /// The tokens that may follow each output, with their logprobs. A token is a letter, and `.` is the end token.
    type Model<'a> = [(&'a str, &'a [(char, f32)])];

    fn request(settings: Beams, max_new_tokens: usize) -> Request {
        Request {
            source: Vec::new(),
            prompt: vec![0],
            max_new_tokens,
            end_tokens: vec!['.'.into()],
            sampling: Default::default(),
            search: Search::Beams(settings),
            score_prompt: false,
            cache_salt: None,
            images: Vec::new(),
            audio: None,
            adapter: None,
        }
    }

    /// The text that each round of a search with two beams settles.
    fn rounds(model: &Model, length_penalty: f32, early_stopping: EarlyStopping, max_new_tokens: usize) -> Vec<String> {
        let settings = Beams { width: 2, length_penalty, early_stopping };
        let (mut search, request) = (BeamSearch::new(settings), request(settings, max_new_tokens));
        let letter = |token: Token| char::from(token as u8);
        let outcome = |output: &String| {
            let next = model.iter().filter(|(known, _)| known == output).flat_map(|(_, next)| *next);
            let next = next.map(|&(token, logprob)| TokenLogprob { token: token.into(), logprob });
            Outcome { next: next.collect(), ..Outcome::default() }
        };
        let (mut outputs, mut settled) = (vec![String::new()], Vec::new());
        loop {
            let round = search.advance(&request, &Vec::from_iter(outputs.iter().map(outcome)));
            settled.push(round.settled.iter().map(|it| letter(it.chosen.token)).collect());
            let Next::Beams(beams) = round.next else { return settled };
            assert!(settled.len() < max_new_tokens, "the search never ends");
            outputs = beams.iter().map(|&(parent, token)| format!("{}{}", outputs[parent], letter(token))).collect();
        }
    }

    #[test]
    fn the_two_beams_with_the_best_sums_of_logprobs_go_on() {
        // "bd" has -3 and "ad" has -3.5. "cd" would have -2.5, but "c" was only third.
        let model: &Model = &[
            ("", &[('a', -1.0), ('b', -2.0), ('c', -2.5)]),
            ("a", &[('d', -2.5), ('e', -3.0)]),
            ("b", &[('d', -1.0)]),
            ("c", &[('d', 0.0)]),
        ];
        assert_eq!(rounds(model, 1.0, WhenUnlikely, 2), ["", "bd"]);
    }

    #[test]
    fn a_finished_score_is_divided_by_its_length_to_the_power_of_the_penalty() {
        // "." has -1. "a." has -1.5, which is -1.06 with a penalty of 0.5, and -0.99 with one of 0.6.
        let model: &Model = &[("", &[('a', -0.5), ('.', -1.0)]), ("a", &[('.', -1.0)])];
        let outputs = [0.0, 0.5, 0.6, 1.0].map(|penalty| rounds(model, penalty, WhenUnlikely, 9).concat());
        assert_eq!(outputs, [".", ".", "a.", "a."]);
    }

    #[test]
    fn an_end_token_counts_only_among_the_two_best_candidates() {
        let model: &Model = &[("", &[('a', -1.0), ('b', -1.5), ('.', -2.0)]), ("a", &[('c', -9.0)])];
        assert_eq!(rounds(model, 1.0, WhenUnlikely, 2), ["", "ac"]);
    }

    #[test]
    fn each_kind_of_early_stopping_holds_the_best_live_beam_against_the_worst_finished_one() {
        // After two rounds "." has -1 and "a." has -2.5, and "aa" is live with the given sum.
        let search = |sum: f32, penalty, early_stopping| {
            let model: &Model =
                &[("", &[('.', -1.0), ('a', -1.25)]), ("a", &[('.', -1.25), ('a', sum + 1.25)]), ("aa", &[('.', 0.0)])];
            let rounds = rounds(model, penalty, early_stopping, 4);
            format!("{} in {}", rounds.concat(), rounds.len())
        };
        let kinds = |sum, penalty| [AtOnce, WhenUnlikely, WhenImpossible].map(|kind| search(sum, penalty, kind));
        // The score to beat is -1.25. The sum is divided by the present length of 2, or by the longest of 4.
        assert_eq!(kinds(-2.25, 1.0), [". in 2", "aa. in 3", "aa. in 3"]);
        assert_eq!(kinds(-2.75, 1.0), [". in 2", ". in 2", "aa. in 3"]);
        assert_eq!(kinds(-5.5, 1.0), [". in 2"; 3]);
        // With a negative penalty the score to beat is -5, and a beam is at its best at its present length.
        assert_eq!(kinds(-2.25, -1.0), [". in 2", ". in 3", ". in 3"]);
        assert_eq!(kinds(-2.75, -1.0), [". in 2"; 3]);
    }

    #[test]
    fn a_token_is_streamed_once_every_live_and_finished_hypothesis_has_it() {
        let model: &Model = &[
            ("", &[('a', -1.0), ('b', -2.0)]),
            ("a", &[('c', -1.0), ('.', -8.0)]),
            ("ac", &[('d', -1.0)]),
            ("acd", &[('e', -1.0)]),
        ];
        assert_eq!(rounds(model, 1.0, WhenUnlikely, 4), ["", "a", "", "cde"]);
    }

    #[test]
    fn each_end_token_asks_for_as_many_more_candidates_as_there_are_beams() {
        let settings = Beams { width: 3, length_penalty: 1.0, early_stopping: AtOnce };
        let candidates = |ends: Token| {
            BeamSearch::new(settings).candidates(&Request { end_tokens: (0..ends).collect(), ..request(settings, 9) })
        };
        assert_eq!([0, 1, 2, 3].map(candidates), [6, 6, 9, 12]);
    }
}
