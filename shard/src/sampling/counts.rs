//! What the penalties and the n-gram ban need to know of a sequence, updated token by token. A step then costs as much
//! as it has edits, however long the sequence is.

use std::collections::HashMap;

use penstock_protocol::Token;

/// How often each token occurs, sorted by token.
#[derive(Clone, Default)]
pub(super) struct TokenCounts(Vec<TokenCount>);

#[derive(Clone, Copy)]
pub(super) struct TokenCount {
    pub(super) token: Token,
    pub(super) in_all: u32,
    pub(super) in_output: u32,
}

impl TokenCounts {
    pub(super) fn add(&mut self, token: Token, is_output: bool) {
        let at = self.0.binary_search_by_key(&token, |it| it.token).unwrap_or_else(|at| {
            self.0.insert(at, TokenCount { token, in_all: 0, in_output: 0 });
            at
        });
        self.0[at].in_all += 1;
        self.0[at].in_output += u32::from(is_output);
    }

    pub(super) fn remove(&mut self, token: Token, is_output: bool) {
        let at = self.0.binary_search_by_key(&token, |it| it.token).expect("it was added");
        self.0[at].in_all -= 1;
        self.0[at].in_output -= u32::from(is_output);
        if self.0[at].in_all == 0 {
            self.0.remove(at);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = TokenCount> {
        self.0.iter().copied()
    }
}

/// A longer context is indexed by this many of its last tokens.
const KEY_TOKENS: usize = 6;
type Key = [Token; KEY_TOKENS];

/// Finds the tokens that have followed a context of one length.
#[derive(Clone)]
pub(super) struct NgramIndex {
    context: usize,
    /// For each key, the last position that it comes before.
    latest: HashMap<Key, u32>,
    /// For each position from `context` on, the previous position with the same key.
    earlier: Vec<Option<u32>>,
}

impl NgramIndex {
    pub(super) fn new(context: usize) -> Self {
        Self { context, latest: HashMap::new(), earlier: Vec::new() }
    }

    fn key(&self, before: &[Token]) -> Option<Key> {
        let (context, mut key) = (&before[before.len().checked_sub(self.context)?..], Key::default());
        key.iter_mut().zip(context.iter().rev()).for_each(|(place, &token)| *place = token);
        Some(key)
    }

    /// Indexes the position that follows `before`.
    pub(super) fn add(&mut self, before: &[Token]) {
        if let Some(key) = self.key(before) {
            self.earlier.push(self.latest.insert(key, before.len() as u32));
        }
    }

    /// Undoes the last [`NgramIndex::add`].
    pub(super) fn remove(&mut self, before: &[Token]) {
        if let Some(key) = self.key(before) {
            match self.earlier.pop().flatten() {
                Some(place) => self.latest.insert(key, place),
                None => self.latest.remove(&key),
            };
        }
    }

    /// The tokens that have followed the context that `tokens` ends with. All of `tokens` must have been added.
    pub(super) fn of(&self, tokens: &[Token]) -> impl Iterator<Item = Token> {
        let latest = self.key(tokens).and_then(|key| self.latest.get(&key).copied());
        let places = std::iter::successors(latest, |&place| self.earlier[place as usize - self.context]);
        let runs = places.map(|place| &tokens[place as usize - self.context..=place as usize]);
        runs.filter(|run| tokens.ends_with(&run[..self.context])).map(|run| run[self.context])
    }
}
