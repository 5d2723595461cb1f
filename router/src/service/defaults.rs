//! What a model's generation config says about requests that leave something out.

use penstock_protocol::{LoadError, Token};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::service::params::{OneOrMany, SamplingParams};
use crate::service::unsupported::{self, first_on};

/// The top-k that transformers samples with when a config turns sampling on and says no more.
const DEFAULT_TOP_K: i64 = 50;
/// Transformers' own `max_length`, which its older versions saved although nobody chose it.
const DEFAULT_MAX_LENGTH: usize = 20;

/// The tokens that an output starts from and ends with. No model does without them.
const TOKENS: &[&str] = &["bos_token_id", "decoder_start_token_id", "eos_token_id"];
/// The settings that are taken for any model.
const SETTINGS: &[&str] = &[
    "bad_words_ids",
    "begin_suppress_tokens",
    "clean_up_tokenization_spaces",
    "do_sample",
    "early_stopping",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "frequency_penalty",
    "length_penalty",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "min_p",
    "no_repeat_ngram_size",
    "num_beams",
    "presence_penalty",
    "renormalize_logits",
    "repetition_penalty",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
];
const WITH_AN_ENCODER: &[&str] = &["src_lang", "tgt_lang"];

/// The fields of a generation config.
pub struct GenerationConfig {
    /// Where they are from, for messages.
    pub origin: String,
    pub fields: Map<String, Value>,
    pub has_encoder: bool,
}

impl GenerationConfig {
    pub fn without_settings(mut self) -> Self {
        self.fields.retain(|name, _| TOKENS.contains(&name.as_str()));
        self
    }

    /// Puts the fields that `flag` gives over its own. Null removes one.
    pub fn overridden(mut self, flag: &str, fields: &Map<String, Value>) -> Result<Self, LoadError> {
        if let Some((name, _)) = fields.iter().find(|(name, value)| !value.is_null() && !self.takes(name)) {
            let cause = format!("{flag} sets `{name:.80}`, which is no default of this model");
            return Err(LoadError::new(cause, format!("Remove the field. It can set {}.", SETTINGS.join(", "))));
        }
        if !fields.is_empty() {
            self.origin = format!("{} or {flag}", self.origin);
        }
        self.fields.extend(fields.clone());
        // Transformers' own value would otherwise take the place of the one that was removed.
        if fields.get("top_k").is_some_and(Value::is_null) {
            self.fields["top_k"] = 0.into();
        }
        Ok(self)
    }

    fn takes(&self, name: &str) -> bool {
        TOKENS.contains(&name) || SETTINGS.contains(&name) || self.has_encoder && WITH_AN_ENCODER.contains(&name)
    }
}

#[derive(Debug, Default)]
pub struct Defaults {
    /// Where they are from, for messages.
    pub origin: String,
    /// The settings in force, as a generation config spells them.
    pub settings: Map<String, Value>,
    pub(crate) params: SamplingParams,
    pub end_tokens: Vec<Token>,
    /// What an encoder-decoder's decoder starts from. A decoder has none.
    pub(crate) start_token: Option<Token>,
    pub(crate) bounds: Bounds,
    /// Whether truncation leaves a reply of no given length only one token, as in a batch output of format 1.
    pub truncates_tightly: bool,
    /// The chat template's variables, where a request does not set them.
    pub template_variables: Map<String, Value>,
    /// The fields that only a speech model has.
    pub speech: Map<String, Value>,
}

#[derive(Deserialize)]
struct StartTokens {
    bos_token_id: Option<i64>,
    decoder_start_token_id: Option<Token>,
}

/// What no request can set.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Bounds {
    max_length: Option<usize>,
    bad_words_ids: Vec<Vec<Token>>,
    /// The bad words are moved here, with a bias of negative infinity.
    pub(crate) sequence_bias: Vec<(Vec<Token>, f32)>,
    pub(crate) suppress_tokens: Vec<Token>,
    /// Tokens that may not come first.
    pub(crate) begin_suppress_tokens: Vec<Token>,
    pub(crate) renormalize_logits: bool,
}

impl Defaults {
    pub fn read(config: GenerationConfig) -> Result<Self, LoadError> {
        let (origin, saved) = (&config.origin, Value::Object(config.fields.clone()));
        let in_effect = unsupported::ANYWHERE.iter().filter(|(name, _)| has_effect(name, &saved));
        if let Some(name) = first_on(&saved, in_effect) {
            let value = saved[name].to_string();
            return Err(LoadError::new(
                format!("{origin} sets `{name}` to {value:.200}, which Penstock does not implement"),
                format!(
                    "To serve without it, remove the field, or give --override-generation-config '{{\"{name}\": null}}'."
                ),
            ));
        }
        let mut settings = config.fields.clone();
        settings.retain(|name, value| config.takes(name) && !value.is_null());
        // Transformers refuses to sample at this temperature, and servers take it for greedy decoding.
        if saved["temperature"] == 0.0 {
            settings.shift_remove("temperature");
            settings.insert("do_sample".into(), false.into());
        } else if saved["do_sample"] == true {
            settings.entry("top_k").or_insert(DEFAULT_TOP_K.into());
        }

        let fields = Value::Object(settings.clone());
        let (mut params, mut bounds): (SamplingParams, Bounds) = (parse(origin, &fields)?, parse(origin, &fields)?);
        let end_tokens = OneOrMany::list(params.eos_token_id.take());
        let is_end = |run: &Vec<Token>| matches!(run[..], [token] if end_tokens.contains(&token));
        let bad_words = bounds.bad_words_ids.drain(..).filter(|run| !is_end(run));
        bounds.sequence_bias.extend(bad_words.map(|run| (run, f32::NEG_INFINITY)));
        settings.retain(|name, _| !TOKENS.contains(&name.as_str()));
        Ok(Self {
            settings,
            params,
            start_token: config.has_encoder.then(|| start_token(origin, &fields)).transpose()?,
            bounds,
            truncates_tightly: false,
            template_variables: Map::new(),
            speech: Map::new(),
            end_tokens,
            origin: config.origin,
        })
    }

    /// Whether it asks for transformers' beam sampling, which nothing here does.
    pub fn samples_with_beams(&self) -> bool {
        self.params.do_sample == Some(true) && self.params.num_beams.is_some_and(|beams| beams > 1)
    }

    pub fn add_end_token(&mut self, token: Token) {
        if !self.end_tokens.contains(&token) {
            self.end_tokens.push(token);
        }
    }

    /// The longest output of a request that names none, and whose decoder starts from `prompt` tokens.
    pub(crate) fn length(&self, prompt: usize, is_chat: bool) -> Option<usize> {
        let is_chosen = self.bounds.max_length != Some(DEFAULT_MAX_LENGTH);
        // A decoder's `max_length` counts the prompt, so it would cut a chat shorter with every turn.
        let holds = if self.start_token.is_some() { is_chosen || !is_chat } else { is_chosen && !is_chat };
        let total = self.bounds.max_length.filter(|&length| holds && length > prompt);
        self.params.max_new_tokens.or(total.map(|length| length - prompt))
    }
}

/// Whether transformers would apply the setting `name`, beside the others that were `saved`.
fn has_effect(name: &str, saved: &Value) -> bool {
    match name {
        "epsilon_cutoff" | "eta_cutoff" | "top_h" => saved["do_sample"] != false,
        "penalty_alpha" => saved["do_sample"] != true && saved["top_k"].as_i64().is_none_or(|count| count > 1),
        "num_beam_groups" => saved["num_beams"].as_i64() > Some(1),
        _ => true,
    }
}

fn start_token(origin: &str, fields: &Value) -> Result<Token, LoadError> {
    let StartTokens { bos_token_id, decoder_start_token_id } = parse(origin, fields)?;
    decoder_start_token_id.or(bos_token_id.and_then(|id| id.try_into().ok())).ok_or_else(|| {
        LoadError::new(
            format!("{origin} has no `decoder_start_token_id`"),
            "Add the id of the token that the decoder starts from. For T5 it is that of the pad token, 0.",
        )
    })
}

pub(crate) fn parse<T: DeserializeOwned>(origin: &str, fields: &Value) -> Result<T, LoadError> {
    serde_path_to_error::deserialize(fields)
        .map_err(|error| invalid(origin, format_args!("`{}` is not valid: {}", error.path(), error.inner())))
}

/// `fault` begins with the field's name.
pub(crate) fn invalid(origin: &str, fault: impl std::fmt::Display) -> LoadError {
    let remedy = "Correct or remove the field, there or with --override-generation-config.";
    LoadError::new(format!("in {origin}, {fault}"), remedy)
}
