//! Tokenizers saved as plain lists: vocab.json with merges.txt, and vocab.txt.

use std::collections::BTreeMap;

use penstock_protocol::{LoadError, Token};
use serde_json::{Value, json};

use super::sentencepiece::numbered;
use super::{Converted, Saved};
use crate::text::class::Class;
use crate::text::files::{self, damaged, read_json, read_text};

/// Unlike GPT-2's, it takes digits one by one and keeps line ends together.
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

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

    let (prefix, is_qwen) = (settings.flag("add_prefix_space", false)?, *class == Class::Qwen2);
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true, "use_regex": !is_qwen});
    let words = json!({"type": "Split", "pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": false});
    let description = json!({
        "normalizer": matches!(class, Class::GptNeoX | Class::Qwen2).then(|| json!({"type": "NFC"})),
        "pre_tokenizer": if is_qwen { json!({"type": "Sequence", "pretokenizers": [words, bytes]}) } else { bytes.clone() },
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        "decoder": bytes,
    });
    Ok(Converted { description, ..Converted::default() })
}

pub(super) fn word_piece(Saved { folder, settings, .. }: &Saved) -> Result<Converted, LoadError> {
    let (path, unknown) = (folder.join(files::WORD_PIECES), settings.required_token("unk_token")?);
    let vocabulary = numbered(read_text(&path)?.lines().map(|line| line.trim_end().to_owned()));
    if !vocabulary.contains_key(unknown) {
        return Err(damaged(&path, format_args!("it lacks the `unk_token`, {unknown}")));
    }
    let description = json!({
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": settings.flag("tokenize_chinese_chars", true)?,
            "strip_accents": settings.get::<bool>("strip_accents")?,
            "lowercase": settings.flag("do_lower_case", true)?,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
    });
    Ok(Converted { description, ..Converted::default() })
}
