//! Marian and M2M-100, where SentencePiece only cuts the text and vocab.json numbers the pieces.

use std::collections::BTreeMap;

use penstock_protocol::{LoadError, Token};
use serde_json::{Value, json};
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizedString};

use super::charsmap::Charsmap;
use super::pieces::{as_trained, special};
use super::pipeline::piece_decoder;
use super::sentencepiece::{Kind, Normalizer};
use super::{Converted, Saved, description};
use crate::text::class::Class;
use crate::text::files::{self, damaged, read_json};
use crate::text::{Spanned, language_codes};

pub(super) fn marian(saved: &Saved) -> Result<Converted, LoadError> {
    let is_separate = saved.settings.flag("separate_vocabs", false)?;
    Ok(Converted {
        description: numbering(saved, files::VOCABULARY, &[])?,
        output_description: is_separate.then(|| numbering(saved, files::TARGET_VOCABULARY, &[])).transpose()?,
        segmenter: Some(Segmenter::read(saved)?),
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
        segmenter: Some(Segmenter::read(saved)?),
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

/// Cuts text as SentencePiece itself does, since transformers runs that library for these models.
pub(in crate::text) struct Segmenter {
    rules: Option<Charsmap>,
    spaces: Normalizer,
    pieces: tokenizers::Tokenizer,
    /// Whether a text may begin with a language, as in `>>fra<< Hello`.
    takes_code: bool,
}

impl Segmenter {
    /// Its place among `pieces`.
    const UNKNOWN: Token = 0;

    fn read(saved: &Saved) -> Result<Self, LoadError> {
        let (model, path) = (saved.pieces()?, saved.folder.join(saved.class.files()[0]));
        let matchable =
            model.pieces.iter().filter(|it| matches!(it.kind(), Kind::Normal | Kind::UserDefined | Kind::Byte));
        let vocabulary =
            [&model.pieces[model.unknown]].into_iter().chain(matchable).map(|it| (it.text.clone(), it.score));
        let description =
            Value::from_iter([("model", as_trained(&model, vocabulary.collect(), Self::UNKNOWN as usize)?)]);
        let rules = Some(&model.normalizer.charsmap).filter(|bytes| !bytes.is_empty());
        Ok(Self {
            rules: rules.map(|bytes| Charsmap::parse(bytes)).transpose().map_err(|error| damaged(&path, error))?,
            pieces: description::build(&description).map_err(|error| damaged(&path, error))?,
            spaces: model.normalizer,
            takes_code: saved.class == Class::Marian,
        })
    }

    /// `sections` is a text that has been cut at its added tokens.
    pub(in crate::text) fn encode(
        &self,
        sections: &PreTokenizedString,
        numbering: &tokenizers::Tokenizer,
    ) -> tokenizers::Result<Vec<Spanned>> {
        let mut tokens = Vec::new();
        for (mut part, (mut at, end), added) in sections.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            if let Some(added) = added {
                tokens.extend(added.iter().map(|token| Spanned { id: token.id, bytes: at..end }));
                continue;
            }
            let mut take = |piece: &str, length: usize| {
                let ids = numbering.get_model().tokenize(piece)?;
                tokens.extend(ids.iter().map(|token| Spanned { id: token.id, bytes: at..at + length }));
                at += length;
                Ok::<_, tokenizers::Error>(length)
            };
            if self.takes_code
                && part.starts_with(">>")
                && let Some(code) = part.find("<<")
            {
                part = &part[take(&part[..code + 2], code + 2)?..];
            }
            let normalized = self.normalize(part);
            for piece in self.pieces.get_model().tokenize(&normalized)? {
                let text = normalized.get(piece.offsets.0..piece.offsets.1).unwrap_or(&piece.value);
                // Text that SentencePiece does not know may still be in vocab.json.
                let known = if piece.id == Self::UNKNOWN { text } else { &piece.value };
                part = &part[take(known, length_in(part, text))?..];
            }
        }
        Ok(tokens)
    }

    fn normalize(&self, text: &str) -> String {
        let mut text = self.rules.as_ref().map_or_else(|| text.to_owned(), |rules| rules.apply(text));
        if self.spaces.remove_extra_whitespaces() {
            text = text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        }
        if self.spaces.add_dummy_prefix() && !text.is_empty() {
            text.insert(0, ' ');
        }
        if self.spaces.escape_whitespaces() { text.replace(' ', "▁") } else { text }
    }
}

/// How many bytes at the start of `text` became `piece`, if normalizing kept the number of its characters.
fn length_in(text: &str, piece: &str) -> usize {
    let letters = piece.chars().filter(|&letter| letter != '▁' && !letter.is_whitespace()).count();
    let ends = text.char_indices().filter(|(_, letter)| !letter.is_whitespace());
    ends.take(letters).last().map_or(0, |(at, letter)| at + letter.len_utf8())
}
