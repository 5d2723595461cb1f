//! Finds out which characters of a prompt its users typed, as far as they could be part of a special token.
//!
//! The chat is rendered a second time, with a mark before each such character. The marks go wherever the template
//! takes the text, and are then removed. Marking the two ends of every special token, wherever they occur, also
//! catches one that only comes together in the prompt.

use std::collections::HashSet;

use aho_corasick::{AhoCorasick, MatchKind};
use penstock_protocol::Token;
use serde_json::Value;

use super::conversation::{Conversation, TemplateError};
use crate::Tokenizer;
use crate::prompt::{Prompt, Typed};

/// The mark is rare, and printable so that no filter escapes it. One that a user types gets a mark too.
pub(super) const MARK: char = '\u{2e0e}';
/// These tokens are not guarded: the model writes them, clients send them back, and templates look for them.
const THOUGHT_TAGS: [&str; 2] = ["<think>", "</think>"];

pub(super) struct Guard {
    /// Finds every added token.
    added: AhoCorasick,
    /// For each of those, whether it is guarded.
    is_guarded: Vec<bool>,
    guarded: std::sync::Arc<HashSet<Token>>,
    /// The punctuation that guarded tokens begin and end with.
    ends: HashSet<char>,
}

impl Guard {
    /// The `image_tokens` are guarded even if the tokenizer does not call them special.
    pub(super) fn new(tokenizer: &Tokenizer, templates: &[&str], image_tokens: &[String]) -> Result<Self, String> {
        // DeepSeek's turns begin with tokens that its tokenizer does not call special.
        let marks_turns = |text: &str| {
            (text.starts_with("<|") || text.starts_with("<｜")) && templates.iter().any(|source| source.contains(text))
        };
        let mut tokens = Vec::from_iter(tokenizer.input.get_added_tokens_decoder());
        tokens.retain(|(_, token)| !token.content.trim().is_empty());
        let is_guarded: Vec<bool> = tokens
            .iter()
            .map(|(_, it)| it.special || marks_turns(&it.content) || image_tokens.contains(&it.content))
            .collect();
        let guarded = || tokens.iter().zip(&is_guarded).filter(|(_, guarded)| **guarded).map(|(token, _)| token);
        let ends = guarded().flat_map(|(_, it)| [it.content.trim().chars().next(), it.content.trim().chars().last()]);
        let texts = tokens.iter().map(|(_, token)| token.content.trim());
        let added = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(texts);
        Ok(Self {
            added: added.map_err(|error| error.to_string())?,
            guarded: guarded().map(|(id, _)| *id).collect::<HashSet<_>>().into(),
            ends: ends.flatten().filter(|letter| !letter.is_alphanumeric()).collect(),
            is_guarded,
        })
    }

    pub(super) fn prompt(
        &self,
        chat: &Conversation,
        render: impl Fn(&Conversation) -> Result<String, TemplateError>,
    ) -> Result<Prompt, TemplateError> {
        let (plain, thorough) = (render(chat)?, self.marked(chat, &self.ends));
        let (text, offsets) = match (thorough != *chat).then(|| render(&thorough).map(|marked| unmark(&marked))) {
            None => (plain, Vec::new()),
            Some(Ok((text, offsets))) if text == plain => (text, offsets),
            // The template looks at the characters that were marked, so only whole tokens are hidden from it.
            Some(_) => unmark(&render(&self.marked(chat, &HashSet::new()))?),
        };
        Ok(Prompt { text, typed: Some(Typed { offsets, guarded: self.guarded.clone() }) })
    }

    fn marked(&self, chat: &Conversation, ends: &HashSet<char>) -> Conversation {
        let plain = |text: &str| self.mark(text, ends, &[]);
        let allowed = [&THOUGHT_TAGS[..], &chat.markers].concat();
        let message = |message: &Value| match message["role"] == "assistant" {
            true => map_strings(message, &|text| self.mark(text, ends, &allowed)),
            false => map_strings(message, &plain),
        };
        Conversation {
            messages: chat.messages.iter().map(message).collect(),
            tools: chat.tools.iter().map(|tool| map_strings(tool, &plain)).collect(),
            variables: chat.variables.iter().map(|(name, value)| (name.clone(), map_strings(value, &plain))).collect(),
            markers: chat.markers.clone(),
            ..*chat
        }
    }

    /// Marks `ends`, and the last character of each guarded token. Other added tokens stay as they are.
    fn mark(&self, text: &str, ends: &HashSet<char>, allowed: &[&str]) -> String {
        let (mut marked, mut tokens) = (String::with_capacity(text.len()), self.added.find_iter(text).peekable());
        let is_allowed = |token: &str| allowed.iter().any(|marker| marker.contains(token));
        for (at, letter) in text.char_indices() {
            tokens.next_if(|token| token.end() <= at);
            let needs_mark = match tokens.peek().filter(|token| token.start() <= at) {
                Some(token) if !self.is_guarded[token.pattern()] || is_allowed(&text[token.range()]) => false,
                Some(token) if token.end() == at + letter.len_utf8() => true,
                _ => ends.contains(&letter),
            };
            marked.extend((needs_mark || letter == MARK).then_some(MARK).into_iter().chain([letter]));
        }
        marked
    }
}

fn map_strings(value: &Value, change: &impl Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => change(text).into(),
        Value::Array(items) => items.iter().map(|item| map_strings(item, change)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, value)| (change(key), map_strings(value, change))).collect(),
        other => other.clone(),
    }
}

/// The text without its marks, and where the characters are that had one.
fn unmark(marked: &str) -> (String, Vec<usize>) {
    let (mut text, mut offsets, mut letters) = (String::with_capacity(marked.len()), Vec::new(), marked.chars());
    while let Some(letter) = letters.next() {
        if letter == MARK {
            offsets.push(text.len());
            text.extend(letters.next());
        } else {
            text.push(letter);
        }
    }
    (text, offsets)
}
