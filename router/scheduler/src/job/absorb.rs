//! What a step's outcomes do to a job.

use std::mem::take;
use std::ops::Range;

use penstock_protocol::{Outcome, Sampled, StepFailure, Token};

use super::{Goal, Job, Start};
use crate::beams::Next;
use crate::kv_cache::KvCacheManager;
use crate::outcomes::Outcomes;
use crate::sequence::Sequence;
use crate::speculation::{AcceptanceStats, DraftState};
use crate::{Event, Failure};

impl Job {
    /// Takes its outcomes of `step`, and adds the jobs that go on in its place to `running`.
    pub(crate) fn absorb(
        mut self,
        step: u64,
        outcomes: &mut Outcomes,
        stats: &mut AcceptanceStats,
        kv: &mut KvCacheManager,
        running: &mut Vec<Job>,
        emit: &mut dyn FnMut(Event),
    ) {
        if let Start::Admitted { cached_tokens } = self.start {
            emit(Event::Started { cached_tokens });
            self.start = Start::Reported;
        }
        let goes_on = match self.drafting.in_flight.is_some() {
            true => self.absorb_draft(outcomes, stats, kv, emit),
            false => match self.gather(step, outcomes, kv) {
                Ok(()) => self.arrived.len() < self.sequences.len() || self.advance(kv, running, emit),
                Err(cause) => {
                    emit(Event::Failed(cause.into()));
                    false
                }
            },
        };
        if goes_on { running.push(self) } else { self.release(kv) }
    }

    fn gather(&mut self, step: u64, outcomes: &mut Outcomes, kv: &mut KvCacheManager) -> Result<(), StepFailure> {
        for sequence in &mut self.sequences {
            sequence.free_behind_windows(kv);
            if let Some(mut outcome) = sequence.id.and_then(|id| outcomes.take(id)).transpose()? {
                self.prompt_logprobs.iter_mut().for_each(|scores| scores.append(&mut outcome.prompt_logprobs));
                self.arrived.extend(sequence.is_answered_by(step).then_some(outcome));
            }
        }
        Ok(())
    }

    /// Acts on the outcomes of all its sequences, and returns whether it goes on as it is.
    fn advance(&mut self, kv: &mut KvCacheManager, running: &mut Vec<Job>, emit: &mut dyn FnMut(Event)) -> bool {
        if let Some(scores) = self.prompt_logprobs.take() {
            emit(Event::PromptLogprobs(scores));
            if self.request.sampling.alignment.is_some() {
                emit(Event::Aligned(take(&mut self.arrived[0].aligned)));
            }
        }
        let search = match &mut self.goal {
            Goal::Beams(search) => search,
            Goal::Choices(choices) => {
                let (choices, outcome) = (choices.clone(), self.arrived.remove(0));
                if choices.len() == 1 {
                    return self.take_sample(choices.start, outcome, kv, emit);
                }
                self.branch(choices, &outcome, kv, running, emit);
                return false;
            }
        };
        let round = search.advance(&self.request, &self.arrived);
        self.arrived.clear();
        let last = round.settled.len().wrapping_sub(1);
        for (index, sampled) in round.settled.into_iter().enumerate() {
            let finish = if let Next::Done(finish) = round.next { Some(finish) } else { None };
            emit(Event::Token { choice: 0, sampled, finish: finish.filter(|_| index == last) });
        }
        match &round.next {
            Next::Beams(beams) => self.sequences = fork_children(take(&mut self.sequences), beams, kv),
            Next::Done(_) => {}
            Next::NoBeamLeft => emit(Event::Failed(Failure::NoBeamLeft)),
        }
        matches!(round.next, Next::Beams(_))
    }

    /// Reports the token that follows the known ones, and returns it unless it ends the choice.
    pub(super) fn report(&self, choice: u32, sampled: Sampled, emit: &mut dyn FnMut(Event)) -> Option<Token> {
        let token = sampled.chosen.token;
        let finish = self.request.finish(token, self.output_len() + 1);
        emit(Event::Token { choice, sampled, finish });
        finish.is_none().then_some(token)
    }

    /// Takes the sampled token of a job that has one choice, and returns whether the job goes on.
    pub(super) fn take_sample(
        &mut self,
        choice: u32,
        outcome: Outcome,
        kv: &mut KvCacheManager,
        emit: &mut dyn FnMut(Event),
    ) -> bool {
        let token = self.report(choice, Sampled { chosen: outcome.next[0], top: outcome.top }, emit);
        token.map(|token| self.sequences[0].append_token(kv, token)).is_some()
    }

    /// Reports each choice's token, and makes a job of each choice that goes on.
    fn branch(
        &mut self,
        choices: Range<u32>,
        outcome: &Outcome,
        kv: &mut KvCacheManager,
        running: &mut Vec<Job>,
        emit: &mut dyn FnMut(Event),
    ) {
        let (mut going_on, mut children) = (Vec::new(), Vec::new());
        for (choice, &chosen) in choices.zip(&outcome.next) {
            if let Some(token) = self.report(choice, Sampled { chosen, top: outcome.top.clone() }, emit) {
                going_on.push(choice);
                children.push((0, token));
            }
        }
        for (choice, sequence) in going_on.into_iter().zip(fork_children(take(&mut self.sequences), &children, kv)) {
            self.source_table.iter().for_each(|&block| kv.pool.retain(block));
            running.push(Job {
                request: self.request.clone(),
                source_table: self.source_table.clone(),
                images: self.images.clone(),
                sequences: vec![sequence],
                goal: Goal::Choices(choice..choice + 1),
                arrived: Vec::new(),
                prompt_logprobs: None,
                drafting: DraftState::default(),
                chunk: None,
                ..*self
            });
        }
    }
}

/// The sequences that continue `parents`, each given as a parent's index and a token. A parent is reused for its
/// last child, and stops if it has none.
fn fork_children(parents: Vec<Sequence>, children: &[(usize, Token)], kv: &mut KvCacheManager) -> Vec<Sequence> {
    let mut parents: Vec<Option<Sequence>> = parents.into_iter().map(Some).collect();
    let mut sequences = Vec::new();
    for (index, &(parent, token)) in children.iter().enumerate() {
        let is_last = children[index + 1..].iter().all(|&(other, _)| other != parent);
        let child = if is_last { parents[parent].take() } else { parents[parent].as_ref().map(|it| it.fork(kv)) };
        sequences.extend(child.map(|mut child| {
            child.append_token(kv, token);
            child
        }));
    }
    parents.iter_mut().flatten().for_each(|childless| childless.stop(kv));
    sequences
}
