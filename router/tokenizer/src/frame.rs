//! The special tokens that a tokenizer puts around a text, or around a pair of texts.

use std::ops::Range;

use penstock_protocol::Token;
use tokenizers::Encoding;

use crate::model::Pipeline;

/// The special tokens that the post-processor adds before and after a text, such as BOS and EOS.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    pub before: Vec<Token>,
    pub(crate) after: Vec<Token>,
}

/// How many tokens of an input are kept, and from which end.
#[derive(Clone, Copy)]
pub struct Truncation {
    pub count: usize,
    pub keeps_start: bool,
}

impl Frame {
    /// Truncation keeps the added special tokens, and they count towards its limit.
    pub fn around(&self, tokens: &[Token], cut: Option<Truncation>) -> Vec<Token> {
        [&self.before, &tokens[self.kept(tokens.len(), cut)], &self.after].concat()
    }

    /// Which of an input's `count` tokens are kept.
    pub fn kept(&self, count: usize, cut: Option<Truncation>) -> Range<usize> {
        let room = cut.map_or(usize::MAX, |cut| cut.count.saturating_sub(self.before.len() + self.after.len()));
        let lost = count.saturating_sub(room);
        if cut.is_some_and(|cut| cut.keeps_start) { 0..count - lost } else { lost..count }
    }

    /// What the tokenizer's post-processor puts around a text.
    pub(crate) fn of(tokenizer: &Pipeline) -> tokenizers::Result<Self> {
        const TEXT: Token = Token::MAX;
        let text = Encoding::from_tokens(vec![tokenizers::Token::new(TEXT, "text".into(), (0, 4))], 0);
        let framed = tokenizer.post_process(text, None, true)?;
        match framed.get_ids().split(|&token| token == TEXT).collect::<Vec<_>>()[..] {
            [before, after] => Ok(Self { before: before.to_vec(), after: after.to_vec() }),
            _ => Err("its `post_processor` must have the text exactly once".into()),
        }
    }
}

/// Where the two texts go among the tokens of a [`Pairing`].
pub(crate) const FIRST: Token = Token::MAX;
pub(crate) const SECOND: Token = Token::MAX - 1;

/// The template for a pair of texts: the special tokens and the positions of the texts, each with its token type.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pairing(pub(crate) Vec<(Token, u8)>);

impl Pairing {
    /// What the tokenizer's post-processor does, if that has each text once.
    pub(crate) fn of(tokenizer: &Pipeline) -> Option<Self> {
        let text =
            |id, segment| Encoding::from_tokens(vec![tokenizers::Token::new(id, "text".into(), (0, 4))], segment);
        let framed = tokenizer.post_process(text(FIRST, 0), Some(text(SECOND, 1)), true).ok()?;
        let has_once = |text: &Token| framed.get_ids().iter().filter(|&token| token == text).count() == 1;
        let segments = framed.get_type_ids().iter().map(|&segment| segment.min(u8::MAX.into()) as u8);
        [FIRST, SECOND].iter().all(has_once).then(|| Self(framed.get_ids().iter().copied().zip(segments).collect()))
    }

    /// The first text in its `frame`, then the second, which ends as the first does. RoBERTa's also starts so. In a
    /// frame without an end, such as Llama's, the second starts as the first does.
    pub(crate) fn from_frame(Frame { before, after }: &Frame, doubles_separator: bool) -> Self {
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
    pub(crate) fn repeating(Frame { before, after }: &Frame) -> Self {
        let framed =
            |text, segment| [before, &[text][..], after].concat().into_iter().map(move |token| (token, segment));
        Self(framed(FIRST, 0).chain(framed(SECOND, 1)).collect())
    }

    /// Makes every token type zero, for a tokenizer that gives its model no `token_type_ids`.
    pub(crate) fn drop_segments(&mut self) {
        self.0.iter_mut().for_each(|(_, segment)| *segment = 0);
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
