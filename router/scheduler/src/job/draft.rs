//! A job's part in speculation: how far it may guess, and what becomes of the guess.

use penstock_protocol::{Draft, Step, Token, Want};

use super::{Goal, Job};
use crate::Event;
use crate::outcomes::Outcomes;
use crate::sequence::Books;
use crate::speculation::{Ngrams, Offer, Origin, Prospect, Speculation, Tally};

/// An output is taken to go on for as long again as it is, and at least this long.
const USUAL_OUTPUT: usize = 128;

#[derive(Default)]
pub(super) struct Drafting {
    /// Made when the batch first has room for drafts, and brought up to date whenever it has.
    ngrams: Option<Box<Ngrams>>,
    /// How many of the tokens the draft model has read.
    model_read: usize,
    /// The draft model has run out of positions or cache.
    is_beyond_model: bool,
    agreement: Tally,
    in_flight: Option<Origin>,
    has_failed: bool,
}

impl Drafting {
    pub(super) fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    /// The shard forgets a sequence that stops.
    pub(super) fn stop(&mut self) {
        (self.model_read, self.is_beyond_model, self.in_flight) = (0, false, None);
    }
}

impl Job {
    /// Its one choice, if it is of a kind that takes drafts and has read all its tokens. A grammar's mask for a position
    /// needs the tokens before it to be certain.
    fn drafted_choice(&self) -> Option<u32> {
        let (Goal::Choices(choices), sequence) = (&self.goal, &self.sequences[0]) else { return None };
        let takes_drafts = choices.len() == 1 && sequence.guide.is_none() && !self.drafting.has_failed;
        (takes_drafts && sequence.gap() == 0).then_some(choices.start)
    }

    /// The longest draft, up to `most`, whose every row plain decoding would compute in the same way.
    fn draft_room(&self, most: usize, books: &Books) -> usize {
        let (request, output) = (&self.request, self.output_len());
        let before_forced = request.sampling.forced.iter().filter_map(|(index, _)| index.checked_sub(output));
        let room = before_forced.fold(request.max_new_tokens - output, usize::min).saturating_sub(1).min(most);
        let (prompt, len) = (request.prompt.len(), self.sequences[0].tokens.len());
        let keeps_horizon =
            |count: &usize| books.layout.rope_length.is_none_or(|it| it.of(prompt, len + count) == self.rope_length);
        (1..=room).take_while(keeps_horizon).count()
    }

    fn ngrams(&mut self, settings: &Speculation) -> &Ngrams {
        let source: &[Token] = if settings.from_source { &self.request.source } else { &[] };
        let ngrams = self.drafting.ngrams.get_or_insert_with(|| Box::new(Ngrams::new(source, &self.request.prompt)));
        ngrams.follow(&self.sequences[0].known()[self.request.prompt.len()..]);
        ngrams
    }

    /// While its next token is in flight: the chance that a draft after that one would begin well.
    pub(crate) fn promise(&mut self, settings: &Speculation) -> f32 {
        match self.drafted_choice() {
            None => 0.0,
            Some(_) if settings.model_cost.is_some() && !self.drafting.is_beyond_model => 1.0,
            Some(_) => self.ngrams(settings).guesses().nth(1).map_or(0.0, |(_, chance)| chance),
        }
    }

    /// What it could draft in the step that is being planned. A first token is never kept waiting for a draft.
    pub(crate) fn offer(&mut self, settings: &Speculation, books: &Books, step: &Step) -> Option<Offer> {
        let (sequence, output) = (&self.sequences[0], self.output_len());
        let is_decoding = |_: &u32| output > 0 && sequence.owns_newest_block(books);
        self.drafted_choice().filter(is_decoding)?;
        let entry = step.entries.iter().position(|it| Some(it.sequence) == sequence.id && it.tokens.len() == 1)?;
        let room = Some(self.draft_room(settings.tokens, books)).filter(|&room| room > 0)?;

        let Drafting { model_read, is_beyond_model, agreement, .. } = &mut self.drafting;
        agreement.fade();
        let prospect = (!*is_beyond_model).then(|| Prospect {
            agreement: books.ledger.agreement(agreement),
            unread: sequence.tokens.len() - *model_read + if *model_read == 0 { self.request.source.len() } else { 0 },
            to_come: (self.request.max_new_tokens - output).min(output.max(USUAL_OUTPUT)),
        });
        let request = self.request.clone();
        // Nothing is needed of the row after an end token.
        let guesses = self.ngrams(settings).guesses().take_while(|(token, _)| !request.end_tokens.contains(token));
        Some(Offer::new(entry, room, guesses, prospect))
    }

    /// Turns its entry into one that checks the draft of `offer`, or as much of that as there are free blocks for.
    pub(crate) fn add_draft(&mut self, offer: &Offer, books: &mut Books, step: &mut Step) {
        let (Some(choice), entry) = (self.drafted_choice(), &mut step.entries[offer.entry]) else { return };
        let count = self.sequences[0].reserve(books, offer.count, &mut entry.tables);
        let draft = match offer.origin {
            _ if count == 0 => return,
            Origin::Ngrams => Draft::Tokens(offer.tokens(count)),
            Origin::Model if self.drafting.model_read > 0 => Draft::Model { most: count, source: Vec::new() },
            Origin::Model => Draft::Model { most: count, source: self.request.source.clone() },
        };
        (entry.want, self.drafting.in_flight) = (Want::Verify { choice, draft }, Some(offer.origin));
    }

    /// Takes the tokens of a step that checked its draft, and returns whether it goes on.
    pub(super) fn absorb_draft(
        &mut self,
        outcomes: &mut Outcomes,
        books: &mut Books,
        emit: &mut dyn FnMut(Event),
    ) -> bool {
        let (choice, origin) = self.drafted_choice().zip(self.drafting.in_flight.take()).expect("it has a draft");
        let outcome = self.sequences[0].id.and_then(|id| outcomes.take(id)).expect("a draft is answered");
        let Ok(mut outcome) = outcome else {
            // A drafted row that is not finite can spoil those before it. The next step tells whether that was the cause.
            self.sequences[0].take_back(books);
            self.drafting.has_failed = true;
            return true;
        };
        let (drafted, accepted) = (outcome.drafted, outcome.accepted.len());
        books.ledger.record(origin, drafted, accepted);
        if origin == Origin::Model {
            self.drafting.agreement.add_draft(drafted, accepted);
            self.drafting.is_beyond_model = drafted == 0;
            // The model never reads the last token that it drafts.
            self.drafting.model_read = self.sequences[0].tokens.len() + accepted.min(drafted.saturating_sub(1));
        }
        for sampled in outcome.accepted.drain(..) {
            let Some(token) = self.report(choice, sampled, emit) else { return false };
            self.sequences[0].confirm(books, token);
        }
        self.sequences[0].trim(books);
        self.sequences[0].slide(books);
        self.take_sample(choice, outcome, books, emit)
    }
}
