//! What a speech model reads, and what it is asked for beside tokens.

use serde::{Deserialize, Serialize};

/// One window of a recording, as the source of an encoder-decoder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Audio {
    /// A hash of the features and the heads, under which the prefix cache keeps the encoder's output.
    pub hash: [u8; 32],
    pub mel_bins: usize,
    /// The log-mel spectrogram, one frame after another.
    pub features: Vec<f32>,
    /// The cross-attention heads that an [`Alignment`] with it reads, each as a layer and a head.
    pub alignment_heads: Vec<[usize; 2]>,
    /// The hash of a window that the prefix cache drops for this one. In a long recording it is the window before, or
    /// the cache would grow with the recording.
    pub follows: Option<[u8; 32]>,
}

impl Audio {
    /// The encoder has one position for this many frames.
    pub const STRIDE: usize = 2;

    pub fn positions(&self) -> usize {
        self.features.len() / self.mel_bins / Self::STRIDE
    }
}

/// Whisper's rules for an output with timestamps: it begins with one, they come in pairs and never go back, and one is
/// due when they are together likelier than any other token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimestampRules {
    /// The end token. Those below it are text.
    pub end: u32,
    /// The timestamp of the window's start. All tokens from it on are timestamps, and the one before it turns them off.
    pub first: u32,
    /// How many steps after `first` the output's first timestamp may be.
    pub latest_start: Option<u32>,
}

/// Asks where in an [`Audio`] each token of a prompt is spoken. The prompt must be scored, so that all of it is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alignment {
    /// How many of the prompt's first tokens are left out.
    pub skipped: usize,
    /// How many of the encoder's first positions are not padding.
    pub positions: usize,
    /// The width of the median filter that smooths the attention weights. It is odd.
    pub filter_width: usize,
}
