//! Marian and M2M-100, where SentencePiece only cuts the text and vocab.json numbers the pieces.

use std::collections::BTreeMap;

use penstock_protocol::{LoadError, Token};
use serde_json::{Value, json};

use super::conversion::{Converted, Saved};
use super::description;
use super::pieces::{as_trained, special};
use super::pipeline::piece_decoder;
use crate::charsmap::Charsmap;
use crate::class::Class;
use crate::files::{self, damaged, read_json};
use crate::language_codes;
use crate::segmenter::Segmenter;
use crate::sentencepiece::Kind;

pub(super) fn marian(saved: &Saved) -> Result<Converted, LoadError> {
    let is_separate = saved.settings.flag("separate_vocabs", false)?;
    Ok(Converted {
        description: numbering(saved, files::VOCABULARY, &[])?,
        output_description: is_separate.then(|| numbering(saved, files::TARGET_VOCABULARY, &[])).transpose()?,
        segmenter: Some(segmenter(saved)?),
        added: Vec::new(),
    })
}

pub(super) fn m2m_100(saved: &Saved) -> Result<Converted, LoadError> {
    let codes = match saved.settings.get::<String>("language_codes")?.as_deref() {
        None | Some("m2m100") => language_codes::M2M_100,
        Some("wmt21") => language_codes::WMT_21,
        Some(other) => {
            return Err(saved
                .settings
                .fault("language_codes", format_args!("must be m2m100 or wmt21, and is {other}")));
        }
    };
    let languages: Vec<String> = codes.split_whitespace().map(|code| format!("__{code}__")).collect();
    Ok(Converted {
        description: numbering(saved, files::VOCABULARY, &languages)?,
        output_description: None,
        segmenter: Some(segmenter(saved)?),
        added: special(&languages).collect(),
    })
}

/// A tokenizer that knows the ids in `file`, and `languages` after them, but cannot cut a text.
fn numbering(
    Saved { folder, settings, declared, .. }: &Saved,
    file: &str,
    languages: &[String],
) -> Result<Value, LoadError> {
    let (path, unknown) = (folder.join(file), settings.required_token("unk_token")?);
    let mut ids: BTreeMap<String, Token> = read_json(&path)?;
    if !ids.contains_key(unknown) {
        return Err(damaged(&path, format_args!("it lacks the `unk_token`, {unknown}")));
    }
    ids.extend(languages.iter().cloned().zip(ids.len() as Token..));
    // These classes keep an added token's saved id, which is an id of the source.
    for (&id, token) in declared.iter().filter(|_| file == files::VOCABULARY) {
        ids.entry(token.content.clone()).or_insert(id);
    }
    Ok(json!({"model": {"type": "WordLevel", "vocab": ids, "unk_token": unknown}, "decoder": piece_decoder(true)}))
}

fn segmenter(saved: &Saved) -> Result<Segmenter, LoadError> {
    let (model, path) = (saved.pieces()?, saved.folder.join(saved.class.files()[0]));
    let matchable = model.pieces.iter().filter(|it| matches!(it.kind(), Kind::Normal | Kind::UserDefined | Kind::Byte));
    let vocabulary = [&model.pieces[model.unknown]].into_iter().chain(matchable).map(|it| (it.text.clone(), it.score));
    let description =
        Value::from_iter([("model", as_trained(&model, vocabulary.collect(), Segmenter::UNKNOWN as usize)?)]);
    let rules = Some(&model.normalizer.charsmap).filter(|bytes| !bytes.is_empty());
    Ok(Segmenter {
        rules: rules.map(|bytes| Charsmap::parse(bytes)).transpose().map_err(|error| damaged(&path, error))?,
        pieces: description::build(&description).map_err(|error| damaged(&path, error))?,
        spaces: model.normalizer,
        takes_code: saved.class == Class::Marian,
    })
}
