//! The unigram model: of all ways to cut a word into pieces, the one whose scores add up to the most.

use penstock_protocol::Token;

use super::vocabulary::Vocabulary;

/// How far below the rarest piece SentencePiece scores an unknown letter.
const UNKNOWN_PENALTY: f64 = 10.0;

pub(crate) struct Unigram {
    /// A token that no word is cut into has none.
    scores: Vec<Option<f32>>,
    /// The bytes of the longest piece.
    longest: usize,
    unknown: Token,
    unknown_score: f64,
}

/// The last piece of the best way to cut a word up to some place.
#[derive(Clone, Copy)]
struct Step {
    id: Token,
    start: usize,
    total: f64,
}

impl Unigram {
    pub(crate) fn new(vocabulary: &Vocabulary, scores: Vec<Option<f32>>, unknown: Token) -> Self {
        let pieces = vocabulary.iter().filter(|(id, _)| scores[*id as usize].is_some());
        let longest = pieces.map(|(_, text)| text.len()).max().unwrap_or(0);
        let least = scores.iter().flatten().copied().fold(0.0, f32::min);
        Self { scores, longest, unknown, unknown_score: f64::from(least) - UNKNOWN_PENALTY }
    }

    pub(super) fn tokenize(&self, vocabulary: &Vocabulary, word: &str) -> Vec<tokenizers::Token> {
        let mut best: Vec<Option<Step>> = vec![None; word.len() + 1];
        for (start, letter) in word.char_indices() {
            let (before, letter_end) = (best[start].map_or(0.0, |step| step.total), start + letter.len_utf8());
            let furthest = word.len().min(start + self.longest).max(letter_end);
            for (best, end) in best[letter_end..=furthest].iter_mut().zip(letter_end..) {
                let id = word.get(start..end).and_then(|piece| vocabulary.id(piece));
                let piece = id.and_then(|id| Some((id, f64::from(self.scores[id as usize]?))));
                let unknown = (end == letter_end).then_some((self.unknown, self.unknown_score));
                if let Some((id, score)) = piece.or(unknown)
                    && best.is_none_or(|step| before + score > step.total)
                {
                    *best = Some(Step { id, start, total: before + score });
                }
            }
        }
        let (mut tokens, mut end) = (Vec::<tokenizers::Token>::new(), word.len());
        while let Some(Step { id, start, .. }) = best[end] {
            match tokens.last_mut().filter(|after| id == self.unknown && after.id == id) {
                Some(after) => after.offsets.0 = start,
                None => tokens.push(vocabulary.token(id, start..end)),
            }
            end = start;
        }
        tokens.reverse();
        tokens
    }
}
