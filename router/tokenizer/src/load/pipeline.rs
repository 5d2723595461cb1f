//! The normalizer, pre-tokenizer and decoder of each of transformers' tokenizer classes. Transformers builds them from
//! the settings, even where tokenizer.json has others.

use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_protocol::LoadError;
use serde_json::{Value, json};

use crate::TokenizerConfig;
use crate::class::Class;

/// Unlike GPT-2's, it takes digits one by one and keeps line ends together.
pub(super) const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// It also keeps combining marks with their letters.
pub(super) const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// A tokenizer.json whose `model` still lacks its vocabulary. `rules` is SentencePiece's own normalizer. It is null for
/// a class that does as its files say.
pub(super) fn of(class: Class, settings: &TokenizerConfig, rules: Option<Value>) -> Result<Value, LoadError> {
    let (has_rules, spaces) = (rules.is_some(), metaspace("always", true));
    let unigram = |cleaning: Vec<Value>, pre_tokenizer: Value, decoder: &Value| {
        json!({
            "normalizer": normalizers(rules.clone(), cleaning),
            "pre_tokenizer": pre_tokenizer,
            "model": {"type": "Unigram"},
            "decoder": decoder,
        })
    };
    let trim_end = json!({"type": "Strip", "strip_left": false, "strip_right": true});
    Ok(match class {
        Class::Gpt2 | Class::GptNeoX | Class::Qwen2 | Class::Qwen3_5 | Class::Cohere | Class::Roberta => {
            byte_level(class, settings)?
        }
        Class::Bert | Class::Mpnet => word_piece(settings)?,
        Class::Llama | Class::Gemma => llama(class == Class::Gemma, settings)?,
        Class::T5 => unigram(Vec::new(), words_then(&spaces), &spaces),
        Class::Pegasus => {
            let line_ends = (!has_rules).then(|| replace(r"\n", " "));
            unigram(line_ends.into_iter().chain([replace(" {2,}", " ")]).collect(), spaces.clone(), &spaces)
        }
        Class::XlmRoberta => {
            let spaces = metaspace(if settings.flag("add_prefix_space", true)? { "always" } else { "never" }, true);
            unigram(Vec::new(), words_then(&spaces), &spaces)
        }
        Class::MBart => unigram(vec![trim_end, replace(" {2,}", "▁")], words_then(&spaces), &spaces),
        Class::MBart50 => unigram(vec![trim_end, replace(" {2,}", " ")], spaces.clone(), &spaces),
        Class::Nllb => {
            let mut steps = unigram(Vec::from_iter(has_rules.then(|| replace(" {2,}", " "))), spaces.clone(), &spaces);
            steps["model"] = bpe(Some(settings.required_token("unk_token")?), false);
            steps
        }
        Class::Generic | Class::M2m100 | Class::Marian => Value::Null,
    })
}

/// Puts the `class`'s own steps in place of those of a tokenizer.json, and says whether it did. A vocabulary of another
/// kind than the class's would make no sense with them.
pub(super) fn rebuild(saved: &mut Value, class: Class, settings: &TokenizerConfig) -> Result<bool, LoadError> {
    let is_rules = |step: &&Value| step["type"] == "Precompiled";
    let rules = steps(&saved["normalizer"], "normalizers").iter().find(is_rules).cloned();
    let (mut own, model) = (of(class, settings, rules)?, &saved["model"]);
    // The oldest files do not name their model.
    let kind = model["type"].as_str().unwrap_or(match () {
        () if model["merges"].is_array() => "BPE",
        () if model["vocab"].is_array() => "Unigram",
        () if model["continuing_subword_prefix"].is_string() => "WordPiece",
        () => "WordLevel",
    });
    let has_bytes = |name, list| steps(&saved[name], list).iter().any(|step| step["type"] == "ByteLevel");
    // Many byte-level models wrongly name Llama's class, and transformers knows it.
    let is_misnamed =
        class == Class::Llama && (has_bytes("pre_tokenizer", "pretokenizers") || has_bytes("decoder", "decoders"));
    if own["model"]["type"] != kind || is_misnamed {
        return Ok(false);
    }
    for field in ["vocab", "merges", "unk_id"] {
        if let Some(value) = saved["model"].get_mut(field) {
            own["model"][field] = value.take();
        }
    }
    for step in ["normalizer", "pre_tokenizer", "model", "decoder"] {
        saved[step] = own[step].take();
    }
    Ok(true)
}

/// Returns the steps in the `list` of a `Sequence`, or else the one step.
fn steps<'a>(step: &'a Value, list: &str) -> &'a [Value] {
    step[list].as_array().map_or(std::slice::from_ref(step), Vec::as_slice)
}

fn byte_level(class: Class, settings: &TokenizerConfig) -> Result<Value, LoadError> {
    let (prefix, is_qwen) = (settings.flag("add_prefix_space", false)?, matches!(class, Class::Qwen2 | Class::Qwen3_5));
    let pattern = if class == Class::Qwen3_5 { QWEN3_5_WORDS } else { QWEN2_WORDS };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true, "use_regex": !is_qwen});
    let words = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let digits = (class == Class::Cohere).then(|| json!({"type": "Digits", "individual_digits": true}));
    let split = is_qwen.then_some(words).or(digits);
    Ok(json!({
        "normalizer": matches!(class, Class::GptNeoX | Class::Qwen2 | Class::Qwen3_5 | Class::Cohere).then(|| json!({"type": "NFC"})),
        "pre_tokenizer": split.map_or(bytes.clone(), |first| json!({"type": "Sequence", "pretokenizers": [first, bytes]})),
        "model": {"type": "BPE"},
        "decoder": bytes,
    }))
}

fn word_piece(settings: &TokenizerConfig) -> Result<Value, LoadError> {
    Ok(json!({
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
            "unk_token": settings.required_token("unk_token")?,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
    }))
}

/// Gemma's decoder is Llama's, except that no space is put before the text.
fn llama(is_gemma: bool, settings: &TokenizerConfig) -> Result<Value, LoadError> {
    let prefixed = !is_gemma && settings.flag("add_prefix_space", true)?;
    let scheme = match (prefixed, settings.flag("legacy", false)?) {
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    };
    Ok(json!({
        "normalizer": is_gemma.then(|| json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})),
        "pre_tokenizer": (!is_gemma).then(|| metaspace(scheme, false)),
        "model": bpe(settings.special_token("unk_token").filter(|_| is_gemma), true),
        "decoder": piece_decoder(prefixed),
    }))
}

pub(super) fn piece_decoder(drops_first_space: bool) -> Value {
    let mut steps = vec![
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    steps.extend(drops_first_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
    json!({"type": "Sequence", "decoders": steps})
}

/// Describes a BPE model over SentencePiece's pieces.
pub(super) fn bpe(unknown: Option<&str>, byte_fallback: bool) -> Value {
    json!({"type": "BPE", "unk_token": unknown, "fuse_unk": true, "byte_fallback": byte_fallback})
}

/// SentencePiece's own normalization rules, if its character map has any.
pub(super) fn precompiled(charsmap: &[u8]) -> Option<Value> {
    let rules = Some(charsmap).filter(|bytes| !bytes.is_empty());
    rules.map(|bytes| json!({"type": "Precompiled", "precompiled_charsmap": BASE64_STANDARD.encode(bytes)}))
}

/// Chains SentencePiece's own normalization `rules` and `more`.
pub(super) fn normalizers(rules: Option<Value>, more: Vec<Value>) -> Value {
    json!({"type": "Sequence", "normalizers": rules.into_iter().chain(more).collect::<Vec<_>>()})
}

pub(super) fn replace(regex: &str, content: &str) -> Value {
    json!({"type": "Replace", "pattern": {"Regex": regex}, "content": content})
}

pub(super) fn metaspace(prepend: &str, split: bool) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend, "split": split})
}

fn words_then(next: &Value) -> Value {
    json!({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, next]})
}
