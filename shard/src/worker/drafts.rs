//! The drafts that a draft model or a draft head is making in one step, a token of each in every *round*.

use std::collections::HashMap;

use penstock_kernels::{Backend, PendingSamples, Result};
use penstock_model::Model;
use penstock_protocol::{Mask, SequenceId, Token};

use super::sequences::Sequences;
use crate::forward::Forward;
use crate::sampling::SamplingBatch;

pub(super) struct Drafts {
    pub(super) unfinished: Vec<Unfinished>,
    /// The number of token ids that both models have. Either may have more, as padding.
    pub(super) vocabulary: usize,
    logits: usize,
    /// For a reduced vocabulary, the token of each logit and the logit of each token.
    reduced: Option<(Vec<Token>, HashMap<Token, Token>)>,
    samples: Vec<PendingSamples>,
}

#[derive(Clone, Copy)]
pub(super) struct Unfinished {
    pub(super) sequence: SequenceId,
    pub(super) choice: u32,
    /// The sequence's length with the whole draft.
    pub(super) end: usize,
    /// Its row of logits in the last round.
    pub(super) row: u32,
}

impl Drafts {
    pub(super) fn new(draft: &Model, served: &Model) -> Self {
        let tokens = draft.features().and_then(|features| features.tokens.clone());
        let own = if tokens.is_some() { usize::MAX } else { draft.decoder_vocabulary() };
        Self {
            unfinished: Vec::new(),
            vocabulary: own.min(served.decoder_vocabulary()),
            logits: draft.output_vocabulary(),
            reduced: tokens.map(|tokens| (tokens.clone(), tokens.into_iter().zip(0..).collect())),
            samples: Vec::new(),
        }
    }

    /// Adds a token to each unfinished draft, for which `forward` has just computed a wanted row. It is sampled with
    /// the request's own logits processors and the same random number as in the served model, so that models that
    /// nearly agree sample the same token.
    pub(super) fn extend<B: Backend>(
        &mut self,
        backend: &B,
        forward: &mut Forward<B>,
        all: &mut Sequences,
        batch: &mut SamplingBatch,
    ) -> Result<()> {
        let Self { unfinished, vocabulary, logits, reduced, samples } = self;
        batch.clear();
        for (row, draft) in (0..).zip(&mut *unfinished) {
            let history = all.history(draft.sequence);
            let request = history.sample(history.tokens().len(), draft.choice..draft.choice + 1, batch);
            request.edits.retain_mut(|(token, _)| match reduced {
                Some((_, logit_of)) => logit_of.get(token).inspect(|&&logit| *token = logit).is_some(),
                None => (*token as usize) < *logits,
            });
            // A mask goes by token ids, which are not the logits of a reduced vocabulary.
            if let (Some(allowed), Some((tokens, _))) = (&mut request.allowed, &reduced) {
                *allowed = by_logit(allowed, tokens);
            }
            (request.top, draft.row) = (0, row);
        }
        forward.sample(backend, batch, samples)?;
        backend.submit()?;
        let mut rows = samples.pop().expect("so few rows are sampled at once")()?.into_iter();
        unfinished.retain(|&Unfinished { sequence, end, .. }| {
            let logit = rows.next().and_then(|row| Some(row.ok()?.sampled[0].token));
            let token = logit.map(|logit| reduced.as_ref().map_or(logit, |(tokens, _)| tokens[logit as usize]));
            let Some(token) = token.filter(|&token| (token as usize) < *vocabulary) else { return false };
            let history = all.history(sequence);
            history.write(history.tokens().len(), &[token]);
            history.tokens().len() < end
        });
        Ok(())
    }
}

/// The mask of those logits whose `tokens` are `allowed`.
fn by_logit(allowed: &[u32], tokens: &[Token]) -> Mask {
    let bit = |token: Token| allowed.get(token as usize / 32).map_or(0, |word| (word >> (token % 32)) & 1);
    tokens.chunks(32).map(|tokens| tokens.iter().rfold(0, |word, &token| (word << 1) | bit(token))).collect()
}
