//! What a model is for, and what the router must know of it for that.

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_protocol::Token;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::error::Error;
use crate::service::transcriber::Transcriber;

#[derive(Clone, Debug, Default)]
pub enum Task {
    #[default]
    Generate,
    Classify(Classifier),
    Embed(Embedder),
    Transcribe(Arc<Transcriber>),
}

#[derive(Clone, Debug)]
pub struct Classifier {
    /// The labels, in the order of the model's logits.
    pub labels: Vec<String>,
    /// The activation that transformers' pipeline applies.
    pub activation: ScoreActivation,
    /// The activation that sentence-transformers' `CrossEncoder` applies.
    pub rerank_activation: ScoreActivation,
    pub prompts: Prompts,
    /// A token that each input must have, since the head reads the model's output there.
    pub end_token: Option<Token>,
}

#[derive(Clone, Debug, Default)]
pub struct Embedder {
    /// The model's output is truncated to this many dimensions.
    pub dimensions: usize,
    /// Whether the model ends by scaling its output to unit length, which the shards leave undone.
    pub normalizes: bool,
    /// Whether its vectors have unit length.
    pub is_normalized: bool,
    /// Where sentence-transformers cuts a text, if the model was saved for that library.
    pub length: Option<usize>,
    pub prompts: Prompts,
    /// Whether a prompt's tokens count in the pooling.
    pub pools_prompt: bool,
}

/// What sentence-transformers may put before a text, or before the first of a pair.
#[derive(Clone, Debug, Default)]
pub struct Prompts {
    pub by_name: BTreeMap<String, String>,
    pub default: Option<String>,
}

/// How logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ScoreActivation {
    #[serde(alias = "SOFTMAX")]
    Softmax,
    #[serde(alias = "SIGMOID")]
    Sigmoid,
    #[serde(alias = "NONE")]
    None,
}

impl ScoreActivation {
    pub(crate) fn apply(self, logits: &mut [f32]) {
        match self {
            Self::Softmax => {
                let greatest = logits.iter().copied().fold(f32::MIN, f32::max);
                logits.iter_mut().for_each(|logit| *logit = (*logit - greatest).exp());
                let sum: f32 = logits.iter().sum();
                logits.iter_mut().for_each(|weight| *weight /= sum);
            }
            Self::Sigmoid => logits.iter_mut().for_each(|logit| *logit = 1.0 / (1.0 + (-*logit).exp())),
            Self::None => {}
        }
    }
}

impl Task {
    /// Its name among transformers' pipelines.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Generate => "text-generation",
            Self::Classify(_) => "text-classification",
            Self::Embed(_) => "feature-extraction",
            Self::Transcribe(_) => "automatic-speech-recognition",
        }
    }

    pub fn generates(&self) -> bool {
        matches!(self, Self::Generate)
    }

    /// Whether it classifies or embeds, and so has no decoder and no KV cache.
    pub fn pools(&self) -> bool {
        matches!(self, Self::Classify(_) | Self::Embed(_))
    }

    pub(super) fn prompts(&self) -> Option<&Prompts> {
        match self {
            Self::Generate | Self::Transcribe(_) => None,
            Self::Classify(Classifier { prompts, .. }) | Self::Embed(Embedder { prompts, .. }) => Some(prompts),
        }
    }

    /// Makes the error for a request that wants the model to do something else. `wanted` follows "does not".
    pub(crate) fn mismatch(&self, wanted: &str) -> Error {
        let (does, routes) = match self {
            Self::Generate => ("generates text", "/generate or /v1/chat/completions"),
            Self::Classify(Classifier { labels, .. }) if labels.len() == 1 => ("scores text", "/v1/rerank or /predict"),
            Self::Classify(_) => ("classifies text", "/predict"),
            Self::Embed(_) => ("embeds text", "/v1/embeddings or /predict"),
            Self::Transcribe(_) => {
                let reason =
                    "this model transcribes speech, and reads no text; send a recording to /v1/audio/transcriptions";
                return Error::malformed(reason);
            }
        };
        Error::malformed(format!("this model {does}, and does not {wanted}; send the request to {routes}"))
    }
}
