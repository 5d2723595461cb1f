//! The tokens that are matched whole in a text, gathered from the files that may list them.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use penstock_protocol::{LoadError, Token};
use serde_json::Value;
use tokenizers::AddedToken;

use super::conversion::{Declared, Saved};
use crate::class::Class;
use crate::model::Pipeline;
use crate::settings::token_text;
use crate::{TokenizerConfig, files};

pub(super) fn declared(folder: &Path, settings: &TokenizerConfig) -> Result<Declared, LoadError> {
    const FIELD: &str = "added_tokens_decoder";
    if let Some(saved) = settings.get::<BTreeMap<Token, Value>>(FIELD)? {
        let entry = |(id, token): (Token, Value)| match added_token(&token, token["special"] == true) {
            Some(token) => Ok((id, token)),
            None => Err(settings.fault(FIELD, format_args!("has no `content` for the id {id}"))),
        };
        return saved.into_iter().map(entry).collect();
    }
    let named = settings.named_tokens().map(|(_, token)| token);
    let special: HashSet<&str> = named.chain(settings.listed_tokens()).filter_map(token_text).collect();
    let ids: BTreeMap<String, Token> = files::read_json_or_default(&folder.join(files::ADDED_TOKENS))?;
    Ok(ids.iter().map(|(text, &id)| (id, AddedToken::from(text, special.contains(text.as_str())))).collect())
}

/// Lists all added tokens, in the order in which new ones get their ids. A token's first mention says how it matches.
pub(super) fn all(Saved { class, settings, declared, .. }: &Saved, from_class: Vec<AddedToken>) -> Vec<AddedToken> {
    let mask_takes_space = matches!(class, Class::MBart | Class::MBart50 | Class::Nllb);
    let named = settings.named_tokens().filter_map(|(name, saved)| match added_token(saved, true)? {
        token if name == "mask_token" && mask_takes_space && saved.is_string() => Some(token.lstrip(true)),
        token => Some(token),
    });
    let named: Vec<AddedToken> = named.collect();
    let listed = settings.listed_tokens().filter_map(|saved| added_token(saved, saved["special"] != false));
    let mut tokens: Vec<_> = declared.values().cloned().chain(from_class).chain(named.clone()).chain(listed).collect();

    let (mut seen, named) = (HashSet::new(), named.into_iter().map(|token| token.content).collect::<HashSet<_>>());
    tokens.retain(|token| seen.insert(token.content.clone()));
    for token in &mut tokens {
        token.special |= named.contains(&token.content);
    }
    tokens
}

/// What the settings add to, or change in, the added tokens of a tokenizer.json. A special token that only the class
/// names counts if the tokenizer `is_rebuilt` by it and has that token, since the model would have no row for a new
/// one.
pub(super) fn beside_saved(
    saved: &Pipeline,
    declared: &Declared,
    settings: &TokenizerConfig,
    is_rebuilt: bool,
) -> Vec<AddedToken> {
    let mut known: HashSet<String> = declared.values().map(|token| token.content.clone()).collect();
    known.extend(saved.get_added_tokens_decoder().into_values().map(|token| token.content));
    let has = |text: &str| saved.token_to_id(text).is_some();
    let counts = |(name, token): &(&str, &Value)| {
        !settings.implied.contains_key(*name) || is_rebuilt && token_text(token).is_some_and(has)
    };
    let named = settings.named_tokens().filter(counts).map(|(_, token)| token).chain(settings.listed_tokens());
    let new = named.filter_map(|token| added_token(token, true)).filter(|token| known.insert(token.content.clone()));
    declared.values().cloned().chain(new).collect()
}

/// Transformers numbers added tokens in turn, whatever ids they were saved with, so a gap moves those after it.
pub(super) fn warn_of_moves(declared: &Declared, tokenizer: &Pipeline) {
    let ids = |(&saved, token): (&Token, &AddedToken)| Some((saved, tokenizer.token_to_id(&token.content)?));
    if let Some((saved, id)) = declared.iter().filter_map(ids).find(|(saved, id)| saved != id) {
        let token = &declared[&saved].content;
        tracing::warn!("the added token {token:?} was saved with the id {saved}, but the vocabulary gives it {id}");
    }
}

fn added_token(saved: &Value, special: bool) -> Option<AddedToken> {
    let token = AddedToken::from(token_text(saved)?, special).single_word(saved["single_word"] == true);
    let token = token.lstrip(saved["lstrip"] == true).rstrip(saved["rstrip"] == true);
    Some(token.normalized(saved["normalized"].as_bool().unwrap_or(!special)))
}
