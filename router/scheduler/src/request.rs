//! What the scheduler is asked for, and what it reports.

use std::ops::Range;
use std::sync::Arc;

use penstock_protocol::{AdapterId, Audio, Image, Sampled, SamplingMetadata, Token};

use crate::failure::Failure;

pub type RequestId = u64;

#[derive(Clone, Debug)]
pub struct Request {
    /// What the encoder reads. It is empty for a model without one.
    pub source: Vec<Token>,
    /// What the encoder of a speech model reads in place of a `source`.
    pub audio: Option<Arc<Audio>>,
    /// What the decoder starts from.
    pub prompt: Vec<Token>,
    /// The images in the prompt, in the order of their positions.
    pub images: Vec<PromptImage>,
    pub max_new_tokens: usize,
    pub end_tokens: Vec<Token>,
    pub sampling: Arc<SamplingMetadata>,
    pub search: Search,
    /// Whether to report the logprob of each prompt token but the first.
    pub score_prompt: bool,
    /// Only requests with the same salt, or with none, share blocks of the prefix cache.
    pub cache_salt: Option<String>,
    /// The shards must have it loaded for as long as the request lasts.
    pub adapter: Option<AdapterId>,
}

/// One tile or crop of an image, and its place in a prompt.
#[derive(Clone, Debug)]
pub struct PromptImage {
    pub image: Arc<Image>,
    /// The positions that take the vision tower's output rows in place of their tokens' embeddings, in order. There are
    /// several ranges if tokens stand between the rows, as Pixtral's line breaks do.
    pub rows: Vec<Range<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Search {
    /// This many outputs, each decoded by itself after one shared prefill.
    Choices(u32),
    Beams(Beams),
}

impl Search {
    pub fn beams(&self) -> usize {
        match self {
            Search::Choices(_) => 1,
            Search::Beams(beams) => beams.width,
        }
    }

    /// How many outputs the request gives.
    pub fn choices(&self) -> u32 {
        match self {
            Search::Choices(count) => *count,
            Search::Beams(_) => 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Beams {
    pub width: usize,
    /// A finished output's logprob is divided by its length to this power.
    pub length_penalty: f32,
    pub early_stopping: EarlyStopping,
}

/// When a search ends, once it has as many finished outputs as beams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EarlyStopping {
    /// Transformers' `true`.
    AtOnce,
    /// Transformers' `false`: when no live beam, at its present length, beats the worst of them.
    WhenUnlikely,
    /// Transformers' `"never"`: when no live beam could beat the worst of them at any length.
    WhenImpossible,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request has left the queue, and the prefix cache spared it this many prompt or source tokens.
    Started {
        cached_tokens: usize,
    },
    PromptLogprobs(Vec<Sampled>),
    /// The answer to an [`Alignment`](penstock_protocol::Alignment), which comes before the first token.
    Aligned(Vec<u32>),
    Token {
        choice: u32,
        sampled: Sampled,
        finish: Option<Finish>,
    },
    /// A pooling request's only event: a vector for each of its inputs, in order.
    Pooled(Vec<Vec<f32>>),
    /// The whole request has failed, with all its choices.
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    /// Reported too when the last token allowed is an end token.
    Length,
}

impl Request {
    /// How many positions the encoder computes for it.
    pub fn source_len(&self) -> usize {
        self.audio.as_ref().map_or(self.source.len(), |audio| audio.positions())
    }

    /// Why the output ends if `token` is its `count`th.
    pub(crate) fn finish(&self, token: Token, count: usize) -> Option<Finish> {
        if count == self.max_new_tokens {
            return Some(Finish::Length);
        }
        self.end_tokens.contains(&token).then_some(Finish::EndToken)
    }
}
