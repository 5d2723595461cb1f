//! Sampling instructions for a row of logits. They are plain data, so the device runs them and only a few values a row
//! come back.

use std::sync::Arc;

/// How to sample from one row of logits. The stages run in the order of the fields.
#[derive(Clone, Debug)]
pub struct SampleRequest {
    pub log_softmax: LogSoftmax,
    /// Logit biases, penalties and bans, which are applied in order.
    pub edits: Vec<(u32, LogitEdit)>,
    /// A grammar's token mask, which bans every token whose bit (`id % 32` of word `id / 32`) is clear.
    pub allowed: Option<Arc<[u32]>>,
    pub filter: Option<Filter>,
    pub samplers: Vec<Sampler>,
    /// How many top logprobs to report.
    pub top: usize,
}

/// When the log-softmax turns logits into logprobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogSoftmax {
    /// After the edits and the filter, so the result is a distribution.
    Last,
    /// Only before the edits, as in transformers' beam search. It allows no filter and no random sampling.
    First,
    /// Before the edits and after them, as in a beam search that renormalizes.
    Both,
}

#[derive(Clone, Copy, Debug)]
pub enum LogitEdit {
    /// The repetition penalty: it divides a positive logit and multiplies a negative one.
    Penalize(f32),
    /// A logit bias. Negative infinity bans the token.
    Add(f32),
}

impl LogitEdit {
    pub(crate) fn apply(self, value: f32) -> f32 {
        match self {
            LogitEdit::Penalize(penalty) if value > 0.0 => value / penalty,
            LogitEdit::Penalize(penalty) => value * penalty,
            LogitEdit::Add(amount) => value + amount,
        }
    }
}

/// Temperature and the truncation samplers, applied in the order of the fields, as in transformers. Tokens that tie at
/// a cutoff are all kept.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    /// Whether the reported logprobs are those from before top-k, top-p and the other cutoffs. The sampled token is the
    /// same either way.
    pub logprobs_before_cuts: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Sampler {
    /// The likeliest token. A tie goes to the lowest id.
    Greedy,
    /// Multinomial sampling: the token at this point, in `0.0..1.0`, of the cumulative distribution in id order.
    Random(f64),
    /// This token, for its logprob.
    Forced(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenLogprob {
    pub token: u32,
    pub logprob: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SampleOutput {
    /// One token for each of the request's samplers.
    pub sampled: Vec<TokenLogprob>,
    /// The top logprobs, best first. Tokens that were banned, or cut off before the logprobs were taken, are left out.
    pub top: Vec<TokenLogprob>,
}

/// It fails one row, and the other rows are still sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SampleError {
    #[error("the model's logits are not finite; its weights may be damaged, or too large for this --dtype")]
    NotFinite,
    #[error("the request's penalties, bans and grammar leave no token with a finite score")]
    NothingLeft,
}
