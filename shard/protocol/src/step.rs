//! The one kind of step, and its result.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Block, SamplingMetadata, SequenceId, Token};

/// As an entry's only token: the one that the step before sampled for this sequence, which the router has yet to hear.
pub const LAST_SAMPLED: Token = Token::MAX;

/// A shard works through the fields in order. Within a layer it stores every entry's keys before any entry attends, so
/// an entry may read blocks that another entry of the same step fills.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    pub number: u64,
    pub changes: Vec<Change>,
    /// Blocks to copy: from, to.
    pub copies: Vec<(Block, Block)>,
    pub sources: Vec<Source>,
    pub entries: Vec<Entry>,
    /// Whether [`Masks`] follow. The router builds them while the forward pass runs.
    pub masked: bool,
}

/// The tokens that a grammar allows next: bit `id % 32` of word `id / 32`.
pub type Mask = Arc<[u32]>;

/// One for each sequence under a grammar that wants a token of this step, and has not ended meanwhile.
pub type Masks = HashMap<SequenceId, Mask>;

impl Step {
    /// Whether there is nothing to compute.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.sources.is_empty()
    }
}

/// A change to the shard's copy of the sequences.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    Open {
        sequence: SequenceId,
        sampling: Arc<SamplingMetadata>,
        /// How many of the sequence's tokens, sent now or later, are not output.
        prompt_len: usize,
        /// See [`RopeLength`](crate::RopeLength).
        rope_length: usize,
        /// The tokens before the first entry's, whose keys are cached.
        tokens: Vec<Token>,
        source: Option<SourceView>,
    },
    Fork {
        from: SequenceId,
        to: SequenceId,
    },
    Close(SequenceId),
}

/// A source to encode whole, and the blocks for the keys and values that the decoder reads from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    pub tokens: Vec<Token>,
    pub table: Vec<Block>,
}

/// Where an encoded source is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceView {
    pub len: usize,
    pub table: Vec<Block>,
}

/// Some tokens of one sequence to compute.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub sequence: SequenceId,
    /// The position of the first token.
    pub position: usize,
    pub tokens: Vec<Token>,
    /// One for each cache group.
    pub tables: Vec<TableEdit>,
    /// Prompt tokens to score: the one that follows each of the first so many of `tokens`.
    pub score: Vec<Token>,
    pub want: Want,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableEdit {
    pub keep: usize,
    pub append: Vec<Block>,
}

/// What to return for the position after an entry's last token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Want {
    Nothing,
    /// A token for each of these choices of the request.
    Sample(Range<u32>),
    /// Up to this many continuations of a beam, best first.
    Candidates(usize),
    /// A token for this choice, and then one after each token of the draft for as long as the draft was right. The entry
    /// has one token, and its tables have places for the draft. No token may be forced at any of these positions, and no
    /// other step may be in flight. The sequence's next entry starts after the last token that is to stand.
    Verify {
        choice: u32,
        draft: Draft,
    },
}

/// A guess at the tokens that follow an entry's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Draft {
    Tokens(Vec<Token>),
    /// Up to `most` tokens from the draft model. `source` is given with a sequence's first draft only.
    Model {
        most: usize,
        source: Vec<Token>,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepOutput {
    pub number: u64,
    /// One for each entry that wants or scores something. An error fails that sequence alone.
    pub outcomes: Vec<(SequenceId, Result<Outcome, StepFailure>)>,
}

/// Why one entry of a step has no outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum StepFailure {
    #[error("the model's logits are not finite; its weights may be damaged, or too large for this --dtype")]
    LogitsNotFinite,
    #[error("the model's output is not finite. If it is served in float16, try --dtype float32")]
    PooledNotFinite,
    #[error("the request's penalties, bans and grammar leave no token with a finite score")]
    NoTokenLeft,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub prompt_logprobs: Vec<Sampled>,
    /// How many tokens the draft had.
    pub drafted: usize,
    /// Those of them that were right. `next` follows the last.
    pub accepted: Vec<Sampled>,
    /// The samples or the candidates.
    pub next: Vec<TokenLogprob>,
    /// The likeliest next tokens, best first.
    pub top: Vec<TokenLogprob>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenLogprob {
    pub token: Token,
    pub logprob: f32,
}

/// A token in its place, with the likeliest tokens for that place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampled {
    pub chosen: TokenLogprob,
    pub top: Vec<TokenLogprob>,
}
