//! Byte-pair encoding: of all neighbours that can be merged, those of the lowest rank are, and of those the leftmost.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use hashbrown::HashMap;
use penstock_protocol::Token;

use super::vocabulary::Vocabulary;

pub(crate) struct Bpe {
    pub(crate) merges: Merges,
    /// Whether a word that is in the vocabulary is one token, however its letters would merge.
    pub(crate) ignore_merges: bool,
    /// Whether a letter that the vocabulary lacks is spelled in tokens such as `<0xE2>`.
    pub(crate) byte_fallback: bool,
    /// The token for a run of letters that cannot be written. Without one they are left out.
    pub(crate) unknown: Option<Token>,
}

pub(crate) enum Merges {
    /// Each pair, with its rank and what it becomes.
    Listed(HashMap<(Token, Token), (u32, Token)>),
    /// The rank of each token, which any two that spell it are merged to. SentencePiece and tiktoken work this way.
    ByResult(Vec<u32>),
}

impl Merges {
    /// The rank of a token that no merge makes.
    pub(crate) const NEVER: u32 = u32::MAX;

    /// `pairs` are in the order of their ranks. One with a token that the vocabulary lacks can never be merged.
    pub(crate) fn listed<'a>(vocabulary: &Vocabulary, pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let (mut merges, mut joined) = (HashMap::with_capacity(pairs.size_hint().1.unwrap_or(0)), String::new());
        for ((left, right), rank) in pairs.zip(0..) {
            joined.clear();
            joined.extend([left, right]);
            if let [Some(left), Some(right), Some(merged)] = [left, right, &joined].map(|text| vocabulary.id(text)) {
                merges.insert((left, right), (rank, merged));
            }
        }
        Self::Listed(merges)
    }
}

/// A token of a word, in a linked list. One that has been merged into its left neighbour has no bytes left.
struct Symbol {
    id: Token,
    bytes: Range<usize>,
    previous: Option<usize>,
    next: usize,
}

impl Bpe {
    pub(super) fn tokenize(&self, vocabulary: &Vocabulary, word: &str) -> Vec<tokenizers::Token> {
        if let Some(id) = self.ignore_merges.then(|| vocabulary.id(word)).flatten() {
            return vec![vocabulary.token(id, 0..word.len())];
        }
        let mut symbols = self.letters(vocabulary, word);
        let merge_at = |symbols: &[Symbol], at: usize| {
            let left = Some(&symbols[at]).filter(|left| !left.bytes.is_empty())?;
            let right = symbols.get(left.next)?;
            let (rank, merged) = match &self.merges {
                Merges::Listed(pairs) => *pairs.get(&(left.id, right.id))?,
                Merges::ByResult(ranks) => {
                    let merged = vocabulary.id(word.get(left.bytes.start..right.bytes.end)?)?;
                    (ranks[merged as usize], merged)
                }
            };
            (rank != Merges::NEVER).then_some(Reverse((rank, at, merged)))
        };
        let mut queue: BinaryHeap<_> = (0..symbols.len()).filter_map(|at| merge_at(&symbols, at)).collect();
        while let Some(merge @ Reverse((_, at, merged))) = queue.pop() {
            // Either symbol may have been merged with another since the pair was queued.
            if merge_at(&symbols, at) != Some(merge) {
                continue;
            }
            let right = symbols[at].next;
            let (end, next) = (std::mem::take(&mut symbols[right].bytes).end, symbols[right].next);
            (symbols[at].id, symbols[at].bytes.end, symbols[at].next) = (merged, end, next);
            symbols.get_mut(next).into_iter().for_each(|next| next.previous = Some(at));
            queue.extend(symbols[at].previous.into_iter().chain([at]).filter_map(|at| merge_at(&symbols, at)));
        }
        symbols.into_iter().filter(|it| !it.bytes.is_empty()).map(|it| vocabulary.token(it.id, it.bytes)).collect()
    }

    fn letters(&self, vocabulary: &Vocabulary, word: &str) -> Vec<Symbol> {
        let mut symbols = Vec::with_capacity(word.len());
        let push = |symbols: &mut Vec<Symbol>, id, bytes| {
            symbols.push(Symbol { id, bytes, previous: symbols.len().checked_sub(1), next: symbols.len() + 1 });
        };
        let in_bytes = |letter: &str| -> Option<Vec<Token>> {
            letter.bytes().map(|byte| vocabulary.id(&format!("<0x{byte:02X}>"))).collect()
        };
        for bytes in word.char_indices().map(|(at, letter)| at..at + letter.len_utf8()) {
            let letter = &word[bytes.clone()];
            if let Some(id) = vocabulary.id(letter) {
                push(&mut symbols, id, bytes);
            } else if let Some(ids) = self.byte_fallback.then(|| in_bytes(letter)).flatten() {
                ids.into_iter().zip(bytes).for_each(|(id, at)| push(&mut symbols, id, at..at + 1));
            } else if let Some(unknown) = self.unknown {
                match symbols.last_mut().filter(|last| last.id == unknown) {
                    Some(last) => last.bytes.end = bytes.end,
                    None => push(&mut symbols, unknown, bytes),
                }
            }
        }
        symbols
    }
}
