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
