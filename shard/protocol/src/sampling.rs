//! The sampling parameters as a shard gets them: validated, with every default filled in.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Alignment, TimestampRules};

pub type Token = u32;

/// The tokens that may be sampled: bit `id % 32` of word `id / 32` is set for each.
pub type Mask = Arc<[u32]>;

/// The default is plain greedy decoding. The logits processors apply in the order of the fields, as in transformers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SamplingMetadata {
    pub logit_bias: Vec<(Token, f32)>,
    /// Each bias is added to its run's last token if the sequence ends with the others. Negative infinity bans the run.
    pub sequence_bias: Vec<(Vec<Token>, f32)>,
    /// It covers the prompt and the output, but not an encoder-decoder's source.
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: Option<FrequencyPenalty>,
    /// Subtracted once from each token in the output.
    pub presence_penalty: Option<f32>,
    /// No run of this many tokens may occur twice.
    pub no_repeat_ngram: Option<usize>,
    /// Tokens that are banned while the output is shorter than the count beside them.
    pub banned_until: Vec<(Token, usize)>,
    /// Runs of tokens that the output may not have. Unlike a `sequence_bias`, one that begins in the prompt may end.
    pub bad_words: Vec<Vec<Token>>,
    /// No other token may be sampled.
    pub allowed: Option<Mask>,
    pub timestamps: Option<TimestampRules>,
    /// Tokens that must stand at these indexes of the output. Of two for one index, the later wins.
    pub forced: Vec<(usize, Token)>,
    /// Whether a beam's logprobs are normalized again after the logits processors.
    pub renormalize: bool,
    /// `None` for greedy decoding and beam search.
    pub random: Option<RandomSampling>,
    /// How many top logprobs to report at each position of the output, and of a prompt that is scored.
    pub top: usize,
    pub prompt_top: usize,
    pub alignment: Option<Alignment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FrequencyPenalty {
    /// OpenAI's: this much for each time that a token is in the output.
    PerUse(f32),
    /// TGI's: this much times the token's share of the sequence, prompt included.
    PerShare(f32),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RandomSampling {
    pub seed: u64,
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub typical_p: Option<f32>,
    /// Whether logprobs are taken before the four filters above, which may leave few tokens to report.
    pub logprobs_before_cuts: bool,
}
