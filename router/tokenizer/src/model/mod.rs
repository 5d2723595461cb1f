//! What cuts a word into tokens: a model of the `tokenizers` crate, or one of ours.
//!
//! The crate's models keep two heap strings for each token, and its Unigram a hash map for each node of a trie. For a
//! large vocabulary that is more memory than a small quantized model takes, and most of its start-up time.

mod bpe;
mod unigram;
mod vocabulary;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use penstock_protocol::Token;
use serde::Deserialize;
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::BpeTrainer;
use tokenizers::{
    DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Result, TokenizerImpl,
};

pub(crate) use self::bpe::{Bpe, Merges};
pub(crate) use self::unigram::Unigram;
pub(crate) use self::vocabulary::Vocabulary;

/// A model with the crate's steps around it: added tokens, normalizer, pre-tokenizer, post-processor and decoder.
pub(crate) type Pipeline =
    TokenizerImpl<Model, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

#[derive(Deserialize)]
#[serde(from = "ModelWrapper")]
pub(crate) enum Model {
    Library(Box<ModelWrapper>),
    Bpe(Vocabulary, Bpe),
    Unigram(Vocabulary, Unigram),
}

impl From<ModelWrapper> for Model {
    fn from(model: ModelWrapper) -> Self {
        Self::Library(Box::new(model))
    }
}

impl Model {
    pub(crate) fn is_bpe(&self) -> bool {
        match self {
            Self::Library(model) => matches!(**model, ModelWrapper::BPE(_)),
            Self::Bpe(..) => true,
            Self::Unigram(..) => false,
        }
    }
}

impl tokenizers::Model for Model {
    type Trainer = TrainerWrapper;

    fn tokenize(&self, word: &str) -> Result<Vec<tokenizers::Token>> {
        match self {
            Self::Library(model) => model.tokenize(word),
            Self::Bpe(vocabulary, bpe) => Ok(bpe.tokenize(vocabulary, word)),
            Self::Unigram(vocabulary, unigram) => Ok(unigram.tokenize(vocabulary, word)),
        }
    }

    fn token_to_id(&self, text: &str) -> Option<Token> {
        match self {
            Self::Library(model) => model.token_to_id(text),
            Self::Bpe(vocabulary, _) | Self::Unigram(vocabulary, _) => vocabulary.id(text),
        }
    }

    fn id_to_token(&self, id: Token) -> Option<String> {
        match self {
            Self::Library(model) => model.id_to_token(id),
            Self::Bpe(vocabulary, _) | Self::Unigram(vocabulary, _) => vocabulary.text(id).map(str::to_owned),
        }
    }

    fn get_vocab(&self) -> HashMap<String, Token> {
        match self {
            Self::Library(model) => model.get_vocab(),
            Self::Bpe(vocabulary, _) | Self::Unigram(vocabulary, _) => {
                vocabulary.iter().map(|(id, text)| (text.to_owned(), id)).collect()
            }
        }
    }

    fn get_vocab_size(&self) -> usize {
        match self {
            Self::Library(model) => model.get_vocab_size(),
            Self::Bpe(vocabulary, _) | Self::Unigram(vocabulary, _) => vocabulary.len(),
        }
    }

    fn save(&self, _: &Path, _: Option<&str>) -> Result<Vec<PathBuf>> {
        Err("Penstock saves no tokenizer".into())
    }

    /// The trait asks for one, but nothing is ever trained.
    fn get_trainer(&self) -> TrainerWrapper {
        BpeTrainer::default().into()
    }
}
