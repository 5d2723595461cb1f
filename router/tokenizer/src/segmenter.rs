//! SentencePiece's own way of cutting a text, for the classes that transformers runs that library for.

use penstock_protocol::Token;
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizedString};

use crate::Spanned;
use crate::charsmap::Charsmap;
use crate::model::Pipeline;
use crate::sentencepiece::Normalizer;

/// Cuts text as SentencePiece itself does, since transformers runs that library for these models.
pub(crate) struct Segmenter {
    pub(crate) rules: Option<Charsmap>,
    pub(crate) spaces: Normalizer,
    pub(crate) pieces: Pipeline,
    /// Whether a text may begin with a language, as in `>>fra<< Hello`.
    pub(crate) takes_code: bool,
}

impl Segmenter {
    /// Its index in `pieces`.
    pub(crate) const UNKNOWN: Token = 0;

    /// `sections` is a text that has been cut at its added tokens.
    pub(crate) fn encode(
        &self,
        sections: &PreTokenizedString,
        numbering: &Pipeline,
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
