//! Sampling on the CPU: penalties, temperature, top-k, top-p, min-p and typical-p. It sorts no more of the vocabulary
//! than a filter needs.

use std::convert::identity;
use std::sync::OnceLock;

use super::math::{exponentiate, max_of};
use super::memory::Buffer;
use super::simd::{MAX_LANES, Simd, vectorized};
use super::thread_pool::ThreadPool;
use crate::{Filter, LogSoftmax, SampleError, SampleOutput, SampleRequest, Sampler, TokenLogprob};

const BANNED: f32 = f32::NEG_INFINITY;

pub(crate) fn sample<S: Simd>(
    s: S,
    pool: &ThreadPool,
    logits: &mut Buffer,
    requests: &[SampleRequest],
) -> Vec<Result<SampleOutput, SampleError>> {
    let (vocabulary, stride) = (logits.width(), logits.stride());
    assert_eq!(logits.rows(), requests.len(), "sample: each row needs one request");
    let results: Vec<OnceLock<_>> = requests.iter().map(|_| OnceLock::new()).collect();
    let logits = logits.share();
    pool.run(requests.len(), |index, scratch| {
        // SAFETY: each row has one task.
        let scores = unsafe { logits.part(index, 0..stride) };
        let row = Row { s, scores, weights: scratch.take(stride), vocabulary };
        results[index].get_or_init(|| row.sample(&requests[index]));
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// Scores, padded with banned tokens to whole vectors.
struct Row<'a, S> {
    s: S,
    scores: &'a mut [f32],
    /// After `softmax_weights`, these are the unnormalized probabilities.
    weights: &'a mut [f32],
    vocabulary: usize,
}

impl<S: Simd> Row<'_, S> {
    fn sample(mut self, request: &SampleRequest) -> Result<SampleOutput, SampleError> {
        let (s, logits) = (self.s, &self.scores[..self.vocabulary]);
        if !vectorized!(s, logits.iter().fold(true, |finite, logit| finite & logit.is_finite())) {
            return Err(SampleError::NotFinite);
        }
        self.scores[self.vocabulary..].fill(BANNED);
        if request.log_softmax != LogSoftmax::Last {
            self.subtract_max()?;
            let log_total = self.softmax_weights().ln();
            self.map(|score| score - log_total);
        }
        for &(token, edit) in &request.edits {
            let score = &mut self.scores[..self.vocabulary][token as usize];
            *score = edit.apply(*score);
        }
        if let Some(words) = &request.allowed {
            self.keep_only(words);
        }
        let (mut total, mut uncut) = (1.0, None);
        if request.log_softmax != LogSoftmax::First {
            self.subtract_max()?;
            if let Some(filter) = &request.filter {
                self.map(|score| score / filter.temperature);
                uncut = filter.logprobs_before_cuts.then(|| {
                    let log_total = self.softmax_weights().ln();
                    (log_total, self.best(request.top).iter().map(|&token| self.scored(token, log_total)).collect())
                });
                self.apply_filter(filter);
            }
            total = self.softmax_weights();
        }

        let wants_best = request.samplers.iter().any(|sampler| matches!(sampler, Sampler::Greedy));
        let best = self.best(uncut.as_ref().map_or(request.top, |_| 0).max(usize::from(wants_best)));
        let (log_total, top) = uncut.unwrap_or_else(|| {
            (total.ln(), best.iter().take(request.top).map(|&token| self.scored(token, total.ln())).collect())
        });
        let scored = |token: u32| self.scored(token, log_total);
        let sampled = request.samplers.iter().map(|sampler| match *sampler {
            Sampler::Greedy => best.first().map(|&token| scored(token)).ok_or(SampleError::NothingLeft),
            Sampler::Random(point) => Ok(scored(self.multinomial(point * f64::from(total)))),
            Sampler::Forced(token) => Ok(scored(token)),
        });
        Ok(SampleOutput { sampled: sampled.collect::<Result<_, _>>()?, top })
    }

    fn scored(&self, token: u32, log_total: f32) -> TokenLogprob {
        TokenLogprob { token, logprob: self.scores[..self.vocabulary][token as usize] - log_total }
    }

    fn map(&mut self, change: impl Fn(f32) -> f32) {
        let scores = &mut *self.scores;
        vectorized!(self.s, scores.iter_mut().for_each(|score| *score = change(*score)));
    }

    /// Shifts the scores so that the largest is zero.
    fn subtract_max(&mut self) -> Result<(), SampleError> {
        let largest = vectorized!(self.s, max_of(self.s, self.scores));
        self.map(|score| score - largest);
        if largest.is_finite() { Ok(()) } else { Err(SampleError::NothingLeft) }
    }

    /// Fills the weights with the scores' exponentials, and returns their sum.
    fn softmax_weights(&mut self) -> f32 {
        // Summing in chunks keeps a long tail of small weights from being rounded away beside a large one.
        const CHUNK: usize = 32 * MAX_LANES;
        let (s, mut total) = (self.s, 0.0);
        vectorized!(s, {
            for (scores, weights) in self.scores.chunks(CHUNK).zip(self.weights.chunks_mut(CHUNK)) {
                s.copy(scores, weights);
                total += f64::from(exponentiate(s, weights, 0.0));
            }
        });
        total as f32
    }

    fn keep_only(&mut self, words: &[u32]) {
        let scores = &mut *self.scores;
        vectorized!(self.s, {
            for (scores, word) in scores.chunks_mut(32).zip(words.iter().copied().chain(std::iter::repeat(0))) {
                for (bit, score) in scores.iter_mut().enumerate() {
                    *score = if word >> bit & 1 == 0 { BANNED } else { *score };
                }
            }
        });
    }

    fn ban_below(&mut self, floor: f32) {
        self.map(|score| if score < floor { BANNED } else { score });
    }

    /// Applies top-k, top-p, min-p and typical-p. They only ban tokens, so the remaining scores are unchanged.
    fn apply_filter(&mut self, filter: &Filter) {
        if let Some(k) = filter.top_k.filter(|k| (1..self.vocabulary).contains(k)) {
            let floor = self.kth_best(k);
            self.ban_below(floor);
        }
        if let Some(mass) = filter.top_p {
            let total = self.softmax_weights();
            // Tokens with less weight than this cannot add up to the mass that is cut off, so none of them is kept.
            let light = (total * (1.0 - mass) / self.vocabulary as f32).min(1.0);
            // Usually a few likely tokens reach the mass, and then only those are sorted.
            let reach = |light: f32| self.rank_that_reaches(mass * total, light, |score| -score);
            let mut tries = [1e-2, 1e-4].into_iter().filter(|heavy| *heavy > light);
            let floor =
                -tries.find_map(|heavy| reach(heavy).ok()).unwrap_or_else(|| reach(light).unwrap_or_else(identity));
            self.ban_below(floor);
        }
        if let Some(share) = filter.min_p {
            self.ban_below(share.ln());
        }
        if let Some(mass) = filter.typical_p {
            let total = self.softmax_weights();
            let weighted = self.scores.iter().zip(&*self.weights).filter(|(_, weight)| **weight > 0.0);
            let mean = weighted.map(|(score, weight)| f64::from(score * weight)).sum::<f64>() / f64::from(total);
            let surprise = |score: f32| (score - mean as f32).abs();
            let limit = self.rank_that_reaches(mass * total, 0.0, surprise).unwrap_or_else(identity);
            self.map(|score| if surprise(score) > limit { BANNED } else { score });
        }
    }

    /// The `k`th highest score.
    fn kth_best(&mut self, k: usize) -> f32 {
        // Past this, keeping a sorted list costs more than partitioning the vocabulary.
        const FEW: usize = 256;
        if k <= FEW {
            return self.best(k).get(k - 1).map_or(BANNED, |&token| self.scores[token as usize]);
        }
        self.weights.copy_from_slice(self.scores);
        *self.weights.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1
    }

    /// Takes tokens by rising `rank`, and returns the rank at which their weights add up to `goal`. If they never do,
    /// the error has the last rank. Tokens with less weight than `light` are skipped.
    fn rank_that_reaches(&self, goal: f32, light: f32, rank: impl Fn(f32) -> f32) -> Result<f32, f32> {
        let (light, mut ranked) = (light.max(f32::MIN_POSITIVE), Vec::new());
        vectorized!(self.s, {
            for (scores, weights) in self.scores.chunks(MAX_LANES).zip(self.weights.as_chunks::<MAX_LANES>().0) {
                if weights.iter().fold(false, |any, weight| any | (*weight >= light)) {
                    let heavy = scores.iter().zip(weights).filter(|(_, weight)| **weight >= light);
                    ranked.extend(heavy.map(|(&score, &weight)| (rank(score), weight)));
                }
            }
        });
        ranked.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let mut sum = 0.0;
        let reached = ranked.iter().find(|(_, weight)| {
            sum += f64::from(*weight);
            sum >= f64::from(goal)
        });
        reached.map(|token| token.0).ok_or(ranked.last().map_or(f32::INFINITY, |token| token.0))
    }

    /// Up to `count` tokens that are not banned, best first. A tie goes to the lowest id.
    fn best(&self, count: usize) -> Vec<u32> {
        let mut best: Vec<u32> = Vec::new();
        if count == 0 {
            return best;
        }
        let (scores, mut floor) = (&*self.scores, BANNED);
        vectorized!(self.s, {
            for (index, chunk) in scores.as_chunks::<MAX_LANES>().0.iter().enumerate() {
                if !chunk.iter().fold(false, |any, score| any | (*score > floor)) {
                    continue;
                }
                for (token, &score) in (index * MAX_LANES..).zip(chunk) {
                    if score > floor {
                        best.insert(best.partition_point(|&other| scores[other as usize] >= score), token as u32);
                        best.truncate(count);
                        floor = best.get(count - 1).map_or(BANNED, |&last| scores[last as usize]);
                    }
                }
            }
        });
        best
    }

    /// Multinomial sampling: the token at which the weights, summed in id order, pass `goal`.
    fn multinomial(&self, goal: f64) -> u32 {
        const CHUNK: usize = 64;
        let (mut sum, mut skipped) = (0.0, 0);
        vectorized!(self.s, {
            for chunk in self.weights.as_chunks::<CHUNK>().0 {
                let mut sums = [0.0; 8];
                for eight in chunk.as_chunks::<8>().0 {
                    sums.iter_mut().zip(eight).for_each(|(sum, weight)| *sum += f64::from(*weight));
                }
                let after = sum + sums.iter().sum::<f64>();
                if after > goal {
                    break;
                }
                (sum, skipped) = (after, skipped + CHUNK);
            }
        });
        let passed = (skipped..self.weights.len()).zip(&self.weights[skipped..]).find(|&(_, &weight)| {
            sum += f64::from(weight);
            sum > goal
        });
        // Rounding can leave the sum a hair short of a goal at the very end.
        passed.map(|(token, _)| token).or_else(|| self.weights.iter().rposition(|&weight| weight > 0.0)).unwrap_or(0)
            as u32
    }
}
