//! The one kind of step, and its result.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{AdapterId, Audio, Block, Encode, ImageKey, Mask, PlacedImage, SamplingMetadata, StateSlot, Token};

pub type SequenceId = u64;

/// As an entry's only token, it stands for the token that the step before sampled for this sequence. That lets the router
/// plan a step before it has the previous step's output.
pub const LAST_SAMPLED: Token = Token::MAX;

/// A shard works through the fields in order. Within a layer it stores every entry's keys before any entry attends, so
/// an entry may read blocks that another entry of the same step fills.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    pub number: u64,
    pub changes: Vec<Change>,
    /// KV cache blocks to copy on write, as (from, to).
    pub copies: Vec<(Block, Block)>,
    pub sources: Vec<Source>,
    /// The images that leave the encoder cache.
    pub evicted_images: Vec<ImageKey>,
    pub encodes: Vec<Encode>,
    pub entries: Vec<Entry>,
    /// Whether [`Masks`] follow. The router builds them while the forward pass runs.
    pub masked: bool,
    /// Whether the router needs the [`ModelDrafts`] to build them. The shard sends those before its forward pass.
    pub reports_drafts: bool,
}

/// The masks of each sequence under a grammar that samples in this step and has not ended meanwhile: one for its next
/// token, and one after each token of its draft, as far as the grammar allows those.
pub type Masks = HashMap<SequenceId, Vec<Mask>>;

/// The tokens that the draft model has proposed in a step, for each sequence that asked.
pub type ModelDrafts = Vec<(SequenceId, Vec<Token>)>;

impl Step {
    /// Whether there is nothing to compute.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.sources.is_empty() && self.encodes.is_empty()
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
        adapter: Option<AdapterId>,
    },
    /// Follows the opening of a sequence whose prompt has images, which are in the order of their positions.
    Images {
        sequence: SequenceId,
        images: Arc<[PlacedImage]>,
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
    /// What a speech model reads in place of tokens.
    pub audio: Option<Arc<Audio>>,
    pub table: Vec<Block>,
    pub adapter: Option<AdapterId>,
}

impl Source {
    pub fn of_tokens(tokens: Vec<Token>, table: Vec<Block>) -> Self {
        Self { tokens, audio: None, table, adapter: None }
    }

    /// How many rows the encoder has for it.
    pub fn positions(&self) -> usize {
        self.audio.as_ref().map_or(self.tokens.len(), |audio| audio.positions())
    }
}

/// Where an encoded source's keys and values are in the KV cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceView {
    pub len: usize,
    pub table: Vec<Block>,
}

/// Some tokens of one sequence to compute: a prefill chunk, a decode token, or a whole input to pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub sequence: SequenceId,
    /// The position of the first token.
    pub position: usize,
    pub tokens: Vec<Token>,
    /// The change to the sequence's block table in each cache group.
    pub tables: Vec<TableEdit>,
    pub state: StateSpan,
    /// The prompt tokens whose logprobs are wanted. `score[i]` is the token that follows `tokens[i]`.
    pub score: Vec<Token>,
    pub want: Want,
}

/// Where an entry's recurrent state comes from and goes to. It is empty for a model without recurrent layers.
///
/// An entry may store to the slot that it starts from. It never starts from a slot that another entry of its step
/// stores to, and no two stores of a step go to one slot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateSpan {
    /// The slot with the state before the first token. Without one, the state starts as zeros.
    pub from: Option<StateSlot>,
    /// The rows after which the state is stored, in ascending order, each with its slot. Rows count from the entry's
    /// first token, and go on through its draft. Those past the end of a short draft are skipped.
    pub stores: Vec<(usize, StateSlot)>,
}

/// Keeps the first `keep` blocks of a block table, and appends others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableEdit {
    pub keep: usize,
    pub append: Vec<Block>,
}

/// What an entry wants back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Want {
    /// The entry is a prefill chunk that does not reach the end of its prompt.
    Nothing,
    /// The next token, once for each of these choices of the request.
    Sample(Range<u32>),
    /// Up to this many continuations of a beam, best first.
    Candidates(usize),
    /// Speculative decoding: a token for this choice, and one more after each draft token for as long as the draft
    /// matches. The entry has one token, and its block tables have room for the draft. No token may be forced at any of
    /// these positions, and no other step may be in flight. The sequence's next entry starts after the last accepted token.
    Verify { choice: u32, draft: Draft },
    /// The pooled vector of all the entry's tokens. The fields are those of a [`PoolingInput`].
    Pool { types: Vec<u8>, unpooled: usize, adapter: Option<AdapterId> },
}

/// A text, or a pair of texts, to classify or embed, with its special tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolingInput {
    pub tokens: Vec<Token>,
    /// The token type ids. An empty list means that all are 0.
    pub types: Vec<u8>,
    /// How many of the first tokens are a prompt that the pooling leaves out.
    pub unpooled: usize,
    pub adapter: Option<AdapterId>,
}

impl Entry {
    /// The entry that pools `input`. `sequence` only names the outcome: it is never opened, and has no KV cache blocks.
    pub fn pooling(sequence: SequenceId, PoolingInput { tokens, types, unpooled, adapter }: PoolingInput) -> Self {
        let want = Want::Pool { types, unpooled, adapter };
        Self { sequence, position: 0, tokens, tables: Vec::new(), state: StateSpan::default(), score: Vec::new(), want }
    }
}

/// Proposed tokens to follow an entry's, for speculative decoding.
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
    /// There is one for each entry that wants or scores something. An error fails that sequence alone.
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
    /// The draft's tokens that were accepted. `next` follows the last of them.
    pub accepted: Vec<Sampled>,
    /// The sampled tokens, or a beam's candidates.
    pub next: Vec<TokenLogprob>,
    /// The top logprobs for the next token, best first.
    pub top: Vec<TokenLogprob>,
    /// The embedding, or a classifier's logits.
    pub pooled: Vec<f32>,
    /// For an [`Alignment`](crate::Alignment), the encoder's position at which each token is reached.
    pub aligned: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenLogprob {
    pub token: Token,
    pub logprob: f32,
}

/// A token with its logprob, and the top logprobs at its position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampled {
    pub chosen: TokenLogprob,
    pub top: Vec<TokenLogprob>,
}
