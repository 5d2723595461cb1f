//! Sampling: turns a sequence's sampling parameters and tokens into a request to the kernels for one row of logits.
//! The logits processors (biases, penalties and bans) become a list of edits, which the kernels apply.

mod counts;
mod timestamps;

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use penstock_kernels::{Filter, LogSoftmax, LogitEdit, SampleRequest, Sampler};
use penstock_protocol::{Alignment, FrequencyPenalty, Mask, RandomSampling, SamplingMetadata, Token};

use self::counts::{NgramIndex, TokenCounts};
use self::timestamps::Allowed;

const BAN: LogitEdit = LogitEdit::Add(f32::NEG_INFINITY);

/// A sampling request for each row of logits. Their allocations are kept from step to step.
#[derive(Default)]
pub(crate) struct SamplingBatch {
    kept: Vec<SampleRequest>,
    len: usize,
    /// The rows under timestamp rules, which are not settled until their logits are known.
    timed: Vec<(usize, Allowed)>,
}

impl SamplingBatch {
    pub(crate) fn clear(&mut self) {
        self.len = 0;
        self.timed.clear();
    }

    pub(crate) fn all(&self) -> &[SampleRequest] {
        &self.kept[..self.len]
    }

    pub(crate) fn follows_timestamps(&self, rows: Range<usize>) -> bool {
        self.timed.iter().any(|(row, _)| rows.contains(row))
    }

    /// `logits` are those of these `rows`.
    pub(crate) fn apply_timestamp_rules(&mut self, rows: Range<usize>, logits: &mut [f32]) {
        let vocabulary = logits.len() / rows.len();
        for (row, allowed) in self.timed.iter().filter(|(row, _)| rows.contains(row)) {
            let mask = allowed.mask(&self.kept[*row], &mut logits[(row - rows.start) * vocabulary..][..vocabulary]);
            constrain(&mut self.kept[*row], Some(&mask));
        }
    }

    /// Adds a request that leaves the logits as they are and samples nothing.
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
        let request = &mut self.kept[self.len];
        request.edits.clear();
        request.samplers.clear();
        *request = blank(take(&mut request.edits), take(&mut request.samplers));
        self.len += 1;
        request
    }

    /// Adds a request for the logprob of a prompt's `token`.
    pub(crate) fn score(&mut self, token: Token, top: usize) {
        self.add(top).samplers.push(Sampler::Forced(token));
    }
}

/// A sequence's tokens, and its sampling parameters.
#[derive(Clone)]
pub(crate) struct TokenHistory {
    sampling: Arc<SamplingMetadata>,
    prompt_len: usize,
    tokens: Vec<Token>,
    /// How many of the tokens `counts` and `ngrams` cover. Each is kept only if the parameters need it.
    counted: usize,
    counts: Option<TokenCounts>,
    ngrams: Option<NgramIndex>,
}

impl TokenHistory {
    pub(crate) fn new(sampling: Arc<SamplingMetadata>, prompt_len: usize, tokens: Vec<Token>) -> Self {
        let SamplingMetadata { repetition_penalty, frequency_penalty, presence_penalty, no_repeat_ngram, .. } =
            *sampling;
        let penalizes = repetition_penalty.or(presence_penalty).is_some() || frequency_penalty.is_some();
        let counts = (penalizes || no_repeat_ngram == Some(1)).then(TokenCounts::default);
        let ngrams = no_repeat_ngram.filter(|&size| size > 1).map(|size| NgramIndex::new(size - 1));
        Self { sampling, prompt_len, tokens, counted: 0, counts, ngrams }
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

    pub(crate) fn alignment(&self) -> Option<Alignment> {
        self.sampling.alignment
    }

    pub(crate) fn prompt_top(&self) -> usize {
        self.sampling.prompt_top
    }

    /// Puts `tokens` in place of all from `position` on.
    pub(crate) fn write(&mut self, position: usize, tokens: &[Token]) {
        self.seek(self.counted.min(position));
        self.tokens.truncate(position);
        self.tokens.extend(tokens);
    }

    fn seek(&mut self, len: usize) {
        let Self { tokens, prompt_len, counts, ngrams, .. } = self;
        for at in (len..self.counted).rev() {
            counts.iter_mut().for_each(|counts| counts.remove(tokens[at], at >= *prompt_len));
            ngrams.iter_mut().for_each(|ngrams| ngrams.remove(&tokens[..at]));
        }
        for at in self.counted..len {
            counts.iter_mut().for_each(|counts| counts.add(tokens[at], at >= *prompt_len));
            ngrams.iter_mut().for_each(|ngrams| ngrams.add(&tokens[..at]));
        }
        self.counted = len;
    }

    /// The token at `position`, if it is forced and so needs no logits.
    pub(crate) fn forced(&self, position: usize) -> Option<Token> {
        let index = position.checked_sub(self.prompt_len)?;
        self.sampling.forced.iter().rfind(|(at, _)| *at == index).map(|&(_, token)| token)
    }

    /// Adds a request to sample a token at `position` for each of the choices `wanted`. Later tokens play no part.
    pub(crate) fn sample<'a>(
        &mut self,
        position: usize,
        wanted: Range<u32>,
        batch: &'a mut SamplingBatch,
    ) -> &'a mut SampleRequest {
        let request = self.with_logits_processors(position, batch);
        match self.sampling.random {
            None => request.samplers.extend(wanted.map(|_| Sampler::Greedy)),
            Some(RandomSampling { seed, temperature, top_k, top_p, min_p, typical_p, logprobs_before_cuts }) => {
                request.filter = Some(Filter { temperature, top_k, top_p, min_p, typical_p, logprobs_before_cuts });
                request
                    .samplers
                    .extend(wanted.map(|index| Sampler::Random(uniform(seed, index, position - self.prompt_len))));
            }
        }
        request
    }

    /// Adds a request for a beam's `count` best tokens at `position`.
    pub(crate) fn candidates<'a>(
        &mut self,
        position: usize,
        count: usize,
        batch: &'a mut SamplingBatch,
    ) -> &'a mut SampleRequest {
        let request = self.with_logits_processors(position, batch);
        request.log_softmax = if self.sampling.renormalize { LogSoftmax::Both } else { LogSoftmax::First };
        request.top = request.top.max(count);
        request
    }

    fn with_logits_processors<'a>(&mut self, position: usize, batch: &'a mut SamplingBatch) -> &'a mut SampleRequest {
        self.seek(position);
        if let Some(rules) = self.sampling.timestamps {
            batch.timed.push((batch.len, Allowed::after(&self.tokens[self.prompt_len..position], rules)));
        }
        let (sampling, tokens, request) = (&*self.sampling, &self.tokens[..position], batch.add(self.sampling.top));
        let (edits, counts) = (&mut request.edits, || self.counts.iter().flat_map(TokenCounts::iter));
        edits.extend(sampling.logit_bias.iter().map(|&(token, bias)| (token, LogitEdit::Add(bias))));
        let runs = sampling.sequence_bias.iter().filter_map(|(run, bias)| Some((run.split_last()?, *bias)));
        let begun = runs.filter(|((_, start), _)| tokens.ends_with(start));
        edits.extend(begun.map(|((&last, _), bias)| (last, LogitEdit::Add(bias))));
        if let Some(penalty) = sampling.repetition_penalty {
            edits.extend(counts().map(|it| (it.token, LogitEdit::Penalize(penalty))));
        }
        let in_output = || counts().filter(|it| it.in_output > 0);
        match sampling.frequency_penalty {
            Some(FrequencyPenalty::PerUse(each)) => {
                edits.extend(in_output().map(|it| (it.token, LogitEdit::Add(-each * it.in_output as f32))));
            }
            Some(FrequencyPenalty::PerShare(penalty)) => {
                let each = penalty / position as f32;
                edits.extend(counts().map(|it| (it.token, LogitEdit::Add(-each * it.in_all as f32))));
            }
            None => {}
        }
        if let Some(penalty) = sampling.presence_penalty {
            edits.extend(in_output().map(|it| (it.token, LogitEdit::Add(-penalty))));
        }
        if sampling.no_repeat_ngram == Some(1) {
            edits.extend(counts().map(|it| (it.token, BAN)));
        }
        edits.extend(self.ngrams.iter().flat_map(|ngrams| ngrams.of(tokens)).map(|token| (token, BAN)));
        let too_early = sampling.banned_until.iter().filter(|(_, until)| position - self.prompt_len < *until);
        edits.extend(too_early.map(|&(token, _)| (token, BAN)));
        let words = sampling.bad_words.iter().filter_map(|word| word.split_last());
        let begun = words.filter(|(_, start)| tokens[self.prompt_len..].ends_with(start));
        edits.extend(begun.map(|(&last, _)| (last, BAN)));
        request.allowed.clone_from(&sampling.allowed);
        request
    }
}

/// Narrows the tokens that `request` allows to those that a `grammar` allows too.
pub(crate) fn constrain(request: &mut SampleRequest, grammar: Option<&Mask>) {
    let Some(grammar) = grammar else { return };
    let both = |own: &Mask| own.iter().zip(grammar.iter()).map(|(own, grammar)| own & grammar).collect();
    request.allowed = Some(request.allowed.as_ref().map_or_else(|| grammar.clone(), both));
}

/// A uniform random number in `0.0..1.0`. It depends only on its arguments, so a recomputed sequence samples the same.
fn uniform(seed: u64, choice: u32, index: usize) -> f64 {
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
        let mut history = TokenHistory::new(sampling.into(), 2, vec![1, 2, 3, 3, 1]);
        format!("{:?}", history.with_logits_processors(5, &mut SamplingBatch::default()).edits)
    }

    #[test]
    fn a_history_that_is_written_over_gives_the_edits_of_a_plain_scan() {
        use rand::{Rng, SeedableRng};
        let (rng, batch) = (&mut rand::rngs::StdRng::seed_from_u64(0), &mut SamplingBatch::default());
        for size in 1..12 {
            let frequency_penalty = Some(FrequencyPenalty::PerUse(1.0));
            let sampling =
                SamplingMetadata { no_repeat_ngram: Some(size), frequency_penalty, ..SamplingMetadata::default() };
            let mut history = TokenHistory::new(sampling.into(), 3, vec![0, 1, 2]);
            for _ in 0..200 {
                let draft: Vec<Token> = (0..5).map(|_| rng.random_range(0..9_u32).saturating_sub(6)).collect();
                history.write(history.tokens.len().saturating_sub(rng.random_range(0..8)).max(3), &draft);
                let tokens = history.tokens[..history.tokens.len() - rng.random_range(0..5)].to_vec();
                let mut got = [0.0; 3];
                for &(token, edit) in &history.with_logits_processors(tokens.len(), batch).edits {
                    let LogitEdit::Add(amount) = edit else { panic!("{edit:?}") };
                    got[token as usize] += amount;
                }
                let expected = [0, 1, 2].map(|token| {
                    let repeats = |run: &[Token]| run[size - 1] == token && tokens.ends_with(&run[..size - 1]);
                    let counts = tokens[3..].iter().filter(|&&it| it == token).count();
                    if tokens.windows(size).any(repeats) { f32::NEG_INFINITY } else { -(counts as f32) }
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
    fn a_bad_word_counts_only_if_it_begins_in_the_output() {
        let bad_words = vec![vec![7], vec![3, 3, 1, 8], vec![2, 3, 3, 1, 9], vec![3, 6]];
        assert_eq!(
            edits(SamplingMetadata { bad_words, ..SamplingMetadata::default() }),
            "[(7, Add(-inf)), (8, Add(-inf))]"
        );
    }

    #[test]
    fn a_token_that_is_taken_back_is_no_longer_penalized() {
        let sampling = SamplingMetadata { repetition_penalty: Some(2.0), ..SamplingMetadata::default() };
        let (mut history, batch) = (TokenHistory::new(sampling.into(), 1, vec![1, 2]), &mut SamplingBatch::default());
        history.sample(2, 0..1, batch);
        history.write(1, &[3]);
        assert_eq!(history.tokens(), [1, 3]);
        assert_eq!(format!("{:?}", history.sample(2, 0..1, batch).edits), "[(1, Penalize(2.0)), (3, Penalize(2.0))]");
    }

    #[test]
    fn a_batch_has_a_request_for_each_row_and_nothing_of_the_step_before() {
        let rows = |batch: &SamplingBatch| {
            Vec::from_iter(batch.all().iter().map(|it| format!("{:?} {:?} top {}", it.edits, it.samplers, it.top)))
        };
        let sampling = SamplingMetadata { logit_bias: vec![(4, 0.5)], top: 3, ..SamplingMetadata::default() };
        let (mut history, batch) = (TokenHistory::new(sampling.into(), 2, vec![1, 2]), &mut SamplingBatch::default());
        history.sample(2, 0..2, batch);
        batch.score(7, history.top());
        assert_eq!(rows(batch), ["[(4, Add(0.5))] [Greedy, Greedy] top 3", "[] [Forced(7)] top 3"]);
        batch.clear();
        batch.score(8, 0);
        assert_eq!(rows(batch), ["[] [Forced(8)] top 0"]);
    }

    #[test]
    fn forced_tokens_and_random_numbers_go_by_the_index_in_the_output() {
        let (top_k, top_p, min_p, typical_p) = (None, None, None, None);
        let random =
            RandomSampling { seed: 5, temperature: 1.0, top_k, top_p, min_p, typical_p, logprobs_before_cuts: false };
        let forced = vec![(0, 7), (2, 8), (2, 9)];
        let sampling = Arc::new(SamplingMetadata { forced, random: Some(random), ..SamplingMetadata::default() });
        let [short, long] = [1, 4].map(|prompt_len| {
            let mut history = TokenHistory::new(sampling.clone(), prompt_len, vec![0; 9]);
            let start = history.prompt_len();
            let forced = Vec::from_iter((start - 1..start + 3).map(|position| history.forced(position)));
            assert_eq!(forced, [None, Some(7), None, Some(9)]);
            format!("{:?}", history.sample(start + 3, 0..2, &mut SamplingBatch::default()).samplers)
        });
        assert_eq!(short, long);
    }

    #[test]
    fn random_numbers_are_spread_evenly_whichever_argument_varies() {
        let uniforms: [fn(u32) -> f64; 3] =
            [|n| uniform(n.into(), 0, 0), |n| uniform(0, n, 0), |n| uniform(0, 0, n as usize)];
        for uniform in uniforms {
            let mut tenths = [0; 10];
            (0..10_000).for_each(|n| tenths[(uniform(n) * 10.0) as usize] += 1);
            assert!(tenths.iter().all(|count| (880..1120).contains(count)), "{tenths:?}");
        }
    }
}
