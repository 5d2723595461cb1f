//! The decoding settings that every dialect and `generation_config.json` spell alike.

use std::collections::BTreeMap;

use penstock_protocol::Token;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

/// Settings that transformers would apply and nothing here does, each with the number that turns it off.
pub(crate) const UNSUPPORTED: &[(&str, f64)] = &[
    ("num_beam_groups", 1.0),
    ("penalty_alpha", 0.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("guidance_scale", 1.0),
    ("exponential_decay_length_penalty", 0.0),
    ("sequence_bias", 0.0),
    ("force_words_ids", 0.0),
    ("forced_decoder_ids", 0.0),
    ("stop_strings", 0.0),
];

/// Those that a generation config may have, but not a request.
pub(crate) const NOT_PER_REQUEST: &[(&str, f64)] = &[
    ("bad_words_ids", 0.0),
    ("suppress_tokens", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("renormalize_logits", 0.0),
    ("max_length", 0.0),
    ("num_return_sequences", 1.0),
];

/// How OpenAI's older routes ask for structured output. The other dialects have fields of their own, and refuse these.
pub(crate) const OPENAI_FORMATS: &[&str] =
    &["response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"];

/// The first of `settings` that `fields` turns on. Clients fill unused ones with null, false or nothing.
pub(crate) fn first_on<'a>(fields: &Value, settings: &[(&'a str, f64)]) -> Option<&'a str> {
    let is_on = |value: &Value, off: f64| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::String(text) => !text.is_empty(),
        other => other.as_f64() != Some(off),
    };
    settings.iter().find(|(name, off)| is_on(&fields[name], *off)).map(|(name, _)| *name)
}

#[derive(Clone, Debug, Default, Deserialize, ToSchema)]
pub(crate) struct Knobs {
    pub(crate) do_sample: Option<bool>,
    #[schema(minimum = 0)]
    pub(crate) temperature: Option<f32>,
    /// Zero and −1 turn it off.
    #[schema(minimum = -1)]
    pub(crate) top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    pub(crate) top_p: Option<f32>,
    #[schema(minimum = 0, maximum = 1)]
    pub(crate) min_p: Option<f32>,
    #[schema(minimum = 0, maximum = 1)]
    pub(crate) typical_p: Option<f32>,
    /// Of 64 bits, signed or not.
    #[schema(value_type = Option<i128>)]
    pub(crate) seed: Option<Seed>,
    #[schema(minimum = 0.000001, maximum = 1000000)]
    pub(crate) repetition_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    pub(crate) frequency_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    pub(crate) presence_penalty: Option<f32>,
    pub(crate) logit_bias: Option<LogitBias>,
    pub(crate) stop: Option<OneOrMany<String>>,
    /// Go on past the model's end tokens.
    pub(crate) ignore_eos: Option<bool>,
    #[schema(minimum = 1)]
    pub(crate) num_beams: Option<usize>,
    #[schema(minimum = -10, maximum = 10)]
    pub(crate) length_penalty: Option<f32>,
    pub(crate) early_stopping: Option<EarlyStopping>,
    pub(crate) no_repeat_ngram_size: Option<usize>,
    /// Counts the prompt, or an encoder-decoder's start token. `min_new_tokens` overrides it.
    pub(crate) min_length: Option<usize>,
    #[serde(alias = "min_tokens")]
    pub(crate) min_new_tokens: Option<usize>,
    /// The token that follows a start token.
    #[schema(value_type = Option<u32>)]
    pub(crate) forced_bos_token_id: Option<Token>,
    /// The last token of an output that reaches its length limit.
    pub(crate) forced_eos_token_id: Option<OneOrMany<u32>>,
    /// The language of the input, for a multilingual encoder-decoder, in the model's code: `en_XX`, `eng_Latn`, `en`.
    pub(crate) src_lang: Option<String>,
    /// The language of the output, likewise.
    pub(crate) tgt_lang: Option<String>,
}

impl Knobs {
    /// Whether it sets something that only a draw would use.
    pub(crate) fn shapes_a_draw(&self) -> bool {
        self.temperature.is_some_and(|it| it != 1.0)
            || self.top_k.is_some_and(|it| it > 0)
            || self.top_p.is_some_and(|it| it < 1.0)
            || self.typical_p.is_some_and(|it| it < 1.0)
            || self.min_p.is_some_and(|it| it > 0.0)
    }

    /// Fills what `self` leaves out from a model's defaults.
    pub(crate) fn or(self, defaults: &Knobs) -> Knobs {
        // A request's own minimum, in either spelling, replaces the model's in both.
        let min_new_tokens = defaults.min_new_tokens.filter(|_| self.min_length.is_none());
        Knobs {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            typical_p: self.typical_p.or(defaults.typical_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            num_beams: self.num_beams.or(defaults.num_beams),
            length_penalty: self.length_penalty.or(defaults.length_penalty),
            early_stopping: self.early_stopping.or(defaults.early_stopping),
            no_repeat_ngram_size: self.no_repeat_ngram_size.or(defaults.no_repeat_ngram_size),
            min_length: self.min_length.or(defaults.min_length),
            min_new_tokens: self.min_new_tokens.or(min_new_tokens),
            forced_bos_token_id: self.forced_bos_token_id.or(defaults.forced_bos_token_id),
            forced_eos_token_id: self.forced_eos_token_id.or_else(|| defaults.forced_eos_token_id.clone()),
            ..self
        }
    }
}

#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected one value of its type, or a list of them")]
pub(crate) enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub(crate) fn list(value: Option<Self>) -> Vec<T> {
        match value {
            None => Vec::new(),
            Some(Self::One(value)) => vec![value],
            Some(Self::Many(values)) => values,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
pub(crate) enum Seed {
    Unsigned(u64),
    Signed(i64),
}

impl From<Seed> for u64 {
    fn from(seed: Seed) -> u64 {
        match seed {
            Seed::Unsigned(seed) => seed,
            Seed::Signed(seed) => seed.cast_unsigned(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected an object from token ids to numbers")]
pub(crate) enum LogitBias {
    ByToken(BTreeMap<String, f32>),
    /// TGI's clients send this form, which names no token. As in TGI, it has no effect.
    List(#[expect(dead_code)] Vec<f32>),
}

/// The `truncation` of transformers' pipelines.
#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected true or false")]
pub(crate) enum Cut {
    Switch(bool),
    Named(CutName),
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CutName {
    LongestFirst,
    OnlyFirst,
    DoNotTruncate,
}

impl Cut {
    pub(crate) fn is_on(self) -> bool {
        !matches!(self, Self::Switch(false) | Self::Named(CutName::DoNotTruncate))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected true, false or \"never\"")]
pub(crate) enum EarlyStopping {
    Switch(bool),
    Never(Never),
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Never {
    Never,
}
