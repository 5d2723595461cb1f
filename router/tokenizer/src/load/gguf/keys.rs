//! The keys that several parts of the tokenizer are read from.

use std::fmt::Display;

use penstock_gguf::{Metadata, Strings};
use penstock_protocol::{LoadError, Token};

use crate::class::Class;

const MODEL: &str = "tokenizer.ggml.model";
pub(super) const PRE: &str = "tokenizer.ggml.pre";
pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
pub(super) const MERGES: &str = "tokenizer.ggml.merges";
pub(super) const ADD_SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";

pub(super) fn damaged(metadata: &Metadata, why: impl Display) -> LoadError {
    LoadError::new(
        format!("cannot read the tokenizer in {}: {:.400}", metadata.file, why.to_string()),
        "Download the file again, or convert the model again with llama.cpp's convert_hf_to_gguf.py.",
    )
}

pub(super) fn architecture(metadata: &Metadata) -> Result<&str, LoadError> {
    Ok(metadata.get("general.architecture")?.unwrap_or_default())
}

/// Where SentencePiece's space goes, if the original's tokenizer.json said so.
pub(super) fn prepend_scheme(metadata: &Metadata) -> Result<Option<&str>, LoadError> {
    metadata.get("tokenizer.ggml.metaspace.prepend_scheme")
}

pub(super) fn template(metadata: &Metadata) -> Result<Option<&str>, LoadError> {
    metadata.get("tokenizer.chat_template")
}

/// The class of transformers that treats text as this tokenizer does. Gemma's stands for every SentencePiece BPE that
/// puts no space before a text, and GPT-2's and RoBERTa's for every byte-level one.
pub(super) fn class(metadata: &Metadata) -> Result<Class, LoadError> {
    let architecture = architecture(metadata)?;
    let is_unprefixed = metadata.get(ADD_SPACE_PREFIX)? == Some(false) || prepend_scheme(metadata)? == Some("never");
    Ok(match metadata.require(MODEL)? {
        "gemma4" => Class::Gemma,
        "gpt2" if metadata.get(PRE)? == Some("gemma4") => Class::Gemma,
        "gpt2" if architecture == "bert" => Class::Roberta,
        "gpt2" => Class::Gpt2,
        "llama" if is_unprefixed => Class::Gemma,
        "llama" => Class::Llama,
        "t5" if architecture.contains("bert") => Class::XlmRoberta,
        "t5" => Class::T5,
        "bert" => Class::Bert,
        "no_vocab" | "none" => return Err(metadata.invalid(MODEL, "it was saved without a tokenizer")),
        _ => return Err(metadata.invalid(MODEL, "Penstock implements gpt2, llama, gemma4, t5 and bert")),
    })
}

/// The id of the token that GGUF calls `name`, such as `eos`. As in llama.cpp, one outside the vocabulary is none.
pub(super) fn token_id(metadata: &Metadata, name: &str) -> Result<Option<Token>, LoadError> {
    let usual = match (metadata.require(MODEL)?, name) {
        ("llama", "unknown") => Some(0),
        ("llama", "bos") => Some(1),
        ("llama", "eos") => Some(2),
        _ => None,
    };
    let count = metadata.require::<&Strings>(TOKENS)?.len();
    let id = metadata.get::<i64>(&format!("tokenizer.ggml.{name}_token_id"))?.or(usual);
    Ok(id.and_then(|id| Token::try_from(id).ok()).filter(|&id| (id as usize) < count))
}

pub(super) fn has_token(metadata: &Metadata, text: &str) -> Result<bool, LoadError> {
    Ok(metadata.require::<&Strings>(TOKENS)?.iter().any(|token| token == text.as_bytes()))
}

/// Refuses a list under `key` that does not have an entry for each token.
pub(super) fn check_length(metadata: &Metadata, key: &str, length: usize) -> Result<(), LoadError> {
    match metadata.require::<&Strings>(TOKENS)?.len() {
        count if length < count => Err(metadata.invalid(key, &format!("there are {count} tokens"))),
        _ => Ok(()),
    }
}
