//! Every token's text in one string, and a hash table of ids to find it by.

use std::hash::BuildHasher;
use std::ops::Range;

use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};
use penstock_protocol::Token;

pub(crate) struct Vocabulary {
    texts: Texts,
    ids: HashTable<Token>,
    hasher: DefaultHashBuilder,
}

struct Texts {
    all: String,
    /// Where each token's text starts, and then where the last one ends.
    bounds: Vec<u32>,
}

impl Texts {
    fn at(&self, id: Token) -> &str {
        &self.all[self.bounds[id as usize] as usize..self.bounds[id as usize + 1] as usize]
    }
}

impl Vocabulary {
    /// A text's id is its index. An empty text leaves its id unused, and a repeated one is found under its first id.
    pub(crate) fn new(tokens: impl ExactSizeIterator<Item = impl AsRef<str>>) -> Self {
        let (mut ids, hasher) = (HashTable::with_capacity(tokens.len()), DefaultHashBuilder::default());
        let mut texts = Texts { all: String::new(), bounds: Vec::with_capacity(tokens.len() + 1) };
        texts.bounds.push(0);
        for (token, id) in tokens.zip(0..) {
            let token = token.as_ref();
            texts.all += token;
            texts.bounds.push(texts.all.len() as u32);
            let (is_same, hash) = (|&it: &Token| texts.at(it) == token, |&it: &Token| hasher.hash_one(texts.at(it)));
            if let (false, Entry::Vacant(entry)) = (token.is_empty(), ids.entry(hash(&id), is_same, hash)) {
                entry.insert(id);
            }
        }
        texts.all.shrink_to_fit();
        Self { texts, ids, hasher }
    }

    pub(crate) fn len(&self) -> usize {
        self.texts.bounds.len() - 1
    }

    pub(crate) fn id(&self, text: &str) -> Option<Token> {
        self.ids.find(self.hasher.hash_one(text), |&id| self.texts.at(id) == text).copied()
    }

    pub(crate) fn text(&self, id: Token) -> Option<&str> {
        ((id as usize) < self.len()).then(|| self.texts.at(id)).filter(|text| !text.is_empty())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Token, &str)> {
        (0..self.len() as Token).filter_map(|id| Some((id, self.text(id)?)))
    }

    /// The token `id`, standing for these `bytes` of a word.
    pub(super) fn token(&self, id: Token, bytes: Range<usize>) -> tokenizers::Token {
        tokenizers::Token::new(id, self.texts.at(id).to_owned(), (bytes.start, bytes.end))
    }
}
