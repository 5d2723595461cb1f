//! Turns a request's settings and a sequence's history into plain instructions for a row of logits.

mod seen;

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use penstock_kernels::{Filter, LogSoftmax, LogitEdit, SampleRequest, Sampler};
use penstock_protocol::{FrequencyPenalty, RandomSampling, SamplingMetadata, Token};

use self::seen::{Followers, Uses};

const BAN: LogitEdit = LogitEdit::Add(f32::NEG_INFINITY);

/// One choice for each row of logits. Their memory is kept from step to step.
#[derive(Default)]
pub(crate) struct Choices {
    kept: Vec<SampleRequest>,
    len: usize,
}

impl Choices {
    pub(crate) fn clear(&mut self) {
        self.len = 0;
    }

    pub(crate) fn all(&self) -> &[SampleRequest] {
        &self.kept[..self.len]
    }

    /// Adds one that picks nothing from the model's own distribution.
    fn add(&mut self, top: usize) -> &mut SampleRequest {
        let blank = |edits, samplers| SampleRequest {
            log_softmax: LogSoftmax::Last,
            edits,
            allowed: None,
            filter: None,
            samplers,
            top,
        };
        if self.len == self.kept.len() {
            self.kept.push(blank(Vec::new(), Vec::new()));
        }
        let choice = &mut self.kept[self.len];
        choice.edits.clear();
        choice.samplers.clear();
        *choice = blank(take(&mut choice.edits), take(&mut choice.samplers));
        self.len += 1;
        choice
    }

    /// Adds one that scores a prompt's `token`.
    pub(crate) fn score(&mut self, token: Token, top: usize) {
        self.add(top).samplers.push(Sampler::Forced(token));
    }
}

/// A sequence's tokens, and its settings for choosing more.
#[derive(Clone)]
pub(crate) struct History {
    sampling: Arc<SamplingMetadata>,
    prompt_len: usize,
    tokens: Vec<Token>,
    /// How many of the tokens `uses` and `followers` cover. Each is kept only if the settings need it.
    seen: usize,
    uses: Option<Uses>,
    followers: Option<Followers>,
}

impl History {
    pub(crate) fn new(sampling: Arc<SamplingMetadata>, prompt_len: usize, tokens: Vec<Token>) -> Self {
        let SamplingMetadata { repetition_penalty, frequency_penalty, presence_penalty, no_repeat_ngram, .. } =
            *sampling;
        let penalizes = repetition_penalty.or(presence_penalty).is_some() || frequency_penalty.is_some();
        let uses = (penalizes || no_repeat_ngram == Some(1)).then(Uses::default);
        let followers = no_repeat_ngram.filter(|&size| size > 1).map(|size| Followers::new(size - 1));
        Self { sampling, prompt_len, tokens, seen: 0, uses, followers }
    }

    pub(crate) fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub(crate) fn prompt_len(&self) -> usize {
        self.prompt_len
    }

    pub(crate) fn top(&self) -> usize {
        self.sampling.top
    }

    /// Puts `tokens` in place of all from `position` on.
    pub(crate) fn write(&mut self, position: usize, tokens: &[Token]) {
        self.seek(self.seen.min(position));
        self.tokens.truncate(position);
        self.tokens.extend(tokens);
    }

    fn seek(&mut self, len: usize) {
        let Self { tokens, prompt_len, uses, followers, .. } = self;
        for at in (len..self.seen).rev() {
            uses.iter_mut().for_each(|uses| uses.remove(tokens[at], at >= *prompt_len));
            followers.iter_mut().for_each(|followers| followers.remove(&tokens[..at]));
        }
        for at in self.seen..len {
            uses.iter_mut().for_each(|uses| uses.add(tokens[at], at >= *prompt_len));
            followers.iter_mut().for_each(|followers| followers.add(&tokens[..at]));
        }
        self.seen = len;
    }

    /// The token at `position`, if it is settled without logits.
    pub(crate) fn forced(&self, position: usize) -> Option<Token> {
        let index = position.checked_sub(self.prompt_len)?;
        self.sampling.forced.iter().rfind(|(at, _)| *at == index).map(|&(_, token)| token)
    }

    /// Adds the choice of a token at `position` for each of the request's choices `wanted`. Later tokens play no part.
    pub(crate) fn sample<'a>(
        &mut self,
        position: usize,
        wanted: Range<u32>,
        to: &'a mut Choices,
    ) -> &'a mut SampleRequest {
        let choice = self.edited(position, to);
        match self.sampling.random {
            None => choice.samplers.extend(wanted.map(|_| Sampler::Greedy)),
            Some(RandomSampling { seed, temperature, top_k, top_p, min_p, typical_p, logprobs_before_cuts }) => {
                choice.filter = Some(Filter { temperature, top_k, top_p, min_p, typical_p, logprobs_before_cuts });
                choice
                    .samplers
                    .extend(wanted.map(|index| Sampler::Random(draw(seed, index, position - self.prompt_len))));
            }
        }
        choice
    }

    /// Adds the choice of a beam's `count` best tokens at `position`.
    pub(crate) fn candidates<'a>(
        &mut self,
        position: usize,
        count: usize,
        to: &'a mut Choices,
    ) -> &'a mut SampleRequest {
        let choice = self.edited(position, to);
        choice.log_softmax = if self.sampling.renormalize { LogSoftmax::Both } else { LogSoftmax::First };
        choice.top = choice.top.max(count);
        choice
    }

    fn edited<'a>(&mut self, position: usize, to: &'a mut Choices) -> &'a mut SampleRequest {
        self.seek(position);
        let (sampling, tokens, choice) = (&*self.sampling, &self.tokens[..position], to.add(self.sampling.top));
        let (edits, uses) = (&mut choice.edits, || self.uses.iter().flat_map(Uses::iter));
        edits.extend(sampling.logit_bias.iter().map(|&(token, bias)| (token, LogitEdit::Add(bias))));
        let runs = sampling.sequence_bias.iter().filter_map(|(run, bias)| Some((run.split_last()?, *bias)));
        let begun = runs.filter(|((_, start), _)| tokens.ends_with(start));
        edits.extend(begun.map(|((&last, _), bias)| (last, LogitEdit::Add(bias))));
        if let Some(penalty) = sampling.repetition_penalty {
            edits.extend(uses().map(|it| (it.token, LogitEdit::Penalize(penalty))));
        }
        let in_output = || uses().filter(|it| it.in_output > 0);
        match sampling.frequency_penalty {
            Some(FrequencyPenalty::PerUse(each)) => {
                edits.extend(in_output().map(|it| (it.token, LogitEdit::Add(-each * it.in_output as f32))));
            }
            Some(FrequencyPenalty::PerShare(penalty)) => {
                let each = penalty / position as f32;
                edits.extend(uses().map(|it| (it.token, LogitEdit::Add(-each * it.in_all as f32))));
            }
            None => {}
        }
        if let Some(penalty) = sampling.presence_penalty {
            edits.extend(in_output().map(|it| (it.token, LogitEdit::Add(-penalty))));
        }
        if sampling.no_repeat_ngram == Some(1) {
            edits.extend(uses().map(|it| (it.token, BAN)));
        }
        edits.extend(self.followers.iter().flat_map(|followers| followers.of(tokens)).map(|token| (token, BAN)));
        let too_early = sampling.banned_until.iter().filter(|(_, until)| position - self.prompt_len < *until);
        edits.extend(too_early.map(|&(token, _)| (token, BAN)));
        choice
    }
}

/// A point in `0.0..1.0`. It depends on nothing but its arguments, so a sequence that is computed again draws the same.
fn draw(seed: u64, choice: u32, index: usize) -> f64 {
    let mut hasher = blake3::Hasher::new_derive_key("penstock: sample the next token");
    hasher.update(&seed.to_le_bytes()).update(&choice.to_le_bytes()).update(&(index as u64).to_le_bytes());
    let mut bytes = [0; 8];
    hasher.finalize_xof().fill(&mut bytes);
    (u64::from_le_bytes(bytes) >> 11) as f64 / (1_u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The edits after the prompt `[1, 2]` and the output `[3, 3, 1]`.
    fn edits(sampling: SamplingMetadata) -> String {
        let mut history = History::new(sampling.into(), 2, vec![1, 2, 3, 3, 1]);
        format!("{:?}", history.edited(5, &mut Choices::default()).edits)
    }

    #[test]
    fn a_history_that_is_written_over_gives_the_edits_of_a_plain_scan() {
        use rand::{Rng, SeedableRng};
        let (rng, choices) = (&mut rand::rngs::StdRng::seed_from_u64(0), &mut Choices::default());
        for size in 1..12 {
            let frequency_penalty = Some(FrequencyPenalty::PerUse(1.0));
            let sampling =
                SamplingMetadata { no_repeat_ngram: Some(size), frequency_penalty, ..SamplingMetadata::default() };
            let mut history = History::new(sampling.into(), 3, vec![0, 1, 2]);
            for _ in 0..200 {
                let draft: Vec<Token> = (0..5).map(|_| rng.random_range(0..9_u32).saturating_sub(6)).collect();
                history.write(history.tokens.len().saturating_sub(rng.random_range(0..8)).max(3), &draft);
                let tokens = history.tokens[..history.tokens.len() - rng.random_range(0..5)].to_vec();
                let mut got = [0.0; 3];
                for &(token, edit) in &history.edited(tokens.len(), choices).edits {
                    let LogitEdit::Add(amount) = edit else { panic!("{edit:?}") };
                    got[token as usize] += amount;
                }
                let expected = [0, 1, 2].map(|token| {
                    let repeats = |run: &[Token]| run[size - 1] == token && tokens.ends_with(&run[..size - 1]);
                    let uses = tokens[3..].iter().filter(|&&it| it == token).count();
                    if tokens.windows(size).any(repeats) { f32::NEG_INFINITY } else { -(uses as f32) }
                });
                assert_eq!(got, expected, "{size}-grams of {tokens:?}");
            }
        }
    }

    #[test]
    fn each_penalty_covers_its_own_part_of_the_sequence() {
        let repetition = SamplingMetadata { repetition_penalty: Some(2.0), ..SamplingMetadata::default() };
        assert_eq!(edits(repetition), "[(1, Penalize(2.0)), (2, Penalize(2.0)), (3, Penalize(2.0))]");
        let presence = SamplingMetadata { presence_penalty: Some(0.5), ..SamplingMetadata::default() };
        assert_eq!(edits(presence), "[(1, Add(-0.5)), (3, Add(-0.5))]");
        let frequency = |penalty| SamplingMetadata { frequency_penalty: Some(penalty), ..SamplingMetadata::default() };
        assert_eq!(edits(frequency(FrequencyPenalty::PerUse(0.5))), "[(1, Add(-0.5)), (3, Add(-1.0))]");
        assert_eq!(
            edits(frequency(FrequencyPenalty::PerShare(1.25))),
            "[(1, Add(-0.5)), (2, Add(-0.25)), (3, Add(-0.5))]"
        );
    }

    #[test]
    fn a_token_is_banned_only_where_it_would_complete_a_banned_run() {
        assert_eq!(
            edits(SamplingMetadata { no_repeat_ngram: Some(2), ..SamplingMetadata::default() }),
            "[(2, Add(-inf))]"
        );
        assert_eq!(edits(SamplingMetadata { no_repeat_ngram: Some(3), ..SamplingMetadata::default() }), "[]");
        let sequence_bias = vec![(vec![7], f32::NEG_INFINITY), (vec![3, 1, 8], 2.0), (vec![2, 9], 1.0)];
        assert_eq!(
            edits(SamplingMetadata { sequence_bias, ..SamplingMetadata::default() }),
            "[(7, Add(-inf)), (8, Add(2.0))]"
        );
        assert_eq!(
            edits(SamplingMetadata { banned_until: vec![(5, 3), (6, 4)], ..SamplingMetadata::default() }),
            "[(6, Add(-inf))]"
        );
    }

    #[test]
    fn draws_are_spread_evenly_whichever_argument_varies() {
        let draws: [fn(u32) -> f64; 3] = [|n| draw(n.into(), 0, 0), |n| draw(0, n, 0), |n| draw(0, 0, n as usize)];
        for draw in draws {
            let mut tenths = [0; 10];
            (0..10_000).for_each(|n| tenths[(draw(n) * 10.0) as usize] += 1);
            assert!(tenths.iter().all(|count| (880..1120).contains(count)), "{tenths:?}");
        }
    }
}
