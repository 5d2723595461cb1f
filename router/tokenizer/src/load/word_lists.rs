//! Tokenizers saved as plain lists: vocab.json with merges.txt, and vocab.txt.

use std::collections::BTreeMap;

use penstock_protocol::{LoadError, Token};
use serde_json::{Value, json};

use super::conversion::{Converted, Saved};
use super::pipeline;
use crate::files::{self, damaged, read_json, read_text};
use crate::sentencepiece::numbered;

pub(super) fn byte_level(Saved { folder, class, settings, .. }: &Saved) -> Result<Converted, LoadError> {
    let vocabulary: BTreeMap<String, Token> = read_json(&folder.join(files::VOCABULARY))?;
    let path = folder.join(files::MERGES);
    let text = read_text(&path)?;
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with("#version"));
    let merge = |(line, number): (&str, usize)| match line.split_once(' ') {
        Some((left, right)) if !right.contains(' ') => Ok(json!([left, right])),
        _ => Err(damaged(&path, format_args!("line {number} is not two tokens with a space between them"))),
    };
    let merges = lines.map(merge).collect::<Result<Vec<Value>, _>>()?;
    if vocabulary.is_empty() || text.is_empty() {
        return Err(damaged(if text.is_empty() { &path } else { folder }, "the vocabulary or its merges are empty"));
    }

    let mut description = pipeline::of(*class, settings, None)?;
    (description["model"]["vocab"], description["model"]["merges"]) = (json!(vocabulary), merges.into());
    Ok(Converted { description, ..Converted::default() })
}

pub(super) fn word_piece(Saved { folder, class, settings, .. }: &Saved) -> Result<Converted, LoadError> {
    let (path, unknown) = (folder.join(files::WORD_PIECES), settings.required_token("unk_token")?);
    let vocabulary = numbered(read_text(&path)?.lines().map(|line| line.trim_end().to_owned()));
    if !vocabulary.contains_key(unknown) {
        return Err(damaged(&path, format_args!("it lacks the `unk_token`, {unknown}")));
    }
    let mut description = pipeline::of(*class, settings, None)?;
    description["model"]["vocab"] = vocabulary.into();
    Ok(Converted { description, ..Converted::default() })
}
