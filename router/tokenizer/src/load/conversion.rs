//! The input and the output of a conversion from a legacy tokenizer format.

use std::collections::BTreeMap;
use std::path::Path;

use penstock_protocol::Token;
use serde_json::Value;
use tokenizers::AddedToken;

use crate::TokenizerConfig;
use crate::class::Class;
use crate::segmenter::Segmenter;

/// The added tokens that were saved with their ids.
pub(super) type Declared = BTreeMap<Token, AddedToken>;

/// What a conversion starts from.
pub(super) struct Saved<'a> {
    pub(super) folder: &'a Path,
    pub(super) class: Class,
    pub(super) settings: &'a TokenizerConfig,
    pub(super) declared: Declared,
}

#[derive(Default)]
pub(super) struct Converted {
    /// The tokenizer as tokenizer.json would describe it, without added tokens and a post-processor.
    pub(super) description: Value,
    /// Tokens that are matched whole although no setting lists them.
    pub(super) added: Vec<AddedToken>,
    pub(super) segmenter: Option<Segmenter>,
    pub(super) output_description: Option<Value>,
}
