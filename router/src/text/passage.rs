//! A text, or a pair of texts, framed and cut as an encoder's tokenizer does it.

use penstock_protocol::{PoolingInput, Token};
use tokenizers::Encoding;

use super::{Frame, Tokenizer};

/// Where the two texts go among the tokens of a [`Pairing`].
const FIRST: Token = Token::MAX;
const SECOND: Token = Token::MAX - 1;

/// What the tokenizer makes of a pair: its frame's tokens and the places of the texts, each with its segment.
#[derive(Clone, Debug, Default)]
pub(super) struct Pairing(Vec<(Token, u8)>);

impl Pairing {
    /// What the tokenizer's post-processor does, if that has each text once.
    pub(super) fn of(tokenizer: &tokenizers::Tokenizer) -> Option<Self> {
        let text =
            |id, segment| Encoding::from_tokens(vec![tokenizers::Token::new(id, "text".into(), (0, 4))], segment);
        let framed = tokenizer.post_process(text(FIRST, 0), Some(text(SECOND, 1)), true).ok()?;
        let has_once = |text: &Token| framed.get_ids().iter().filter(|&token| token == text).count() == 1;
        let segments = framed.get_type_ids().iter().map(|&segment| segment.min(u8::MAX.into()) as u8);
        [FIRST, SECOND].iter().all(has_once).then(|| Self(framed.get_ids().iter().copied().zip(segments).collect()))
    }

    /// The first text in its `frame`, then the second, which ends as the first does. RoBERTa's also starts so. In a
    /// frame without an end, such as Llama's, the second starts as the first does.
    pub(super) fn from_frame(Frame { before, after }: &Frame, doubles_separator: bool) -> Self {
        let first = [before, &[FIRST][..], after].concat().into_iter().map(|token| (token, 0));
        let between = match (before.is_empty(), after.is_empty()) {
            (false, true) => &before[..],
            (false, false) if doubles_separator => after,
            _ => &[],
        };
        let second = [between, &[SECOND], after].concat();
        Self(first.chain(second.into_iter().map(|token| (token, u8::from(!doubles_separator)))).collect())
    }

    /// Each text in its own `frame`, as a decoder's tokenizer has it.
    pub(super) fn repeating(Frame { before, after }: &Frame) -> Self {
        let framed =
            |text, segment| [before, &[text][..], after].concat().into_iter().map(move |token| (token, segment));
        Self(framed(FIRST, 0).chain(framed(SECOND, 1)).collect())
    }

    /// For a tokenizer that gives its model no `token_type_ids`.
    pub(super) fn drop_segments(&mut self) {
        self.0.iter_mut().for_each(|(_, segment)| *segment = 0);
    }
}

impl Tokenizer {
    /// Puts the source language into the frame, if the tokenizer has one, as mBART's does. The texts of a pair then share
    /// one frame.
    pub fn frame_passages_with_language(&mut self) {
        let languages = self.languages.as_ref();
        let Some(frame) = languages.and_then(|it| it.source_frame(it.default_source.as_ref()?).ok()) else { return };
        let tokens = [&frame.before, &[FIRST, SECOND][..], &frame.after].concat();
        (self.frame, self.pairing) = (frame, Pairing(tokens.into_iter().map(|token| (token, 0)).collect()));
    }

    /// What is inside the frame, if `tokens` have it.
    pub(crate) fn unframed<'a>(&self, tokens: &'a [Token]) -> Option<&'a [Token]> {
        tokens.strip_prefix(&self.frame.before[..])?.strip_suffix(&self.frame.after[..])
    }

    pub(crate) fn framed_length(&self, first: &[Token], second: Option<&[Token]>) -> usize {
        match second {
            None => self.frame.before.len() + first.len() + self.frame.after.len(),
            Some(second) => self.pairing.0.len().saturating_sub(2) + first.len() + second.len(),
        }
    }

    /// The texts are cut until they fit in `limit` with their frame, the longer of two first.
    pub(crate) fn passage(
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
        let mut passage = PoolingInput::default();
        for (token, segment) in &self.pairing.0 {
            passage.tokens.extend(match *token {
                FIRST => &first[kept(first.len(), counts[0])],
                SECOND => &second[kept(second.len(), counts[1])],
                _ => std::slice::from_ref(token),
            });
            passage.types.resize(passage.tokens.len(), *segment);
        }
        passage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_with_one_side_goes_around_each_text_of_a_pair() {
        let pair = |before: &[Token], after: &[Token]| -> Vec<Token> {
            let frame = Frame { before: before.into(), after: after.into() };
            Pairing::from_frame(&frame, true).0.into_iter().map(|(token, _)| token).collect()
        };
        assert_eq!(pair(&[1], &[]), [1, FIRST, 1, SECOND]);
        assert_eq!(pair(&[], &[2]), [FIRST, 2, SECOND, 2]);
        assert_eq!(pair(&[1], &[2]), [1, FIRST, 2, 2, SECOND, 2]);
        let repeated = Pairing::repeating(&Frame { before: vec![1], after: vec![2] }).0;
        assert_eq!(repeated, [(1, 0), (FIRST, 0), (2, 0), (1, 1), (SECOND, 1), (2, 1)]);
    }
}
