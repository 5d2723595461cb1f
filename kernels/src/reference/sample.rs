//! The reference sampler, in float64 and with a full sort for every filter.

use crate::{Filter, LogSoftmax, SampleError, SampleOutput, SampleRequest, Sampler, TokenLogprob};

const BANNED: f64 = f64::NEG_INFINITY;

pub(super) fn sample(logits: &[f32], request: &SampleRequest) -> Result<SampleOutput, SampleError> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return Err(SampleError::NotFinite);
    }
    let mut scores: Vec<f64> = logits.iter().map(|&logit| f64::from(logit)).collect();
    if request.log_softmax != LogSoftmax::Last {
        log_softmax(&mut scores)?;
    }
    for &(token, edit) in &request.edits {
        scores[token as usize] = f64::from(edit.apply(scores[token as usize] as f32));
    }
    if let Some(words) = &request.allowed {
        let is_banned = |token: &usize| words.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0);
        (0..scores.len()).filter(is_banned).for_each(|token| scores[token] = BANNED);
    }
    let mut uncut = None;
    if request.log_softmax != LogSoftmax::First {
        log_softmax(&mut scores)?;
        if let Some(filter) = &request.filter {
            scores.iter_mut().for_each(|score| *score /= f64::from(filter.temperature));
            log_softmax(&mut scores)?;
            uncut = filter.logprobs_before_cuts.then(|| scores.clone());
            cut(filter, &mut scores)?;
        }
    }

    let (falling, reported) = (|score: f64| -score, uncut.as_ref().unwrap_or(&scores));
    let scored = |token: usize| TokenLogprob { token: token as u32, logprob: reported[token] as f32 };
    let sampled = request.samplers.iter().map(|sampler| match *sampler {
        Sampler::Greedy => by_rank(&scores, falling).first().copied(),
        Sampler::Random(point) => reach(&scores, &by_rank(&scores, |_| 0.0), point),
        Sampler::Forced(token) => Some(token as usize),
    });
    let sampled = sampled.map(|token| token.map(scored).ok_or(SampleError::NothingLeft)).collect::<Result<_, _>>()?;
    Ok(SampleOutput { sampled, top: by_rank(reported, falling).into_iter().take(request.top).map(scored).collect() })
}

fn cut(filter: &Filter, scores: &mut [f64]) -> Result<(), SampleError> {
    let falling = |score: f64| -score;
    if let Some(k) = filter.top_k {
        keep_through(scores, falling, |_, order| order.get(k - 1).copied())?;
    }
    if let Some(mass) = filter.top_p {
        keep_through(scores, falling, |scores, order| reach(scores, order, f64::from(mass)))?;
    }
    if let Some(share) = filter.min_p {
        keep_through(scores, falling, |scores, order| {
            order.iter().copied().rfind(|&token| scores[token].exp() >= f64::from(share) * scores[order[0]].exp())
        })?;
    }
    if let Some(mass) = filter.typical_p {
        let entropy: f64 = scores.iter().filter(|score| score.is_finite()).map(|score| -score * score.exp()).sum();
        keep_through(scores, |score| (-score - entropy).abs(), |scores, order| reach(scores, order, f64::from(mass)))?;
    }
    Ok(())
}

/// Bans the tokens that rank after the one that `last` picks, and normalizes the rest.
fn keep_through(
    scores: &mut [f64],
    rank: impl Fn(f64) -> f64,
    last: impl Fn(&[f64], &[usize]) -> Option<usize>,
) -> Result<(), SampleError> {
    if let Some(limit) = last(scores, &by_rank(scores, &rank)).map(|token| rank(scores[token])) {
        scores.iter_mut().filter(|score| rank(**score) > limit).for_each(|score| *score = BANNED);
    }
    log_softmax(scores)
}

/// The tokens that are not banned, by rising rank and then by id.
fn by_rank(scores: &[f64], rank: impl Fn(f64) -> f64) -> Vec<usize> {
    let mut order: Vec<usize> = (0..scores.len()).filter(|&token| scores[token] > BANNED).collect();
    order.sort_by(|&a, &b| rank(scores[a]).total_cmp(&rank(scores[b])));
    order
}

/// The token of `order` at which the probabilities add up to `mass`.
fn reach(logprobs: &[f64], order: &[usize], mass: f64) -> Option<usize> {
    let mut sum = 0.0;
    let reached = order.iter().find(|&&token| {
        sum += logprobs[token].exp();
        sum >= mass
    });
    reached.or(order.last()).copied()
}

fn log_softmax(scores: &mut [f64]) -> Result<(), SampleError> {
    let largest = scores.iter().copied().fold(BANNED, f64::max);
    let log_total = scores.iter().map(|score| (score - largest).exp()).sum::<f64>().ln();
    scores.iter_mut().for_each(|score| *score = *score - largest - log_total);
    if largest.is_finite() { Ok(()) } else { Err(SampleError::NothingLeft) }
}
