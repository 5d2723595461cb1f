//! Transformers' clean-up of decoded text, applied incrementally. Whatever the next piece could still change is held
//! back, so the pieces add up to the same text however it is cut.

use std::mem::take;

/// Transformers' `clean_up_tokenization_spaces`: each of these loses its spaces, in this order.
const SPACED: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

/// The default changes nothing.
#[derive(Clone, Default)]
pub struct CleanUp {
    strip: Option<Strip>,
    /// Each pattern, and the end of its input that may begin it.
    patterns: Vec<(&'static str, String)>,
}

/// Takes the white space off both ends of the text.
#[derive(Clone, Default)]
struct Strip {
    has_begun: bool,
    held: String,
}

impl CleanUp {
    pub(crate) fn new(strips: bool, closes_spaces: bool) -> Self {
        let patterns = SPACED.into_iter().filter(|_| closes_spaces).map(|pattern| (pattern, String::new()));
        Self { strip: strips.then(Strip::default), patterns: patterns.collect() }
    }

    /// Returns the text that can be streamed now, which is all that is left if this `piece` `is_last`.
    pub fn push(&mut self, mut piece: String, is_last: bool) -> String {
        if let Some(Strip { has_begun, held }) = &mut self.strip {
            piece = take(held) + if *has_begun { &piece } else { piece.trim_start() };
            *has_begun |= !piece.is_empty();
            *held = piece.split_off(piece.trim_end().len());
        }
        for (pattern, held) in &mut self.patterns {
            piece = take(held) + &piece;
            let unmatched = piece.match_indices(*pattern).last().map_or(0, |(at, _)| at + pattern.len());
            let begins = |&at: &usize| pattern.as_bytes().starts_with(&piece.as_bytes()[at..]);
            if let Some(at) = (unmatched..piece.len()).find(begins).filter(|_| !is_last) {
                *held = piece.split_off(at);
            }
            piece = piece.replace(*pattern, pattern.trim());
        }
        piece
    }

    /// Whether it is holding text back.
    pub fn holds_text(&self) -> bool {
        self.patterns.iter().any(|(_, held)| !held.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn streamed(strips: bool, pieces: &[&str]) -> String {
        let mut clean_up = CleanUp::new(strips, true);
        let text: String = pieces.iter().map(|&piece| clean_up.push(piece.into(), false)).collect();
        text + &clean_up.push(String::new(), true)
    }

    #[test]
    fn spaces_go_from_before_punctuation_and_contractions() {
        assert_eq!(streamed(false, &["I", " do", " n", "'", "t", " ", ",", " it", " '", "s", " n"]), "I don't, it's n");
        assert_eq!(streamed(true, &[" ", " a ", " ", "b", " !", " "]), "a  b!");
    }

    #[test]
    fn the_pieces_add_up_to_the_whole_text_cleaned_at_once() {
        let config =
            Config { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let pieces = select(&[" ", " ", "  ", "'", " '", "' ", ".", " ,", "n", " n", "'t", "s", "v", "e", "é", ""][..]);
        proptest!(config, |(strips: bool, pieces in prop::collection::vec(pieces, 0..12))| {
            let whole = pieces.concat();
            let whole = if strips { whole.trim().to_owned() } else { whole };
            let cleaned = SPACED.into_iter().fold(whole, |text, spaced| text.replace(spaced, spaced.trim()));
            prop_assert_eq!(streamed(strips, &pieces), cleaned);
        });
    }
}
