//! Encodes a text, or a pair of texts, with the special tokens and the truncation that transformers gives an encoder.

use penstock_protocol::{PoolingInput, Token};

use crate::Tokenizer;
use crate::frame::{FIRST, Pairing, SECOND};

impl Tokenizer {
    /// Puts the source language into the frame, if the tokenizer has one, as mBART's does. The texts of a pair then
    /// share one frame.
    pub fn add_source_language_to_pairs(&mut self) {
        let languages = self.languages.as_ref();
        let Some(frame) = languages.and_then(|it| it.source_frame(it.default_source.as_ref()?).ok()) else { return };
        let tokens = [&frame.before, &[FIRST, SECOND][..], &frame.after].concat();
        (self.frame, self.pairing) = (frame, Pairing(tokens.into_iter().map(|token| (token, 0)).collect()));
    }

    /// Returns `tokens` without the special tokens around them, if they have those.
    pub fn unframed<'a>(&self, tokens: &'a [Token]) -> Option<&'a [Token]> {
        tokens.strip_prefix(&self.frame.before[..])?.strip_suffix(&self.frame.after[..])
    }

    pub fn framed_length(&self, first: &[Token], second: Option<&[Token]>) -> usize {
        match second {
            None => self.frame.before.len() + first.len() + self.frame.after.len(),
            Some(second) => self.pairing.0.len().saturating_sub(2) + first.len() + second.len(),
        }
    }

    /// Truncates the texts until they fit in `limit` with their special tokens, the longer of two first
    /// (`longest_first`).
    pub fn encode_pair(
        &self,
        first: &[Token],
        second: Option<&[Token]>,
        limit: usize,
        cuts_start: bool,
    ) -> PoolingInput {
        let room = limit.saturating_sub(self.framed_length(&[], second.map(|_| &[][..])));
        let kept = |length: usize, count: usize| if cuts_start { length - count..length } else { 0..count };
        let Some(second) = second else {
            let tokens = [&self.frame.before, &first[kept(first.len(), room.min(first.len()))], &self.frame.after];
            return PoolingInput { tokens: tokens.concat(), ..PoolingInput::default() };
        };
        let shorter = first.len().min(second.len()).min(room / 2);
        let longer = first.len().max(second.len()).min(room - shorter);
        let counts = if first.len() > second.len() { [longer, shorter] } else { [shorter, longer] };
        let mut input = PoolingInput::default();
        for (token, segment) in &self.pairing.0 {
            input.tokens.extend(match *token {
                FIRST => &first[kept(first.len(), counts[0])],
                SECOND => &second[kept(second.len(), counts[1])],
                _ => std::slice::from_ref(token),
            });
            input.types.resize(input.tokens.len(), *segment);
        }
        input
    }
}
