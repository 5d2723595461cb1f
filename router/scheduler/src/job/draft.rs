//! A job's part in speculative decoding: what it proposes, and what it does with the verified draft.

use penstock_protocol::{Draft, Step, Token, Want};

use super::{Goal, Job};
use crate::Event;
use crate::kv_cache::KvCacheManager;
use crate::outcomes::Outcomes;
use crate::sequence::Sequence;
use crate::speculation::{AcceptanceStats, DraftState, ModelEstimate, NgramProposer, Proposal, Proposer, Speculation};

/// An output is expected to double in length, and to grow by at least this many tokens.
const USUAL_OUTPUT: usize = 128;

impl Job {
    /// The job's one choice, if the job takes drafts and has computed all its tokens.
    fn drafted_choice(&self) -> Option<u32> {
        let (Goal::Choices(choices), sequence) = (&self.goal, &self.sequences[0]) else { return None };
        let takes_drafts = choices.len() == 1 && !self.drafting.has_failed;
        (takes_drafts && sequence.uncomputed() == 0).then_some(choices.start)
    }

    /// The longest draft, up to `most`, whose every row plain decoding would compute in the same way.
    fn draft_room(&self, most: usize, kv: &KvCacheManager) -> usize {
        let (request, output) = (&self.request, self.output_len());
        let before_forced = request.sampling.forced.iter().filter_map(|(index, _)| index.checked_sub(output));
        let room = before_forced.fold(request.max_new_tokens - output, usize::min).saturating_sub(1).min(most);
        let (prompt, len) = (request.prompt.len(), self.sequences[0].tokens.len());
        let keeps_rope_length =
            |count: &usize| kv.layout.rope_length.is_none_or(|it| it.of(prompt, len + count) == self.rope_length);
        (1..=room).take_while(keeps_rope_length).count()
    }

    fn may_ask_model(&self) -> bool {
        self.sequences[0].tokens.len() >= self.drafting.model_resumes_at
    }

    fn ngrams(&mut self, settings: &Speculation) -> &NgramProposer {
        let source: &[Token] = if settings.from_source { &self.request.source } else { &[] };
        let ngrams =
            self.drafting.ngrams.get_or_insert_with(|| Box::new(NgramProposer::new(source, &self.request.prompt)));
        ngrams.follow(&self.sequences[0].known()[self.request.prompt.len()..]);
        ngrams
    }

    /// The chance that a draft's first token would be accepted, if the draft followed the token that is in flight.
    pub(crate) fn next_draft_chance(&mut self, settings: &Speculation) -> f32 {
        match self.drafted_choice() {
            None => 0.0,
            Some(_) if settings.model_cost.is_some() && self.may_ask_model() => 1.0,
            Some(_) => self.ngrams(settings).guesses().nth(1).map_or(0.0, |(_, chance)| chance),
        }
    }

    /// What it could draft in the step that is being planned. The first token gets no draft, which would add to the TTFT.
    pub(crate) fn propose(
        &mut self,
        settings: &Speculation,
        stats: &AcceptanceStats,
        kv: &KvCacheManager,
        step: &Step,
    ) -> Option<Proposal> {
        let (sequence, output) = (&self.sequences[0], self.output_len());
        self.drafted_choice().filter(|_| output > 0)?;
        let entry = step.entries.iter().position(|it| Some(it.sequence) == sequence.id && it.tokens.len() == 1)?;
        let room = Some(self.draft_room(settings.tokens, kv)).filter(|&room| room > 0)?;

        let may_ask_model = self.may_ask_model();
        let DraftState { model_read, acceptance, .. } = &mut self.drafting;
        acceptance.decay();
        if settings.model_is_head {
            *model_read = sequence.tokens.len() - 1;
        }
        let estimate = may_ask_model.then(|| ModelEstimate {
            acceptance: stats.acceptance(acceptance),
            unread: sequence.tokens.len() - *model_read + if *model_read == 0 { self.request.source.len() } else { 0 },
            to_come: (self.request.max_new_tokens - output).min(output.max(USUAL_OUTPUT)),
        });
        let request = self.request.clone();
        // Nothing is needed of the row after an end token.
        let goes_on = |(token, _): &(Token, f32)| !request.end_tokens.contains(token);
        let mut proposal = Proposal::new(entry, room, self.ngrams(settings).guesses().take_while(goes_on), estimate);
        let Sequence { grammar, tokens, .. } = &mut self.sequences[0];
        if let Some(grammar) = grammar {
            let forced = grammar.forced(&tokens[request.prompt.len()..], room);
            proposal.consider_forced(stats.forced_guesses(forced).take_while(goes_on));
        }
        Some(proposal)
    }

    /// Turns its entry into one that verifies the draft of `proposal`, or as much of that as the cache has room for.
    /// Returns the draft's length.
    pub(crate) fn add_draft(&mut self, proposal: &Proposal, kv: &mut KvCacheManager, step: &mut Step) -> usize {
        let (Some(choice), entry) = (self.drafted_choice(), &mut step.entries[proposal.entry]) else { return 0 };
        let count = self.sequences[0].reserve(kv, proposal.count, entry);
        let draft = match proposal.proposer {
            _ if count == 0 => return 0,
            Proposer::Ngrams | Proposer::Grammar => Draft::Tokens(proposal.tokens(count)),
            Proposer::Model if self.drafting.model_read > 0 => Draft::Model { most: count, source: Vec::new() },
            Proposer::Model => Draft::Model { most: count, source: self.request.source.clone() },
        };
        if self.sequences[0].grammar.is_some() {
            match &draft {
                Draft::Tokens(tokens) => self.drafting.guided.clone_from(tokens),
                Draft::Model { .. } => step.reports_drafts = true,
            }
        }
        (entry.want, self.drafting.in_flight) = (Want::Verify { choice, draft }, Some(proposal.proposer));
        count
    }

    /// Takes the tokens of a step that verified its draft, and returns whether it goes on.
    pub(super) fn absorb_draft(
        &mut self,
        outcomes: &mut Outcomes,
        stats: &mut AcceptanceStats,
        kv: &mut KvCacheManager,
        emit: &mut dyn FnMut(Event),
    ) -> bool {
        let (choice, proposer) = self.drafted_choice().zip(self.drafting.in_flight.take()).expect("it has a draft");
        let outcome = self.sequences[0].id.and_then(|id| outcomes.take(id)).expect("a draft is answered");
        let Ok(mut outcome) = outcome else {
            // A drafted row that is not finite can spoil those before it. The next step tells whether that was the cause.
            self.sequences[0].roll_back(kv);
            self.drafting.has_failed = true;
            return true;
        };
        let (drafted, accepted) = (outcome.drafted, outcome.accepted.len());
        stats.record(proposer, drafted, accepted);
        if proposer == Proposer::Model {
            self.drafting.note_model_draft(self.sequences[0].tokens.len(), drafted, accepted);
        }
        for sampled in outcome.accepted.drain(..) {
            let Some(token) = self.report(choice, sampled, emit) else { return false };
            self.sequences[0].accept(kv, token);
        }
        self.sequences[0].trim(kv);
        self.sequences[0].free_behind_windows(kv);
        self.take_sample(choice, outcome, kv, emit)
    }
}

#[cfg(test)]
mod tests {
    use penstock_protocol::{AttentionType, CacheLayout, Outcome, Sampled, StepOutput, TokenLogprob};

    use super::*;
    use crate::{Limits, Owner, Request, Scheduler, Search};

    /// A scheduler whose one job has had `accepted` of the draft model's three tokens accepted.
    fn after_a_draft(accepted: usize) -> Scheduler {
        let layout =
            CacheLayout { block_tokens: 4, groups: vec![AttentionType::Full], source_groups: 0, rope_length: None };
        let limits = Limits {
            layout,
            blocks: 9,
            slots: 0,
            slot_bytes: 0,
            prefill_tokens: 9,
            sequences: 1,
            requests: 1,
            images: None,
        };
        let speculation = Speculation {
            tokens: 3,
            early_row_cost: 0.01,
            row_cost: 0.01,
            model_cost: Some(0.01),
            ..Speculation::default()
        };
        let mut scheduler = Scheduler::new(limits, speculation);
        let request = Request {
            source: Vec::new(),
            prompt: vec![1, 2, 3],
            max_new_tokens: 20,
            end_tokens: Vec::new(),
            sampling: Default::default(),
            search: Search::Choices(1),
            score_prompt: false,
            cache_salt: None,
            images: Vec::new(),
            audio: None,
            adapter: None,
        };
        scheduler.submit(0, Owner::anonymous(0), request, None);
        for (drafted, accepted) in [(0, 0), (3, accepted)] {
            let (step, chosen) = (scheduler.plan().unwrap(), TokenLogprob { token: 4, logprob: 0.0 });
            let accepted = vec![Sampled { chosen, top: Vec::new() }; accepted];
            let outcome = Outcome { drafted, accepted, next: vec![chosen], ..Outcome::default() };
            scheduler.absorb(
                StepOutput { number: step.number, outcomes: vec![(step.entries[0].sequence, Ok(outcome))] },
                Default::default(),
            );
        }
        scheduler
    }

    #[test]
    fn the_draft_model_has_read_all_but_the_newest_token_and_the_last_of_a_whole_draft() {
        let unread = |job: &Job| job.sequences[0].tokens.len() - job.drafting.model_read;
        assert_eq!([0, 2, 3].map(|accepted| unread(&after_a_draft(accepted).running[0])), [1, 1, 2]);
    }

    /// The simulation relies on the audit, and never sees it fail.
    #[test]
    fn the_audit_finds_a_draft_block_that_was_not_given_back() {
        let mut scheduler = after_a_draft(0);
        assert_eq!(scheduler.audit(), Ok(()));
        let leaked = scheduler.kv.pool.allocate();
        assert!(scheduler.audit().unwrap_err().starts_with(&format!("block {leaked} ")));
    }
}
