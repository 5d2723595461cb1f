//! Tokenizers saved as one SentencePiece file. Each class lays the pieces out in its own way.

use std::collections::HashSet;

use penstock_protocol::LoadError;
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::conversion::{Converted, Saved};
use super::pipeline::{self, bpe, metaspace, normalizers, piece_decoder, replace};
use crate::class::Class;
use crate::language_codes;
use crate::sentencepiece::{Algorithm, Kind, SentencePiece, numbered};
use crate::settings::token_text;

/// This is far more than the hundred sentinel tokens of T5 and Pegasus.
const MOST_PLACEHOLDERS: usize = 1 << 16;

pub(super) fn t5(saved: &Saved) -> Result<Converted, LoadError> {
    let model = saved.pieces()?;
    let sentinels = (0..saved.placeholders("extra_ids", 100)?).rev().map(|index| format!("<extra_id_{index}>"));
    let sentinels: Vec<String> = sentinels.collect();
    let vocabulary = model.scored().chain(unscored(&sentinels)).collect();
    let description = saved.around(&model, vocabulary, model.unknown)?;
    let added = saved.whole_pieces(&model, &[Kind::Control]).chain(special(&sentinels)).collect();
    Ok(Converted { description, added, ..Converted::default() })
}

/// Masks and placeholders come between the file's first two pieces and the rest.
pub(super) fn pegasus(saved: &Saved) -> Result<Converted, LoadError> {
    let (model, settings) = (saved.pieces()?, saved.settings);
    let sentence_mask = settings.fields.get("mask_token_sent").map_or(Some("<mask_1>"), token_text);
    let mut masks: Vec<&str> = sentence_mask.into_iter().chain(settings.special_token("mask_token")).collect();
    masks.dedup();
    let placeholders: Vec<_> = (2..saved.placeholders("offset", 103)?).map(|index| format!("<unk_{index}>")).collect();
    let first = [settings.required_token("pad_token")?, settings.required_token("eos_token")?];
    let reserved = unscored(&first).chain(unscored(&masks)).chain(placeholders.iter().map(|it| (it.clone(), -100.0)));
    let vocabulary: Vec<_> = reserved.chain(model.scored().skip(2)).collect();
    let unknown = (model.unknown + vocabulary.len()).saturating_sub(model.pieces.len());
    let description = saved.around(&model, vocabulary, unknown)?;
    let added = special(sentence_mask.as_slice()).chain(special(&placeholders)).collect();
    Ok(Converted { description, added, ..Converted::default() })
}

/// Fairseq puts four tokens of its own in place of the file's first three, and its languages and mask at the end.
pub(super) fn fairseq(saved: &Saved) -> Result<Converted, LoadError> {
    const UNKNOWN: usize = 3;
    let (model, Saved { class, settings, .. }) = (saved.pieces()?, saved);
    let codes = match class {
        Class::MBart => language_codes::MBART,
        Class::MBart50 => language_codes::MBART_50,
        Class::Nllb => language_codes::NLLB,
        _ => "",
    };
    let codes: Vec<&str> = codes.split_whitespace().collect();
    let start = if *class == Class::MBart50 { "cls_token" } else { "bos_token" };
    let first = [start, "pad_token", "eos_token", "unk_token"].map(|name| settings.required_token(name));
    let first = first.into_iter().collect::<Result<Vec<_>, _>>()?;
    let mut last: Vec<&str> = codes.iter().copied().chain(settings.special_token("mask_token")).collect();
    if *class == Class::Nllb {
        // NLLB's are added tokens, and stay in the order that they were saved in.
        last.retain(|text| saved.declared.values().all(|token| token.content != *text));
    }
    let vocabulary: Vec<_> = unscored(&first).chain(model.scored().skip(3)).chain(unscored(&last)).collect();
    let description = saved.around(&model, vocabulary, UNKNOWN)?;
    Ok(Converted { description, added: special(&codes).collect(), ..Converted::default() })
}

pub(super) fn llama(saved: &Saved) -> Result<Converted, LoadError> {
    let model = saved.pieces()?;
    let description = saved.around(&model, model.scored().collect(), model.unknown)?;
    let added = saved.whole_pieces(&model, &[Kind::Control, Kind::UserDefined]).collect();
    Ok(Converted { description, added, ..Converted::default() })
}

/// Follows the settings inside the file. Mistral and Phi-3 are read this way.
pub(super) fn generic(saved: &mut Saved) -> Result<Converted, LoadError> {
    let mut model = saved.pieces()?;
    let (prefixed, legacy) = (model.normalizer.add_dummy_prefix(), saved.settings.flag("legacy", true)?);
    let is_bpe = model.trainer.algorithm() == Algorithm::Bpe;
    if is_bpe {
        rename_reserved(&mut model, saved);
    }
    for token in saved.declared.values_mut() {
        token.normalized &= !prefixed;
    }

    let mut cleaning = Vec::new();
    if model.normalizer.remove_extra_whitespaces() {
        cleaning.extend([replace(r"\A +| +\z", ""), replace(" {2,}", " ")]);
    }
    cleaning.extend(model.normalizer.escape_whitespaces().then(|| replace(" ", "▁")));
    // Metaspace adds no space before one that is there, and SentencePiece does.
    cleaning.extend((prefixed && legacy).then(|| replace(r"\A▁", "▁▁")));
    let unsplit = any_user_defined(&model).map(
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
    );
    let spaces = prefixed.then(|| metaspace(if legacy { "always" } else { "first" }, false));
    let mut description = json!({
        "normalizer": normalizers(rules(&model), cleaning),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": spaces.iter().chain(&unsplit).collect::<Vec<_>>()},
        "decoder": piece_decoder(prefixed),
    });
    description["model"] = as_trained(&model, model.scored().collect(), model.unknown)?;
    if is_bpe {
        description["model"]["ignore_merges"] = unsplit.is_some().into();
    }
    let added = saved.whole_pieces(&model, &[Kind::Control]).collect();
    Ok(Converted { description, added, ..Converted::default() })
}

/// An added token with the id of a piece replaces that piece, which is how a fine-tune names a reserved slot.
fn rename_reserved(model: &mut SentencePiece, saved: &Saved) {
    let is_kept = |id: usize| !saved.declared.contains_key(&(id as u32));
    let kept = model.pieces.iter().enumerate().filter(|(id, _)| is_kept(*id)).map(|(_, piece)| piece.text.clone());
    let kept: HashSet<String> = kept.collect();
    for (&id, token) in saved.declared.iter().filter(|(_, token)| !kept.contains(&token.content)) {
        if let Some(piece) = model.pieces.get_mut(id as usize) {
            piece.text.clone_from(&token.content);
        }
    }
}

/// A regular expression that tries the longest first.
fn any_user_defined(model: &SentencePiece) -> Option<String> {
    let mut pieces: Vec<_> = model.pieces.iter().filter(|piece| piece.kind() == Kind::UserDefined).collect();
    pieces.sort_by_key(|piece| std::cmp::Reverse(piece.text.len()));
    let escape = |text: &str| text.chars().map(|letter| format!(r"\x{{{:x}}}", u32::from(letter))).collect::<String>();
    (!pieces.is_empty()).then(|| pieces.iter().map(|piece| escape(&piece.text)).collect::<Vec<_>>().join("|"))
}

impl Saved<'_> {
    pub(super) fn pieces(&self) -> Result<SentencePiece, LoadError> {
        SentencePiece::read(&self.folder.join(self.class.files()[0]))
    }

    /// Wraps `vocabulary` in the class's pipeline. A unigram model has its unknown piece at `unknown`.
    fn around(
        &self,
        model: &SentencePiece,
        vocabulary: Vec<(String, f32)>,
        unknown: usize,
    ) -> Result<Value, LoadError> {
        let mut description = pipeline::of(self.class, self.settings, rules(model))?;
        description["model"] = match description["model"].take() {
            options if options["type"] == "BPE" => with_merges(options, vocabulary, model.merges_by_id()?),
            _ => unigram(vocabulary, unknown),
        };
        Ok(description)
    }

    fn placeholders(&self, field: &str, default: usize) -> Result<usize, LoadError> {
        match self.settings.get(field)?.unwrap_or(default) {
            count @ ..=MOST_PLACEHOLDERS => Ok(count),
            count => {
                Err(self.settings.fault(field, format_args!("must be at most {MOST_PLACEHOLDERS}, and is {count}")))
            }
        }
    }

    /// Transformers matches pieces of these kinds whole, unless the settings have a list of their own.
    fn whole_pieces(&self, model: &SentencePiece, kinds: &[Kind]) -> impl Iterator<Item = AddedToken> {
        let is_unlisted = self.settings.listed_tokens().next().is_none();
        let pieces = model.pieces.iter().filter(move |piece| is_unlisted && kinds.contains(&piece.kind()));
        pieces.map(|piece| AddedToken::from(&piece.text, piece.kind() == Kind::Control).normalized(false))
    }
}

/// Builds the model that the file itself describes (unigram or BPE) over `vocabulary`.
pub(super) fn as_trained(
    model: &SentencePiece,
    vocabulary: Vec<(String, f32)>,
    unknown: usize,
) -> Result<Value, LoadError> {
    let mut description = match model.trainer.algorithm() {
        Algorithm::Bpe => {
            with_merges(bpe(Some(&model.pieces[model.unknown].text), false), vocabulary, model.merges_by_score()?)
        }
        _ => unigram(vocabulary, unknown),
    };
    description["byte_fallback"] = model.trainer.byte_fallback.into();
    Ok(description)
}

pub(super) fn special(texts: &[impl AsRef<str>]) -> impl Iterator<Item = AddedToken> {
    texts.iter().map(|text| AddedToken::from(text.as_ref(), true))
}

fn unscored(texts: &[impl AsRef<str>]) -> impl Iterator<Item = (String, f32)> {
    texts.iter().map(|text| (text.as_ref().to_owned(), 0.0))
}

fn unigram(vocabulary: Vec<(String, f32)>, unknown: usize) -> Value {
    json!({"type": "Unigram", "vocab": vocabulary, "unk_id": unknown})
}

fn with_merges(mut model: Value, vocabulary: Vec<(String, f32)>, merges: Value) -> Value {
    (model["vocab"], model["merges"]) = (numbered(vocabulary.into_iter().map(|(text, _)| text)).into(), merges);
    model
}

/// The file's own normalizer.
fn rules(model: &SentencePiece) -> Option<Value> {
    pipeline::precompiled(&model.normalizer.charsmap)
}
