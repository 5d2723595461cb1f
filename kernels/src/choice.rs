//! What to do with a row of logits, as plain data, so that only a few values a row leave the device.

use std::sync::Arc;

/// The steps run in the order of the fields.
#[derive(Clone, Debug)]
pub struct Choice {
    pub scale: Scale,
    /// Applied in order.
    pub edits: Vec<(u32, Edit)>,
    /// Bans every token but these: bit `id % 32` of word `id / 32`.
    pub allowed: Option<Arc<[u32]>>,
    pub filter: Option<Filter>,
    pub picks: Vec<Pick>,
    /// How many of the likeliest tokens to report.
    pub top: usize,
}

/// When logits become logprobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scale {
    /// After the edits and the filter, so the result is a distribution.
    Last,
    /// Before the edits and never again, as in transformers' beam search. It takes no filter and no draw.
    First,
    /// Before the edits and after them, as in a beam search that renormalizes.
    Both,
}

#[derive(Clone, Copy, Debug)]
pub enum Edit {
    /// Divides a positive value by this and multiplies a negative one.
    Penalize(f32),
    /// Negative infinity bans the token.
    Add(f32),
}

impl Edit {
    pub(crate) fn apply(self, value: f32) -> f32 {
        match self {
            Edit::Penalize(penalty) if value > 0.0 => value / penalty,
            Edit::Penalize(penalty) => value * penalty,
            Edit::Add(amount) => value + amount,
        }
    }
}

/// Applied in the order of the fields, which is transformers'. Tokens that tie at a cut are all kept.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    /// Whether the logprobs, and the likeliest tokens, are those from before the cuts. A draw is the same either way.
    pub logprobs_before_cuts: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Pick {
    /// The likeliest token; of equals, the lowest id.
    Best,
    /// The token at this point, in `0.0..1.0`, of the cumulative distribution in id order.
    Draw(f64),
    Token(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scored {
    pub token: u32,
    pub logprob: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Chosen {
    /// One for each of the choice's picks.
    pub picked: Vec<Scored>,
    /// Best first, without the tokens that were banned, or cut before their logprobs were taken.
    pub top: Vec<Scored>,
}

/// Fails one row and leaves the others be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChoiceError {
    #[error("the model's logits are not finite; its weights may be damaged, or too large for this --dtype")]
    NotFinite,
    #[error("the request's penalties, bans and grammar leave no token with a finite score")]
    NothingLeft,
}
