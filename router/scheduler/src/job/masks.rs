//! A job's grammar masks, which may be computed elsewhere and come late.

use penstock_protocol::{Masks, ModelDrafts, SequenceId, Token};

use super::Job;
use crate::{GrammarError, MaskSource};

impl Job {
    /// Whether it is about to decode or to resume, and had better wait for its masks first.
    pub(crate) fn awaits_masks(&mut self) -> bool {
        if self.sequences[0].grammar.is_none() {
            return false;
        }
        let decodes = self.sequences.iter().all(|it| it.uncomputed() == 1 && it.known().len() == it.tokens.len());
        if self.is_running() && !decodes {
            return false;
        }
        // Every sequence is asked, since that is what begins its mask.
        let prompt = self.request.prompt.len();
        let ready =
            self.sequences.iter_mut().filter_map(|it| Some(it.grammar.as_mut()?.is_ready(&it.tokens[prompt..])));
        ready.filter(|is_ready| !is_ready).count() > 0
    }

    /// Whether the mask after the token that is in flight would be late for the next step.
    pub(crate) fn has_slow_mask_ahead(&self) -> bool {
        let sequence = &self.sequences[0];
        sequence.uncomputed() == 0 && sequence.grammar.as_ref().is_some_and(|grammar| grammar.is_slow())
    }

    /// Begins the masks of each of its sequences that samples in `step`, the only step in flight.
    pub(crate) fn begin_masks(&mut self, step: u64, drafts: &ModelDrafts) {
        self.sampling(step, drafts).for_each(|(_, grammar, output, draft)| grammar.begin(output, draft));
    }

    /// Adds those masks, and returns whether they came in time.
    pub(crate) fn add_masks(
        &mut self,
        step: u64,
        drafts: &ModelDrafts,
        masks: &mut Masks,
    ) -> Result<bool, GrammarError> {
        for (id, grammar, output, draft) in self.sampling(step, drafts) {
            let Some(own) = grammar.take_masks(output, draft).transpose()? else { return Ok(false) };
            if !own.is_empty() {
                masks.insert(id, own);
            }
        }
        self.drafting.guided.clear();
        Ok(true)
    }

    /// Each sequence with a grammar that samples in `step`, with its output and its draft.
    fn sampling<'a>(
        &'a mut self,
        step: u64,
        drafts: &'a ModelDrafts,
    ) -> impl Iterator<Item = (SequenceId, &'a mut Box<dyn MaskSource>, &'a [Token], &'a [Token])> {
        let (prompt, guided) = (self.request.prompt.len(), &self.drafting.guided);
        self.sequences.iter_mut().filter(move |sequence| sequence.is_answered_by(step)).filter_map(move |sequence| {
            let (id, grammar) = sequence.id.zip(sequence.grammar.as_mut())?;
            let draft = drafts.iter().find(|(other, _)| *other == id).map_or(guided, |(_, draft)| draft);
            Some((id, grammar, &sequence.tokens[prompt..], &draft[..]))
        })
    }
}
