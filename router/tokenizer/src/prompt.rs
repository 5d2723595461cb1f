//! A text to tokenize, and where each of its tokens comes from.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use penstock_protocol::Token;

pub struct Prompt {
    pub text: String,
    /// Without it, a special token counts wherever the text has one.
    pub(crate) typed: Option<Typed>,
}

pub(crate) struct Typed {
    /// Where the characters are, in order, that no guarded token may include.
    pub(crate) offsets: Vec<usize>,
    pub(crate) guarded: Arc<HashSet<Token>>,
}

/// A token and its byte offsets in the text. A special token that the tokenizer added has none.
pub struct Spanned {
    pub id: Token,
    pub bytes: Range<usize>,
}

impl Prompt {
    /// Where the text has the special `token`, and no user typed it.
    pub(crate) fn places_of(&self, token: &str) -> Vec<Range<usize>> {
        let typed = self.typed.as_ref().map_or(&[][..], |typed| &typed.offsets);
        let is_typed = |place: &Range<usize>| {
            typed.get(typed.partition_point(|&at| at < place.start)).is_some_and(|at| place.contains(at))
        };
        self.text.match_indices(token).map(|(at, _)| at..at + token.len()).filter(|place| !is_typed(place)).collect()
    }

    /// Replaces places that no user typed, which are given in order. It returns where each new text is.
    pub fn replace<'a>(&mut self, changes: impl Iterator<Item = (Range<usize>, &'a str)>) -> Vec<Range<usize>> {
        let (old, mut copied, mut ends) = (std::mem::take(&mut self.text), 0, Vec::new());
        let change = |(place, new): (Range<usize>, &str)| {
            self.text.extend([&old[copied..place.start], new]);
            copied = place.end;
            ends.push((place.end, self.text.len()));
            self.text.len() - new.len()..self.text.len()
        };
        let places = changes.map(change).collect();
        self.text += &old[copied..];
        for offset in self.typed.iter_mut().flat_map(|typed| &mut typed.offsets) {
            if let Some((old_end, new_end)) = ends[..ends.partition_point(|(end, _)| end <= offset)].last() {
                *offset = *offset - old_end + new_end;
            }
        }
        places
    }
}

impl<T: Into<String>> From<T> for Prompt {
    fn from(text: T) -> Self {
        Self { text: text.into(), typed: None }
    }
}
