//! Tokenizes only as much of a long text as is needed, since tokenizing takes hundreds of times a text's size in
//! memory.

use penstock_protocol::Token;
use tokenizers::{AddedToken, Result};

use crate::Tokenizer;

/// The most bytes that are tokenized at once only to be counted.
const WINDOW: usize = 64 << 10;
/// Cutting a text changes only the tokens near the cut: fewer than this. WordPiece comes closest, since it makes one
/// token of a word of more than 100 letters, and may make 100 of a part of it.
const CUT_MARGIN: usize = 128;

impl Tokenizer {
    /// Returns all of a text's tokens, or at least `count` of them from its start or its end.
    pub fn encode_side(&self, text: &str, count: usize, from_end: bool) -> Result<Vec<Token>> {
        let enough = count + CUT_MARGIN;
        // Eight bytes for a token are enough in most texts.
        if 16 * enough < text.len().min(WINDOW) {
            let tokens = self.encode_bare(split(text, 16 * enough, from_end).0)?;
            if tokens.len() >= enough {
                return Ok(tokens);
            }
        }
        self.encode_bare(self.side_past(text, enough, from_end)?.map_or(text, |(side, _)| side))
    }

    /// Returns a lower bound on the number of tokens in `text`, if a part of it already has more than `limit`.
    pub fn count_if_far_past(&self, text: &str, limit: usize) -> Result<Option<usize>> {
        Ok(self.side_past(text, limit, false)?.map(|(_, count)| count))
    }

    /// Returns the fewest windows from one end of `text` that are sure to have more than `limit` tokens, and a lower
    /// bound on their count. A text of one window is not counted, since that would cost as much as tokenizing it.
    fn side_past<'a>(&self, text: &'a str, limit: usize, from_end: bool) -> Result<Option<(&'a str, usize)>> {
        if text.len() <= WINDOW.max(limit) {
            return Ok(None);
        }
        // Such a token swallows the whitespace beside it, however far that reaches into other windows.
        let swallows = |token: &AddedToken| (token.lstrip || token.rstrip) && text.contains(&token.content);
        let trims = self.input.get_added_vocabulary().get_added_tokens_decoder().values().any(swallows);
        let (mut rest, mut count) = (text, 0);
        while count + rest.len() > limit {
            let window;
            (window, rest) = split(rest, WINDOW, from_end);
            let tokens = self.encode_bare(if trims { window.trim() } else { window })?;
            count += tokens.len().saturating_sub(2 * CUT_MARGIN);
            if count > limit {
                let side = if from_end { &text[rest.len()..] } else { &text[..text.len() - rest.len()] };
                return Ok(Some((side, count)));
            }
        }
        Ok(None)
    }
}

/// Splits at most `most` bytes, and at least half as many, off one end of `text`. Returns them and the rest.
fn split(text: &str, most: usize, from_end: bool) -> (&str, &str) {
    if text.len() <= most {
        return (text, "");
    }
    let offsets = (most / 2..=most).map(|bytes| if from_end { text.len() - bytes } else { bytes });
    let mut offsets = offsets.filter(|&at| text.is_char_boundary(at));
    // A cut at a space leaves every other word as it was, even a long number that is split from its start.
    let cut = offsets.clone().find(|&at| text[at..].starts_with(' ')).or_else(|| offsets.next());
    let (start, end) = text.split_at(cut.unwrap_or(if from_end { 0 } else { text.len() }));
    if from_end { (end, start) } else { (start, end) }
}
