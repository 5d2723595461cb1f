//! Each token's text and kind, as the original had them.

use std::borrow::Cow;

use penstock_gguf::{Metadata, Strings};
use penstock_protocol::{LoadError, Token};
use tokenizers::AddedToken;

use super::keys;
use crate::class::Class;
use crate::model::Vocabulary;
use crate::sentencepiece::{Kind, LONGEST_PIECE};

const TYPES: &str = "tokenizer.ggml.token_type";
/// The converter keeps only one of a model's end tokens, so the others are known by name, as in llama.cpp.
const END_NAMES: &str = "<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|eom|> <|end|> \
    <|return|> <|call|> <|observation|> <eos> <end_of_turn> <turn|> <|tool_response> <end_of_utterance> \
    <｜end▁of▁sentence｜> <EOT> ▁<EOT> [EOT] [EOS] [e~[";
/// T5's sentinels follow its SentencePiece file, so the converter takes them for padding.
const SENTINELS: usize = 100;

pub(super) struct Tokens {
    pub(super) vocabulary: Vocabulary,
    pub(super) kinds: Vec<Kind>,
}

/// The tokens as the file has them.
fn saved(metadata: &Metadata) -> Result<Vec<(Cow<'_, str>, Kind)>, LoadError> {
    let (texts, types) = (metadata.require::<&Strings>(keys::TOKENS)?, metadata.get::<&[i64]>(TYPES)?);
    types.map_or(Ok(()), |types| keys::check_length(metadata, TYPES, types.len()))?;
    let mut tokens = Vec::with_capacity(texts.len());
    for (id, bytes) in texts.iter().enumerate() {
        let fault = |why: &str| keys::damaged(metadata, format_args!("token {id} {why}"));
        let text = str::from_utf8(bytes).map_err(|_| fault("is not UTF-8"))?;
        if text.len() > LONGEST_PIECE {
            return Err(fault(&format!("has more than {LONGEST_PIECE} bytes")));
        }
        let kind = types.map_or(Some(Kind::Normal), |types| Kind::try_from(i32::try_from(types[id]).ok()?).ok());
        tokens.push((text.into(), kind.ok_or_else(|| fault("has an unknown type"))?));
    }
    Ok(tokens)
}

/// The tokens that end an output, with the `eos` token first.
pub(super) fn end_tokens(metadata: &Metadata) -> Result<Vec<Token>, LoadError> {
    let named = ["eos", "eot", "eom"].into_iter().filter_map(|name| keys::token_id(metadata, name).transpose());
    let mut ends = named.collect::<Result<Vec<_>, _>>()?;
    let (texts, types) = (metadata.require::<&Strings>(keys::TOKENS)?, metadata.get::<&[i64]>(TYPES)?);
    // In gpt-oss's format, `<|end|>` only closes a message, and the answer may still follow.
    let has_channels = keys::has_token(metadata, "<|return|>")?;
    let is_end = |id: Token, text: &[u8]| match text {
        b"<|end|>" => !has_channels,
        // Gemma has this as a tag of HTML.
        b"</s>" => types.and_then(|types| types.get(id as usize)) == Some(&(Kind::Control as i64)),
        [.., b'>' | b']' | b'['] => END_NAMES.split(' ').any(|name| name.as_bytes() == text),
        _ => false,
    };
    if keys::class(metadata)?.frames_on_request() || ends.is_empty() {
        ends.extend(texts.iter().zip(0..).filter(|&(text, id)| is_end(id, text)).map(|(_, id)| id));
    }
    let mut seen = std::collections::HashSet::new();
    ends.retain(|&id| seen.insert(id));
    Ok(ends)
}

/// Whether the converter made the token up, to fill the rows of the embedding.
fn is_padding(text: &str) -> bool {
    let number = text.strip_prefix("[PAD").and_then(|rest| rest.strip_suffix(']'));
    number.is_some_and(|number| number.parse::<Token>().is_ok())
}

/// Whether a text is like `<s>` or `[INST]`. No trainer learns such a token, since none joins brackets to letters.
fn is_tag(text: &str) -> bool {
    let is_enclosed = matches!(text.as_bytes(), [b'<', .., b'>'] | [b'[', .., b']']);
    is_enclosed && text.contains(|letter: char| letter.is_ascii_alphabetic()) && !text.starts_with("<0x")
}

/// The converter calls a token a control token by its looks. In these models' own tokenizers it is not special, and so
/// shows in their output.
fn is_plain(text: &str, architecture: &str) -> bool {
    let qwen = ["<|fim_", "<|repo_name|>", "<|file_sep|>"].into_iter().filter(|_| architecture.starts_with("qwen"));
    qwen.chain(["<｜tool", "<｜fim", "<｜User｜>", "<｜Assistant｜>", "<unused"]).any(|start| text.starts_with(start))
}

impl Tokens {
    pub(super) fn read(metadata: &Metadata, class: Class) -> Result<Self, LoadError> {
        let (mut tokens, architecture) = (saved(metadata)?, keys::architecture(metadata)?);
        let template = keys::template(metadata)?.unwrap_or_default();
        let is_scored = matches!(class, Class::Llama | Class::Gemma) && !metadata.values.contains_key(keys::MERGES);
        for (text, kind) in &mut tokens {
            *kind = match *kind {
                _ if is_padding(text) => Kind::Unused,
                Kind::Control if is_plain(text, architecture) => Kind::UserDefined,
                // The converter makes Gemma 4's channel and tool tokens plain, for llama.cpp's own parser.
                Kind::UserDefined if architecture == "gemma4" && text.contains('|') => Kind::Control,
                // SentencePiece's user-defined pieces are converted as normal ones unless the settings list them.
                Kind::Normal if is_scored && is_tag(text) && template.contains(&**text) => Kind::Control,
                Kind::Normal if is_scored && is_tag(text) => Kind::UserDefined,
                kind => kind,
            };
            restore_text(text, *kind, class);
        }
        restore_dropped(metadata, class, &mut tokens)?;
        // These ids may be mere defaults of config.json, which point at some letter.
        let named = ["bos", "unknown", "padding"].into_iter().filter_map(|it| keys::token_id(metadata, it).transpose());
        for id in named.collect::<Result<Vec<_>, _>>()?.into_iter().chain(end_tokens(metadata)?) {
            let (text, kind) = &mut tokens[id as usize];
            if is_tag(text) && !is_plain(text, architecture) {
                *kind = Kind::Control;
            }
        }
        let kinds = tokens.iter().map(|(_, kind)| *kind).collect();
        Ok(Self { vocabulary: Vocabulary::new(tokens.into_iter().map(|(text, _)| text)), kinds })
    }

    /// The tokens that are matched whole in a text. GGUF does not say which swallow the spaces beside them.
    pub(super) fn added(&self, metadata: &Metadata, class: Class) -> Result<Vec<AddedToken>, LoadError> {
        let is_phi = keys::architecture(metadata)? == "phi3" && self.vocabulary.id("<|end|>").is_some();
        let added = |(id, text): (Token, &str)| {
            let is_special = match self.kinds[id as usize] {
                Kind::Control | Kind::Unknown => true,
                Kind::UserDefined => false,
                Kind::Normal | Kind::Unused | Kind::Byte => return None,
            };
            let is_normalized = !is_special && (class == Class::Bert || class == Class::Gemma && text.contains('▁'));
            let takes_space_before = text == "<mask>" && matches!(class, Class::Roberta | Class::XlmRoberta);
            let takes_space_after = is_phi && !["<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>"].contains(&text);
            let token = AddedToken::from(text, is_special).normalized(is_normalized);
            Some(token.lstrip(takes_space_before).rstrip(takes_space_after))
        };
        Ok(self.vocabulary.iter().filter_map(added).collect())
    }
}

fn restore_text(text: &mut Cow<str>, kind: Kind, class: Class) {
    *text = match (class, kind) {
        _ if is_padding(text) => "".into(),
        (Class::Gemma, Kind::UserDefined) => text.replace(' ', "▁").into(),
        (Class::Bert, Kind::Control | Kind::Unknown) => return,
        // llama.cpp marks the start of a word, and WordPiece its continuation.
        (Class::Bert, _) => match text.strip_prefix('▁') {
            Some(word) if is_padding(word) => "".into(),
            Some(word) => word.to_owned().into(),
            None => format!("##{text}").into(),
        },
        _ => return,
    };
}

/// Puts back the tokens that the original's class adds after its SentencePiece file.
fn restore_dropped(metadata: &Metadata, class: Class, tokens: &mut [(Cow<str>, Kind)]) -> Result<(), LoadError> {
    let used = tokens.iter().rposition(|(text, _)| !text.is_empty()).map_or(0, |last| last + 1);
    let dropped: Vec<String> = match class {
        Class::T5 if !keys::has_token(metadata, "<extra_id_0>")? && !keys::has_token(metadata, "▁<extra_id_0>")? => {
            (0..SENTINELS).rev().map(|index| format!("<extra_id_{index}>")).collect()
        }
        Class::XlmRoberta if !keys::has_token(metadata, "<mask>")? => vec!["<mask>".into()],
        _ => Vec::new(),
    };
    let places = tokens.get_mut(used..used + dropped.len()).unwrap_or_default();
    places.iter_mut().zip(dropped).for_each(|(place, text)| *place = (text.into(), Kind::Control));
    Ok(())
}
