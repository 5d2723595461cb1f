//! The three ways in which a model is served.

use std::fmt;

use crate::spec::ModelSpec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelKind {
    /// It continues a prompt.
    Decoder,
    /// It encodes a source, and generates an output that attends to it.
    EncoderDecoder,
    /// It pools its hidden states to classify or embed a text, whether its layers are an encoder, a decoder or both.
    Pooling,
}

impl ModelKind {
    pub(crate) fn of(spec: &ModelSpec) -> Self {
        match (spec.network.head.pooler(), &spec.network.encoder) {
            (Some(_), _) => Self::Pooling,
            (None, Some(_)) => Self::EncoderDecoder,
            (None, None) => Self::Decoder,
        }
    }
}

impl fmt::Display for ModelKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Decoder => "a decoder",
            Self::EncoderDecoder => "an encoder-decoder",
            Self::Pooling => "a classifier or an embedder",
        })
    }
}
