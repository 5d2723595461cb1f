//! What a transcription is asked for, and what it gives.

use penstock_protocol::Token;
use serde::Serialize;
use utoipa::ToSchema;

use crate::service::params::SamplingParams;
use crate::service::transcriber::{Language, LongFormRules};

#[derive(Clone, Default)]
pub struct SpeechOptions {
    /// Whether the text is to be English, whatever the speech is in.
    pub translates: bool,
    /// Without it, or with `auto`, the language is detected.
    pub language: Option<String>,
    /// Text that the speech is taken to follow, which sets its style and its spellings.
    pub prompt: Option<String>,
    pub timestamps: Timestamps,
    pub rules: LongFormRules,
    /// A longer recording is refused.
    pub most_seconds: Option<f64>,
    /// A length is that of each window's output.
    pub params: SamplingParams,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Timestamps {
    /// A long recording has segments all the same, since they say where its next window starts.
    #[default]
    None,
    Segments,
    Words,
}

/// All its times are seconds from the start of the recording.
pub struct Transcript {
    pub text: String,
    /// The language of the speech.
    pub language: Language,
    pub duration: f64,
    pub segments: Vec<Segment>,
    pub words: Vec<Word>,
    /// The encoder's positions, for all windows.
    pub input_tokens: usize,
    pub output_tokens: usize,
}

#[derive(Default, Serialize, ToSchema)]
#[schema(as = TranscriptionSegment)]
pub struct Segment {
    pub id: usize,
    /// Where its window starts, in hundredths of a second. The fields from `temperature` on are also its window's.
    pub seek: usize,
    pub start: f64,
    pub end: f64,
    pub text: String,
    #[schema(value_type = Vec<u32>)]
    pub tokens: Vec<Token>,
    pub temperature: f32,
    pub avg_logprob: f32,
    /// How well the text compresses, as OpenAI measures it.
    pub compression_ratio: f32,
    pub no_speech_prob: f32,
}

#[derive(Debug, PartialEq, Serialize, ToSchema)]
#[schema(as = TranscriptionWord)]
pub struct Word {
    pub word: String,
    pub start: f64,
    pub end: f64,
}
