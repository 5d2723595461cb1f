//! What a model's generation config says about requests that leave something out.

use penstock_protocol::{LoadError, Token};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::knobs::{Knobs, OneOrMany, UNSUPPORTED, first_on};

/// What transformers draws with when a config turns sampling on and says no more.
const DEFAULT_TOP_K: i64 = 50;

#[derive(Debug, Default)]
pub struct Defaults {
    pub(crate) knobs: Knobs,
    pub(crate) end_tokens: Vec<Token>,
    /// What an encoder-decoder's decoder starts from. A decoder has none.
    pub(crate) start_token: Option<Token>,
    pub(crate) max_new_tokens: Option<usize>,
    pub(crate) banned: Vec<Vec<Token>>,
    /// Tokens that may not come first.
    pub(crate) banned_at_first: Vec<Token>,
    pub(crate) renormalize: bool,
}

#[derive(Deserialize)]
struct SpecialTokens {
    eos_token_id: Option<OneOrMany<Token>>,
    bos_token_id: Option<i64>,
    decoder_start_token_id: Option<Token>,
}

#[derive(Deserialize)]
struct Bounds {
    max_length: Option<usize>,
    max_new_tokens: Option<usize>,
    bad_words_ids: Option<Vec<Vec<Token>>>,
    suppress_tokens: Option<Vec<Token>>,
    begin_suppress_tokens: Option<Vec<Token>>,
    renormalize_logits: Option<bool>,
}

impl Defaults {
    /// A decoder takes only its end tokens from the `fields` of `file`, as in TGI. An encoder-decoder takes everything.
    pub fn read(file: &str, fields: Map<String, Value>, has_encoder: bool) -> Result<Self, LoadError> {
        let fields = Value::Object(fields);
        let special: SpecialTokens = parse(file, &fields)?;
        let end_tokens = OneOrMany::list(special.eos_token_id);
        if !has_encoder {
            return Ok(Self { end_tokens, ..Self::default() });
        }
        if let Some(name) = first_on(&fields, UNSUPPORTED) {
            return Err(LoadError::new(
                format!("{file} sets `{name}` to {}, which Penstock does not implement", fields[name]),
                "Remove the field to serve the model without it.",
            ));
        }
        let start_token = special.decoder_start_token_id.or(special.bos_token_id.and_then(|id| id.try_into().ok()));
        let start_token = start_token.ok_or_else(|| {
            LoadError::new(
                format!("{file} has no `decoder_start_token_id`"),
                "Add the id of the token that the decoder starts from. For T5 it is that of the pad token, 0.",
            )
        })?;

        let (mut knobs, bounds): (Knobs, Bounds) = (parse(file, &fields)?, parse(file, &fields)?);
        knobs.top_k = knobs.top_k.or((knobs.do_sample == Some(true)).then_some(DEFAULT_TOP_K));
        let is_end = |run: &Vec<Token>| matches!(run[..], [token] if end_tokens.contains(&token));
        let bad_words = bounds.bad_words_ids.into_iter().flatten().filter(|run| !is_end(run));
        let banned = bad_words.chain(bounds.suppress_tokens.into_iter().flatten().map(|token| vec![token])).collect();
        Ok(Self {
            knobs,
            start_token: Some(start_token),
            max_new_tokens: bounds.max_new_tokens.or(bounds.max_length.map(|length| length.saturating_sub(1))),
            banned,
            renormalize: bounds.renormalize_logits == Some(true),
            banned_at_first: bounds.begin_suppress_tokens.unwrap_or_default(),
            end_tokens,
        })
    }

    /// Whether it asks for transformers' beam sampling, which nothing here does.
    pub fn samples_with_beams(&self) -> bool {
        self.knobs.do_sample == Some(true) && self.knobs.num_beams.is_some_and(|beams| beams > 1)
    }

    /// Without an end token of its own, a model ends on the tokenizer's.
    pub fn or_end_token(mut self, token: Option<Token>) -> Self {
        if self.end_tokens.is_empty() {
            self.end_tokens.extend(token);
        }
        self
    }
}

fn parse<T: DeserializeOwned>(file: &str, fields: &Value) -> Result<T, LoadError> {
    serde_path_to_error::deserialize(fields).map_err(|error| {
        LoadError::new(
            format!("in {file}, `{}` is not valid: {}", error.path(), error.inner()),
            "Correct or remove the field.",
        )
    })
}
