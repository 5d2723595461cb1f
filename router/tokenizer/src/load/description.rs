//! Builds a tokenizer from the contents of a tokenizer.json, after checking what the `tokenizers` crate takes on trust.

use std::panic::{AssertUnwindSafe, catch_unwind};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;
use tokenizers::{AddedToken, Normalizer, Result};

use crate::charsmap::Charsmap;
use crate::model::Pipeline;
use crate::sentencepiece::LONGEST_PIECE;

pub(super) fn build(description: &Value) -> Result<Pipeline> {
    check_normalizer(&description["normalizer"])?;
    check_post_processor(&description["post_processor"])?;
    check_model(&description["model"])?;
    // The checks cover the faults that the crate is known to panic on. Any other panic is caught and becomes an error.
    let built = catch_unwind(AssertUnwindSafe(|| Pipeline::deserialize(description)));
    Ok(built.or(Err("its parts do not fit together"))??)
}

pub(super) fn add_tokens(tokenizer: &mut Pipeline, tokens: &[AddedToken]) -> Result<()> {
    for token in tokens.iter().filter(|token| token.normalized) {
        let mut text = token.content.as_str().into();
        tokenizer.get_normalizer().map(|normalizer| normalizer.normalize(&mut text)).transpose()?;
        if text.is_empty() {
            return Err(format!("the added token {:?} is empty once it is normalized", token.content).into());
        }
    }
    tokenizer.add_tokens(tokens.iter().cloned()).map(drop)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn check_normalizer(normalizer: &Value) -> Result<()> {
    if normalizer["type"] == "Precompiled" || normalizer.get("precompiled_charsmap").is_some() {
        let encoded = normalizer["precompiled_charsmap"].as_str().ok_or("its normalizer has no character map")?;
        Charsmap::parse(&BASE64_STANDARD.decode(encoded)?)?;
    }
    items(&normalizer["normalizers"]).try_for_each(check_normalizer)
}

fn check_post_processor(processor: &Value) -> Result<()> {
    for part in items(&processor["single"]) {
        let token = part["SpecialToken"]["id"].as_str();
        if part["Sequence"]["id"] != "A" && token.is_none_or(|token| processor["special_tokens"][token].is_null()) {
            return Err(format!("its `post_processor` uses {part}, which it does not define").into());
        }
    }
    items(&processor["processors"]).try_for_each(check_post_processor)
}

/// Whether a post-processor can be given two texts. Only encoders are, so one that cannot is no fault.
pub(super) fn takes_pairs(processor: &Value) -> bool {
    let is_defined = |part: &Value| {
        part["SpecialToken"]["id"].as_str().is_none_or(|token| !processor["special_tokens"][token].is_null())
    };
    // A second template would be given each part of the first as a text.
    let templates = items(&processor["processors"]).filter(|it| it.get("pair").is_some()).count();
    items(&processor["pair"]).all(is_defined) && templates <= 1 && items(&processor["processors"]).all(takes_pairs)
}

fn check_model(model: &Value) -> Result<()> {
    let length = |text: &Value| text.as_str().map_or(0, str::len);
    if items(&model["vocab"]).any(|entry| length(&entry[0]) > LONGEST_PIECE) {
        return Err(format!("it has a piece of more than {LONGEST_PIECE} bytes").into());
    }
    let longest = model["vocab"].as_object().and_then(|vocabulary| vocabulary.keys().map(String::len).max());
    let prefix = model["continuing_subword_prefix"].as_str().unwrap_or_default();
    for merge in items(&model["merges"]) {
        let pair = merge.as_str().map_or_else(|| merge[0].as_str().zip(merge[1].as_str()), |it| it.split_once(' '));
        let Some((left, right)) = pair.filter(|(left, _)| *left != "#version:") else { continue };
        if right.get(prefix.len()..).is_none_or(|rest| Some(left.len() + rest.len()) > longest) {
            return Err(format!("the merge of {left:?} and {right:?} is not in the vocabulary").into());
        }
    }
    Ok(())
}
