//! Loads a tokenizer from tokenizer.json, from a legacy ("slow") format or from a GGUF file.
//!
//! An older form is first turned into what its tokenizer.json would say, so one set of checks guards them all.

mod added;
mod bpe_lists;
mod conversion;
mod description;
mod framing;
mod gguf;
mod pieces;
mod pipeline;
mod renumbered;
#[cfg(test)]
mod tests;
mod word_lists;

use std::path::Path;

use penstock_protocol::LoadError;
use serde_json::{Map, Value};

use self::conversion::Saved;
use self::framing::{frame, pairing};
pub use self::gguf::gguf_generation_config;
use crate::class::Class;
use crate::files::{self, SAVE_AGAIN, damaged};
use crate::frame::Pairing;
use crate::model::Pipeline;
use crate::{Frame, Languages, Tokenizer, TokenizerConfig};

impl Tokenizer {
    /// `config` has the fields of the folder's `config.json`.
    pub fn load(folder: &Path, config: &Map<String, Value>) -> Result<Self, LoadError> {
        let (settings, path) = (TokenizerConfig::read(folder, config, None)?, folder.join(files::TOKENIZER));
        let mut tokenizer = if path.exists() { read(folder, &path, &settings)? } else { convert(folder, &settings)? };
        tokenizer.input.set_encode_special_tokens(settings.flag("split_special_tokens", false)?);
        tokenizer.cuts_start =
            settings.get::<String>("truncation_side")?.map_or(tokenizer.cuts_start, |side| side == "left");
        if !settings.gives_segments()? {
            tokenizer.pairing.drop_segments();
        }
        // Transformers holds that the clean-up damages the text of a BPE.
        let forced = settings.flag("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", false)?;
        if forced || !tokenizer.output().get_model().is_bpe() {
            tokenizer.cleans_up = Some(settings.flag("clean_up_tokenization_spaces", false)?);
        }
        tokenizer.languages = Languages::find(&settings, &tokenizer.input)?;
        Ok(tokenizer)
    }
}

/// Loads the tokenizer.json at `path`.
fn read(folder: &Path, path: &Path, settings: &TokenizerConfig) -> Result<Tokenizer, LoadError> {
    let (mut description, lists) = bpe_lists::read(path)?;
    let is_rebuilt =
        settings.rebuilt_as.map_or(Ok(false), |class| pipeline::rebuild(&mut description, class, settings))?;
    // People add tokens by editing the settings alone, and transformers takes them from there.
    let declared = added::declared(folder, settings)?;
    let complete = |mut input: Pipeline| {
        let added = added::beside_saved(&input, &declared, settings, is_rebuilt);
        description::add_tokens(&mut input, &added)?;
        added::warn_of_moves(&declared, &input);
        Tokenizer::new(input, None)
    };
    let processor = &description["post_processor"].clone();
    let built = match lists {
        Some(lists) => lists.build(description),
        None => description::build(&description),
    };
    let mut tokenizer = built.and_then(complete).map_err(|error| damaged(path, error))?;

    // A tokenizer that was trained from scratch often has no post-processor, and most classes bring their own anyway.
    let is_roberta = matches!(settings.rebuilt_as, Some(Class::Roberta | Class::XlmRoberta | Class::Mpnet));
    let own_frame = match settings.rebuilt_as {
        Some(Class::GptNeoX) if is_rebuilt => Some(Frame::default()),
        Some(class @ (Class::T5 | Class::Pegasus)) if is_rebuilt => frame(class, settings, &tokenizer.input).ok(),
        Some(class) if (is_roberta || class == Class::Bert) && (is_rebuilt || processor.is_null()) => {
            frame(class, settings, &tokenizer.input).ok()
        }
        _ => None,
    };
    let saved_pairing =
        (own_frame.is_none() && description::takes_pairs(processor)).then(|| Pairing::of(&tokenizer.input));
    tokenizer.frame = own_frame.unwrap_or(tokenizer.frame);
    tokenizer.pairing = saved_pairing.flatten().unwrap_or_else(|| Pairing::from_frame(&tokenizer.frame, is_roberta));
    Ok(tokenizer)
}

fn convert(folder: &Path, settings: &TokenizerConfig) -> Result<Tokenizer, LoadError> {
    let class = convertible_class(folder, settings)?;
    let mut saved = Saved { folder, class, settings, declared: added::declared(folder, settings)? };
    let converted = match class {
        Class::Gpt2 | Class::GptNeoX | Class::Qwen2 | Class::Qwen3_5 | Class::Cohere | Class::Roberta => {
            word_lists::byte_level(&saved)?
        }
        Class::Bert | Class::Mpnet => word_lists::word_piece(&saved)?,
        Class::Generic => pieces::generic(&mut saved)?,
        Class::Llama | Class::Gemma => pieces::llama(&saved)?,
        Class::T5 => pieces::t5(&saved)?,
        Class::Pegasus => pieces::pegasus(&saved)?,
        Class::XlmRoberta | Class::MBart | Class::MBart50 | Class::Nllb => pieces::fairseq(&saved)?,
        Class::M2m100 => renumbered::m2m_100(&saved)?,
        Class::Marian => renumbered::marian(&saved)?,
    };
    let failed = |error: tokenizers::Error| {
        let (files, folder) = (class.files().join(" and "), folder.display());
        LoadError::new(
            format!("cannot build a tokenizer from {files} in {folder}: {:.400}", error.to_string()),
            SAVE_AGAIN,
        )
    };
    let added = added::all(&saved, converted.added);
    let build = |description: &Value| {
        let mut tokenizer = description::build(description)?;
        description::add_tokens(&mut tokenizer, &added).map(|()| tokenizer)
    };
    let input = build(&converted.description).map_err(failed)?;
    added::warn_of_moves(&saved.declared, &input);
    let output = converted.output_description.as_ref().map(build).transpose().map_err(failed)?;
    let frame = frame(class, settings, &input)?;
    let mut tokenizer = Tokenizer::new(input, output).map_err(failed)?;
    tokenizer.pairing = pairing(class, &frame);
    (tokenizer.frame, tokenizer.segmenter) = (frame, converted.segmenter);
    Ok(tokenizer)
}

fn convertible_class(folder: &Path, settings: &TokenizerConfig) -> Result<Class, LoadError> {
    let (shown, origin) = (folder.display(), &settings.class_origin);
    let Some(class) = settings.class else {
        return Err(LoadError::new(
            format!("{shown} has no tokenizer.json, and none can be built for {origin}"),
            format!(
                "{SAVE_AGAIN} Or set `tokenizer_class` in tokenizer_config.json to one of {}.",
                Class::known_names()
            ),
        ));
    };
    let missing: Vec<_> = class.files().iter().copied().filter(|file| !folder.join(file).exists()).collect();
    if missing.is_empty() {
        return Ok(class);
    }
    let remedy = match files::vocabulary_files(&|file| folder.join(file).exists()).join(" and ") {
        found if found.is_empty() => SAVE_AGAIN.into(),
        found => format!("{SAVE_AGAIN} Or set `tokenizer_class` in tokenizer_config.json to the class of {found}."),
    };
    let missing = missing.join(" and ");
    Err(LoadError::new(
        format!("{shown} has no tokenizer.json, nor the {missing} to build one from for {origin}"),
        remedy,
    ))
}
