//! The tokenizer in a GGUF file's metadata, made to give the ids that the original gives in transformers.
//!
//! llama.cpp's converter keeps the vocabulary and names the rest. So the steps around the vocabulary are those of the
//! class that the original most likely had, and what the converter changed in the tokens is undone.

mod generation;
mod keys;
mod ranks;
mod settings;
mod splitting;
#[cfg(test)]
mod tests;
mod tokens;

use penstock_gguf::Metadata;
use penstock_protocol::LoadError;
use serde_json::{Value, json};
use tokenizers::ModelWrapper;
use tokenizers::models::bpe::Vocab;
use tokenizers::models::wordpiece::WordPiece;

pub use self::generation::gguf_generation_config;
use self::splitting::Splitting;
use self::tokens::Tokens;
use super::framing::{frame, pairing};
use super::{description, pipeline};
use crate::class::Class;
use crate::model::{Bpe, Model, Unigram};
use crate::{Tokenizer, TokenizerConfig};

impl Tokenizer {
    pub fn from_gguf(metadata: &Metadata) -> Result<Self, LoadError> {
        let (class, settings) = (keys::class(metadata)?, TokenizerConfig::from_gguf(metadata, None)?);
        let splitting = matches!(class, Class::Gpt2 | Class::Roberta).then(|| Splitting::of(metadata)).transpose()?;
        let mut steps = match splitting {
            Some(splitting) => splitting.steps(metadata)?,
            None => class_steps(metadata, class, &settings)?,
        };
        // The crate reads a model only from JSON, so it gets an empty one, which is then replaced.
        steps["model"] = json!({"type": "WordLevel", "vocab": {}, "unk_token": ""});
        let failed = |error: tokenizers::Error| keys::damaged(metadata, error);
        let mut input = description::build(&steps).map_err(failed)?;
        let tokens = Tokens::read(metadata, class)?;
        let added = tokens.added(metadata, class)?;
        input.with_model(model(metadata, class, splitting, tokens, &settings)?);
        description::add_tokens(&mut input, &added).map_err(failed)?;

        // A decoder may have a unigram vocabulary too, so for that kind the file says what goes around a text.
        let frame = frame(
            if matches!(class, Class::T5 | Class::XlmRoberta) { Class::Generic } else { class },
            &settings,
            &input,
        )?;
        let mut tokenizer = Tokenizer::new(input, None).map_err(failed)?;
        (tokenizer.pairing, tokenizer.frame) = (pairing(class, &frame), frame);
        // DistilBERT is converted as a BERT with one token type.
        if class != Class::Bert || metadata.get::<usize>("tokenizer.ggml.token_type_count")? == Some(1) {
            tokenizer.pairing.drop_segments();
        }
        if !tokenizer.input.get_model().is_bpe() {
            tokenizer.cleans_up = Some(metadata.get("tokenizer.ggml.clean_spaces")?.unwrap_or(false));
        }
        Ok(tokenizer)
    }
}

fn class_steps(metadata: &Metadata, class: Class, settings: &TokenizerConfig) -> Result<Value, LoadError> {
    let rules = metadata.get("tokenizer.ggml.precompiled_charsmap")?.and_then(pipeline::precompiled);
    let mut steps = pipeline::of(class, settings, rules)?;
    // Transformers follows Phi-3's tokenizer.json, which puts a space before every stretch between added tokens.
    if class == Class::Llama && keys::architecture(metadata)? == "phi3" && keys::prepend_scheme(metadata)?.is_none() {
        let prepend = json!({"type": "Prepend", "prepend": "▁"});
        steps["normalizer"] = pipeline::normalizers(None, vec![prepend, pipeline::replace(" ", "▁")]);
        steps["pre_tokenizer"] = Value::Null;
    }
    Ok(steps)
}

fn model(
    metadata: &Metadata,
    class: Class,
    splitting: Option<&Splitting>,
    tokens: Tokens,
    settings: &TokenizerConfig,
) -> Result<Model, LoadError> {
    let unknown = settings.special_token("unk_token").and_then(|text| tokens.vocabulary.id(text));
    let required_unknown = || unknown.ok_or_else(|| keys::damaged(metadata, "it has no token for unknown text"));
    Ok(match class {
        Class::Bert => {
            let unknown = tokens.vocabulary.text(required_unknown()?).unwrap_or_default().to_owned();
            let vocabulary: Vocab = tokens.vocabulary.iter().map(|(id, text)| (text.to_owned(), id)).collect();
            let model = WordPiece::builder().vocab(vocabulary).unk_token(unknown).build();
            ModelWrapper::from(model.map_err(|error| keys::damaged(metadata, error))?).into()
        }
        Class::T5 | Class::XlmRoberta => {
            let unigram = Unigram::new(&tokens.vocabulary, ranks::scores(metadata, &tokens)?, required_unknown()?);
            Model::Unigram(tokens.vocabulary, unigram)
        }
        _ => {
            let bpe = Bpe {
                merges: ranks::merges(metadata, &tokens)?,
                ignore_merges: splitting.is_some_and(|splitting| splitting.ignore_merges),
                byte_fallback: splitting.is_none(),
                unknown: unknown.filter(|_| splitting.is_none()),
            };
            Model::Bpe(tokens.vocabulary, bpe)
        }
    })
}
